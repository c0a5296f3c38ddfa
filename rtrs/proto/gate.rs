// SPDX-License-Identifier: GPL-2.0

//! Keeps a resent request from overtaking its first copy.
//!
//! A client that loses a path resends each request on another, under the same id and with no mark.
//! The server keeps one gate per id for the whole session, and a request holds it from its start
//! until just before its reply. A well-behaved client therefore meets a held gate only with a
//! resend, which also proves that it has given up on the holder's path.

/// Tells apart the connected paths of a session, and successive connections of one path.
pub type LinkId = u64;

/// What to do with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It holds the gate: start it.
    Go,
    /// Ask again with [`Gate::resume`] once the holder has left.
    Wait {
        /// The path of the copy in progress. Close it.
        abandoned: LinkId,
    },
    /// A later copy has arrived. Drop this one and close its path.
    Superseded,
}

/// The gate of one request id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gate {
    holder: Option<LinkId>,
    /// The latest copy to arrive, while it is held back.
    waiter: Option<LinkId>,
}

impl Gate {
    /// A request arrives over `link`, which has no other with this id.
    pub fn enter(&mut self, link: LinkId) -> Admission {
        self.waiter = Some(link);
        self.resume(link)
    }

    /// Looks again at a request that was told to wait.
    pub fn resume(&mut self, link: LinkId) -> Admission {
        if self.waiter != Some(link) {
            Admission::Superseded
        } else if let Some(abandoned) = self.holder {
            Admission::Wait { abandoned }
        } else {
            self.holder = self.waiter.take();
            Admission::Go
        }
    }

    /// The holder's request has ended. Returns whether another may be waiting.
    pub fn leave(&mut self) -> bool {
        self.holder = None;
        self.waiter.is_some()
    }
}
