// SPDX-License-Identifier: GPL-2.0

//! The life of a client's path: connecting, losing the connection, and trying again.

#[path = "../../dial/backoff.rs"]
#[allow(unreachable_pub)]
mod backoff;

use super::Millis;
use core::ops::RangeInclusive;

/// The default ceiling of the pause between attempts, in milliseconds.
pub const DEFAULT_RETRY_DELAY: u32 = 30_000;
/// The ceilings that may be set.
pub const RETRY_DELAYS: RangeInclusive<u32> = 100..=3_600_000;

/// A path that is lost sooner than this after it connected is flapping.
const STEADY: Millis = 10_000;

/// What follows once a path's connections are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterDrain {
    /// Another attempt, if and when [`Retry`] allows.
    Retry,
    /// Another attempt, at once.
    Reconnect,
    /// [`State::Closed`].
    Close,
    /// [`State::Dead`].
    Die,
}

/// Where a path stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// An attempt is under way.
    Connecting,
    /// It carries requests.
    Connected,
    /// Its connections are being torn down and its requests moved.
    Closing(AfterDrain),
    /// Down until the next attempt is due.
    Waiting {
        /// When that is.
        until: Millis,
    },
    /// Down until an admin reconnects it.
    Closed,
    /// Removed, or its very first attempt failed.
    Dead,
}

/// What an admin can ask of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdminAction {
    /// Drop the connection, if any, and make an attempt now.
    Reconnect,
    /// Go down and stay down.
    Disconnect,
    /// Go for good.
    Remove,
}

/// A path that is on its way down for another action cannot be reconnected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy;

/// The session's settings for trying again.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    /// Give up after this many failed attempts in a row.
    pub max_attempts: Option<u32>,
    /// The longest pause.
    pub max_delay: Millis,
    /// A fresh random number, which keeps sessions from retrying in step.
    pub random: u32,
}

/// The state machine of one path.
#[derive(Clone, Debug)]
pub struct Path {
    state: State,
    /// Attempts begun; also the number of the latest.
    attempt: u64,
    /// The number of the latest attempt to have succeeded.
    succeeded: u64,
    connected_at: Millis,
    /// Failed attempts since the last success or admin action.
    failures: u32,
    /// Connections in a row that did not last.
    flaps: u32,
}

impl Default for Path {
    /// A new path, making its first attempt.
    fn default() -> Self {
        Self {
            state: State::Connecting,
            attempt: 1,
            succeeded: 0,
            connected_at: 0,
            failures: 0,
            flaps: 0,
        }
    }
}

impl Path {
    /// Where it stands.
    pub const fn state(&self) -> State {
        self.state
    }

    /// The number of the latest attempt, from 1.
    pub const fn attempt(&self) -> u64 {
        self.attempt
    }

    /// How many attempts have failed since the last success or admin action.
    pub const fn failures(&self) -> u32 {
        self.failures
    }

    /// Whether attempt number `attempt` connected, or `None` while that is still open.
    pub fn outcome(&self, attempt: u64) -> Option<bool> {
        if self.succeeded >= attempt {
            return Some(true);
        }
        match self.state {
            State::Closed | State::Dead => Some(false),
            State::Waiting { .. } if self.attempt >= attempt => Some(false),
            State::Waiting { .. } | State::Connecting | State::Connected | State::Closing(_) => {
                (self.attempt > attempt).then_some(false)
            }
        }
    }

    /// The attempt has succeeded. Returns false if an admin has overtaken it.
    pub fn established(&mut self, now: Millis) -> bool {
        if self.state != State::Connecting {
            return false;
        }
        self.state = State::Connected;
        (self.succeeded, self.connected_at, self.failures) = (self.attempt, now, 0);
        true
    }

    /// The attempt has failed or the connection is lost.
    pub fn failed(&mut self, now: Millis) {
        match self.state {
            State::Connecting => self.failures = self.failures.saturating_add(1),
            State::Connected if now.saturating_sub(self.connected_at) < STEADY => {
                self.flaps = self.flaps.saturating_add(1);
            }
            State::Connected => self.flaps = 0,
            // An admin came first, and has decided what follows.
            State::Closing(_) | State::Waiting { .. } | State::Closed | State::Dead => return,
        }
        self.state = State::Closing(AfterDrain::Retry);
    }

    /// The connections are gone, and no request is left on the path.
    pub fn drained(&mut self, now: Millis, retry: &Retry) {
        let State::Closing(next) = self.state else {
            return;
        };
        self.state = match next {
            AfterDrain::Die => State::Dead,
            AfterDrain::Retry if self.succeeded == 0 => State::Dead,
            AfterDrain::Close => State::Closed,
            AfterDrain::Retry if retry.max_attempts.is_some_and(|max| self.failures >= max) => {
                State::Closed
            }
            AfterDrain::Retry => {
                // One early loss is forgiven.
                let strikes = self.failures.saturating_add(self.flaps.saturating_sub(1));
                let pause = backoff::pause(strikes, retry.max_delay, retry.random);
                let until = now.saturating_add(pause);
                State::Waiting { until }
            }
            AfterDrain::Reconnect => self.begin(),
        };
    }

    /// Time has passed.
    pub fn tick(&mut self, now: Millis) {
        if matches!(self.state, State::Waiting { until } if now >= until) {
            self.state = self.begin();
        }
    }

    /// Takes an action. If that leaves the path [`State::Closing`], its connections must go.
    pub fn apply(&mut self, action: AdminAction) -> Result<(), Busy> {
        use {AdminAction::*, State::*};

        self.state = match (self.state, action) {
            (Dead | Closing(AfterDrain::Die | AfterDrain::Close), Reconnect) => return Err(Busy),
            (gone @ (Dead | Closing(AfterDrain::Die)), Disconnect | Remove) => gone,
            (Connecting | Connected | Closing(_), Reconnect) => Closing(AfterDrain::Reconnect),
            (Connecting | Connected | Closing(_), Disconnect) => Closing(AfterDrain::Close),
            (Connecting | Connected | Closing(_), Remove) => Closing(AfterDrain::Die),
            (Waiting { .. } | Closed, Reconnect) => self.begin(),
            (Waiting { .. } | Closed, Disconnect) => Closed,
            (Waiting { .. } | Closed, Remove) => Dead,
        };
        (self.failures, self.flaps) = (0, 0);
        Ok(())
    }

    fn begin(&mut self) -> State {
        self.attempt = self.attempt.wrapping_add(1);
        State::Connecting
    }
}
