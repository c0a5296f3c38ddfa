// SPDX-License-Identifier: GPL-2.0

//! The last few things that happened to a path.

use base::{prelude::*, sysfs::Page, time::wall_ms};
use core::fmt;
use rtrs::Cause;

const KEPT: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Connected,
    Lost(Cause),
    ConnectFailed(Cause),
    /// That many requests were sent again on other paths, and that many failed for want of one.
    Evacuated(usize, usize),
    GaveUp,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connected => f.write_str("connected"),
            Self::Lost(cause) => write!(f, "disconnected: {cause}"),
            Self::ConnectFailed(cause) => write!(f, "could not connect: {cause}"),
            Self::Evacuated(moved, failed) => {
                write!(
                    f,
                    "{moved} requests moved to other paths, {failed} had none"
                )
            }
            Self::GaveUp => f.write_str("gave up: max_reconnect_attempts reached"),
        }
    }
}

base::display!(Event);

pub(crate) struct History {
    /// Oldest first, each with its time of day in milliseconds.
    events: KVec<(u64, Event)>,
    pub(crate) last_error: Option<Cause>,
}

impl History {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            events: KVec::with_capacity(KEPT, GFP_KERNEL)?,
            last_error: None,
        })
    }

    pub(crate) fn record(&mut self, event: Event) {
        if let Event::Lost(cause) | Event::ConnectFailed(cause) = event {
            self.last_error = Some(cause);
        }
        // Of a run of failed attempts, the first and the latest stay, so that a long outage does
        // not push out its own cause.
        match (&self.events[..], event) {
            (
                [.., (_, Event::ConnectFailed(_)), (_, Event::ConnectFailed(_))],
                Event::ConnectFailed(_),
            ) => {
                self.events.pop();
            }
            (events, _) if events.len() == KEPT => drop(self.events.remove(0)),
            _ => (),
        }
        let _ = self.events.push_within_capacity((wall_ms(), event));
    }

    pub(crate) fn show(&self, page: &mut Page<'_>) -> Result {
        (self.events.iter()).try_for_each(|(time, event)| {
            writeln!(page, "{}.{:03} {event}", time / 1000, time % 1000)
        })
    }
}
