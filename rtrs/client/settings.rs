// SPDX-License-Identifier: GPL-2.0

//! A session's settings that can change at run time.

use base::{prelude::*, sysfs::Page};
use core::ops::RangeInclusive;
use rtrs::proto::{heartbeat, path};

/// A number within a range.
pub(crate) struct Setting {
    name: &'static str,
    range: (i64, i64),
    value: Atomic<i32>,
}

impl Setting {
    fn new(name: &'static str, range: RangeInclusive<impl Into<i64>>, value: i32) -> Self {
        let ((least, most), value) = (range.into_inner(), Atomic::new(value));
        let range = (least.into(), most.into());
        Self { name, range, value }
    }

    pub(crate) fn get(&self) -> i32 {
        self.value.load(Relaxed)
    }

    pub(crate) fn set(&self, value: i64) -> Result {
        let (least, most) = self.range;
        if !(least..=most).contains(&value) {
            base::err_limited!("{} must be from {least} to {most}\n", self.name);
            return Err(EINVAL);
        }
        self.value.store(value as i32, Relaxed);
        Ok(())
    }

    pub(crate) fn show(&self, page: &mut Page<'_>) -> Result {
        writeln!(page, "{}", self.get())
    }
}

pub(crate) struct Settings {
    /// Negative: no limit.
    pub(crate) max_reconnect_attempts: Setting,
    /// Zero: each link has its default.
    pub(crate) heartbeat: Setting,
    /// Whether the latest link to come up has the fence extension.
    pub(crate) fenced: Atomic<bool>,
    pub(crate) retry_delay: Setting,
    /// Negative: the port's default.
    pub(crate) tos: Setting,
}

impl Settings {
    pub(crate) fn new() -> Self {
        let retry_delay = path::DEFAULT_RETRY_DELAY as i32;
        Self {
            max_reconnect_attempts: Setting::new("max_reconnect_attempts", -1..=9999, -1),
            heartbeat: Setting::new("heartbeat_timeout_ms", heartbeat::TIMEOUTS, 0),
            fenced: Atomic::new(false),
            retry_delay: Setting::new("retry_delay_ms", path::RETRY_DELAYS, retry_delay),
            tos: Setting::new("tos", -1..=255, -1),
        }
    }

    /// The timeout of a link with the fence extension, or without.
    pub(crate) fn heartbeat_timeout(&self, fenced: bool) -> u32 {
        match (self.heartbeat.get(), fenced) {
            (0, true) => heartbeat::FENCED_TIMEOUT,
            (0, false) => heartbeat::DEFAULT_TIMEOUT,
            (chosen, _) => chosen as u32,
        }
    }

    pub(crate) fn retry(&self) -> path::Retry {
        path::Retry {
            max_attempts: self.max_reconnect_attempts.get().try_into().ok(),
            max_delay: self.retry_delay.get() as u64,
            random: base::random::u32(),
        }
    }
}
