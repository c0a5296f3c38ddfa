// SPDX-License-Identifier: GPL-2.0

//! Who runs next.

use crate::fabric::{End, Side};
use rtrs_proto::Millis;

/// Something that runs by itself. Each of its steps is atomic.
///
/// The numbers are those of a link, unless said otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Actor {
    /// The disk's user, the admins and the faults.
    Script,

    /// The block layer.
    Dispatch,
    /// The thread that keeps the disk's time.
    Watch,
    /// The thread that opens the device.
    Opener,
    /// The thread of the path on that route.
    Path(usize),

    /// A connect request on its way.
    Connect(usize),
    /// The accept or reject on its way.
    Answer(usize),
    /// A disconnect or a transport error on its way to that side.
    Hangup(usize, Side),
    /// Carries what that end has posted.
    Wire(End),
    /// Handles that end's completions.
    Handler(End),

    /// The server's thread that owns the link.
    Owner(usize),
    /// Its second thread.
    Worker(usize),
    /// The backing device, for the request with that id.
    Bio(usize),
    /// The server comes back.
    Boot,
}

/// The actors that are due, each at most once. So few are that a list beats a heap.
#[derive(Default)]
pub(crate) struct Agenda(Vec<((Millis, u32), Actor)>);

impl Agenda {
    /// Has `actor` run `at` that time or sooner. `lot` orders those that are due together.
    pub(crate) fn add(&mut self, actor: Actor, at: Millis, lot: u32) {
        match self.0.iter_mut().find(|(_, other)| *other == actor) {
            Some((due, _)) => *due = (at, lot).min(*due),
            None => self.0.push(((at, lot), actor)),
        }
    }

    pub(crate) fn pop(&mut self) -> Option<(Millis, Actor)> {
        let first = (0..self.0.len()).min_by_key(|&n| self.0[n].0)?;
        let ((at, _), actor) = self.0.swap_remove(first);
        Some((at, actor))
    }
}
