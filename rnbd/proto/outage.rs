// SPDX-License-Identifier: GPL-2.0

//! What happens to a disk's I/O while its device is not open on the server.

use super::text;
use core::fmt;

/// How long I/O waits for a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoPathTimeout {
    /// For this long; 0 fails it at once.
    Seconds(u32),
    /// Until the disk is unmapped by force.
    Forever,
}

impl NoPathTimeout {
    /// I/O does not wait, as with the C client.
    pub const OFF: Self = Self::Seconds(0);
    /// Long enough for a server to reboot.
    pub const DEFAULT: Self = Self::Seconds(600);
    /// The longest finite timeout.
    pub const MAX_SECONDS: u32 = i32::MAX as u32 / 1000;

    /// Parses decimal seconds, or `forever` in any letter case.
    pub fn parse(word: &[u8]) -> Option<Self> {
        if word.eq_ignore_ascii_case(b"forever") {
            return Some(Self::Forever);
        }
        let seconds = text::decimal(word).ok()?.try_into().ok()?;
        (seconds <= Self::MAX_SECONDS).then_some(Self::Seconds(seconds))
    }
}

impl fmt::Display for NoPathTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Seconds(seconds) => write!(f, "{seconds}"),
            Self::Forever => f.write_str("forever"),
        }
    }
}

/// Where a disk stands. Times are monotonic milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// I/O goes to the server.
    Open,
    /// I/O waits.
    Waiting {
        /// When the device was lost.
        since: u64,
    },
    /// I/O fails until the device is reopened.
    Failing,
    /// I/O fails for good.
    Unmapped,
}

/// What can happen to a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The device id is void, as when the session has lost its last path.
    Lost,
    /// The server opened the same device again.
    Reopened,
    /// The server answered, and waiting would not change the answer.
    Rejected,
    /// Time passed.
    Tick,
    /// The admin chose a timeout. It counts from the start of the outage.
    Timeout(NoPathTimeout),
    /// The disk is going away.
    Unmap,
}

/// The outage state machine of one disk.
#[derive(Clone, Copy, Debug)]
pub struct Outage {
    phase: Phase,
    timeout: NoPathTimeout,
}

impl Outage {
    /// Starts with the device open.
    pub fn new(timeout: NoPathTimeout) -> Self {
        Self {
            phase: Phase::Open,
            timeout,
        }
    }

    /// Applies `event` at time `now`.
    pub fn step(&mut self, event: Event, now: u64) {
        use {Event::*, Phase::*};

        if let Timeout(timeout) = event {
            self.timeout = timeout;
        }
        self.phase = match (self.phase, event) {
            (Unmapped, _) | (_, Unmap) => Unmapped,
            (Open, Lost) => Waiting { since: now },
            (Waiting { .. } | Failing, Reopened) => Open,
            (Waiting { .. }, Rejected) => Failing,
            // A path that comes and goes without the device does not restart the clock.
            (phase @ Waiting { .. }, Lost | Tick | Timeout(_)) => phase,
            (Open, Reopened | Rejected | Tick | Timeout(_)) => Open,
            // I/O has failed already, so making later I/O wait would save nobody.
            (Failing, Lost | Rejected | Tick | Timeout(_)) => Failing,
        };
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.phase = Failing;
        }
    }

    /// The present phase.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The present timeout.
    pub fn timeout(&self) -> NoPathTimeout {
        self.timeout
    }

    /// When a [`Event::Tick`] is due.
    pub fn deadline(&self) -> Option<u64> {
        match (self.phase, self.timeout) {
            (Phase::Waiting { since }, NoPathTimeout::Seconds(seconds)) => {
                Some(since.saturating_add(u64::from(seconds) * 1000))
            }
            _ => None,
        }
    }

    /// Whether I/O that finds no path waits. It may find that out before [`Event::Lost`] arrives.
    pub fn io_waits(&self) -> bool {
        match self.phase {
            Phase::Open => self.timeout != NoPathTimeout::OFF,
            Phase::Waiting { .. } => true,
            Phase::Failing | Phase::Unmapped => false,
        }
    }
}
