// SPDX-License-Identifier: GPL-2.0

//! When a lost link's requests may be sent again, if the server takes no fence.
//!
//! Such a server refuses a connection in the name of a path for as long as it has a link of that
//! path, and it keeps a link until the last of its requests has ended. So the client asks for one,
//! between the addresses of a path that works, and learns from the answer.

use super::Millis;

/// The default delay, which stands for no limit.
pub const DEFAULT_DELAY: u32 = 0;

const ENXIO: u16 = 6;
const EACCES: u16 = 13;
const EEXIST: u16 = 17;
const ECONNRESET: u16 = 104;

/// What the server's answer says of the lost link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// It can do no more harm.
    Dropped,
    /// The server still has it.
    Kept,
    /// There was no answer, or none that tells.
    Unknown,
}

impl Answer {
    /// The meaning of a rejection with a positive `errno`.
    pub const fn of_rejection(errno: u16) -> Self {
        match errno {
            ECONNRESET => Self::Kept,
            // A server looks at the addresses only once it has found no link in the way.
            ENXIO | EEXIST | EACCES => Self::Dropped,
            _ => Self::Unknown,
        }
    }
}

/// What to do after an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Resend: it is safe.
    Proven,
    /// Resend: the delay is over.
    Overdue,
    /// Ask again after this long.
    Ask(Millis),
}

/// The wait for one lost link.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    closed_at: Millis,
    /// When the delay began.
    since: Millis,
    /// The server is known to have heard of the close, so the path is not silent.
    pub confirmed: bool,
}

impl Wait {
    /// Starts when the client closes the link.
    pub const fn new(now: Millis) -> Self {
        Self {
            closed_at: now,
            since: now,
            confirmed: false,
        }
    }

    /// Takes the `answer` that has come at `now`.
    ///
    /// Only proof ends the wait, unless an admin has set a `delay`. Even that starts anew while
    /// a server that has heard of the close keeps the link, since its I/O is still under way.
    pub fn judge(&mut self, answer: Answer, now: Millis, delay: u32) -> Verdict {
        let pause = (now.saturating_sub(self.closed_at) / 2).clamp(10, 1000);
        match answer {
            Answer::Dropped => return Verdict::Proven,
            _ if delay == DEFAULT_DELAY => return Verdict::Ask(pause),
            Answer::Kept if self.confirmed => {
                self.since = now;
                return Verdict::Ask(pause);
            }
            Answer::Kept | Answer::Unknown => (),
        }
        match self.since.saturating_add(delay.into()).saturating_sub(now) {
            0 => Verdict::Overdue,
            left => Verdict::Ask(pause.min(left)),
        }
    }
}
