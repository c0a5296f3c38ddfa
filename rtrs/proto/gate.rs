// SPDX-License-Identifier: GPL-2.0

//! Keeps a resent request from overtaking its first copy.
//!
//! A client that loses a path resends each request on another, under the same id and with no mark.
//! The server keeps one gate per id for the whole session, and a request holds it from its start
//! until just before its reply. A request that meets a held gate with the holder's message is a
//! resend, which also proves that the client has given up on the holder's path. With another
//! message it is a new one: the client has ended the holder, and will not send that again.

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

/// The same for equal messages. Others that share it by chance only wait for each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    /// That of `message`.
    #[inline]
    pub fn of(message: &[u8]) -> Self {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

        let mix = |hash: u64, word: u64| (hash.rotate_left(23) ^ word).wrapping_mul(ODD);
        let (mut hash, mut rest) = (0, message);
        while let Some((word, after)) = rest.split_first_chunk() {
            (hash, rest) = (mix(hash, u64::from_le_bytes(*word)), after);
        }
        Self((rest.iter()).fold(hash, |hash, byte| mix(hash, u64::from(*byte))))
    }
}

/// The gate of one request id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gate {
    holder: Option<LinkId>,
    /// The latest copy to arrive, while it is held back.
    waiter: Option<LinkId>,
    /// That of both.
    message: Fingerprint,
}

impl Gate {
    /// A request arrives over `link`, which has no other with this id.
    #[inline]
    pub fn enter(&mut self, link: LinkId, message: Fingerprint) -> Admission {
        if core::mem::replace(&mut self.message, message) != message {
            self.holder = None;
        }
        self.waiter = Some(link);
        self.resume(link)
    }

    /// Looks again at a request that was told to wait.
    #[inline]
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

    /// The request that `link` was let in with has ended. Returns whether another may go now.
    #[inline]
    pub fn leave(&mut self, link: LinkId) -> bool {
        self.holder.take_if(|holder| *holder == link).is_some() && self.waiter.is_some()
    }
}
