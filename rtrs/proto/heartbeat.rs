// SPDX-License-Identifier: GPL-2.0

//! Notices a peer that has gone silent.

use super::Millis;
use core::ops::RangeInclusive;

/// The timeout of the C modules, which tick every 5 s.
pub const DEFAULT_TIMEOUT: u32 = 35_000;
/// A client's timeout on a path with the fence extension, which makes a failover cheap and safe.
pub const FENCED_TIMEOUT: u32 = 9_000;
/// The timeouts that may be set, in milliseconds.
pub const TIMEOUTS: RangeInclusive<u32> = 700..=3_600_000;

const TICKS: u32 = 7;

/// Whether a connection is dead that has been silent for that many `ticks` while its path was not.
///
/// One connection can wait for a busy CPU, so it never has less than the default time.
pub fn is_overdue(ticks: u32, timeout: u32) -> bool {
    let tick = u64::from(timeout / TICKS);
    let least = u64::from((TICKS - 1) * (FENCED_TIMEOUT / TICKS));
    ticks >= TICKS - 1 && u64::from(ticks) * tick >= least
}

/// What a path's owner must do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulse {
    /// Nothing for this long.
    Rest(Millis),
    /// Send a heartbeat.
    Probe,
    /// Fail the path.
    Dead,
}

/// Counts silent ticks, not time: a host that was itself stalled does not blame its peer.
#[derive(Clone, Copy, Debug)]
pub struct Heartbeat {
    last_tick: Millis,
    silent: u32,
}

impl Heartbeat {
    /// Starts at the end of the handshake.
    pub const fn new(now: Millis) -> Self {
        Self {
            last_tick: now,
            silent: 0,
        }
    }

    /// Advances to `now`. At each tick, `heard` says whether anything arrived since the last.
    ///
    /// A path dies between six sevenths of `timeout` and all of it after the last arrival.
    pub fn poll(&mut self, now: Millis, timeout: u32, heard: impl FnOnce() -> bool) -> Pulse {
        let due = self.last_tick.saturating_add((timeout / TICKS).into());
        if now < due {
            return Pulse::Rest(due - now);
        }
        self.last_tick = now;
        self.silent = match heard() {
            true => 0,
            false => self.silent.saturating_add(1),
        };
        match self.silent < TICKS - 1 {
            true => Pulse::Probe,
            false => Pulse::Dead,
        }
    }
}
