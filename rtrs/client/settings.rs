// SPDX-License-Identifier: GPL-2.0

//! A session's settings that can change at run time.

use base::linux::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use core::ops::RangeInclusive;
use rtrs::proto::{heartbeat, path};

pub(crate) struct Settings {
    /// Negative: no limit.
    pub(crate) max_reconnect_attempts: Atomic<i32>,
    /// Zero: each link has its default.
    heartbeat_timeout: Atomic<u32>,
    /// Whether the latest link to come up has the fence extension.
    pub(crate) fenced: Atomic<bool>,
    pub(crate) retry_delay: Atomic<u32>,
    /// Negative: the port's default.
    pub(crate) tos: Atomic<i32>,
}

fn within(name: &str, value: i64, range: RangeInclusive<i64>) -> Result {
    if !range.contains(&value) {
        base::err_limited!(
            "{} must be from {} to {}\n",
            name,
            range.start(),
            range.end()
        );
        return Err(EINVAL);
    }
    Ok(())
}

fn widen(range: RangeInclusive<u32>) -> RangeInclusive<i64> {
    (*range.start()).into()..=(*range.end()).into()
}

impl Settings {
    pub(crate) fn new() -> Self {
        Self {
            max_reconnect_attempts: Atomic::new(-1),
            heartbeat_timeout: Atomic::new(0),
            fenced: Atomic::new(false),
            retry_delay: Atomic::new(path::DEFAULT_RETRY_DELAY),
            tos: Atomic::new(-1),
        }
    }

    pub(crate) fn set_max_reconnect_attempts(&self, value: i64) -> Result {
        within("max_reconnect_attempts", value, -1..=9999)?;
        self.max_reconnect_attempts.store(value as i32, Relaxed);
        Ok(())
    }

    pub(crate) fn set_heartbeat_timeout(&self, value: i64) -> Result {
        within("heartbeat_timeout_ms", value, widen(heartbeat::TIMEOUTS))?;
        self.heartbeat_timeout.store(value as u32, Relaxed);
        Ok(())
    }

    pub(crate) fn set_retry_delay(&self, value: i64) -> Result {
        within("retry_delay_ms", value, widen(path::RETRY_DELAYS))?;
        self.retry_delay.store(value as u32, Relaxed);
        Ok(())
    }

    pub(crate) fn set_tos(&self, value: i64) -> Result {
        within("tos", value, -1..=255)?;
        self.tos.store(value as i32, Relaxed);
        Ok(())
    }

    /// The timeout of a link with the fence extension, or without.
    pub(crate) fn heartbeat_timeout(&self, fenced: bool) -> u32 {
        match (self.heartbeat_timeout.load(Relaxed), fenced) {
            (0, true) => heartbeat::FENCED_TIMEOUT,
            (0, false) => heartbeat::DEFAULT_TIMEOUT,
            (chosen, _) => chosen,
        }
    }

    pub(crate) fn tos(&self) -> Option<u8> {
        self.tos.load(Relaxed).try_into().ok()
    }

    pub(crate) fn retry(&self) -> path::Retry {
        path::Retry {
            max_attempts: self.max_reconnect_attempts.load(Relaxed).try_into().ok(),
            max_delay: self.retry_delay.load(Relaxed).into(),
            random: base::random::u32(),
        }
    }
}
