// SPDX-License-Identifier: GPL-2.0

//! A request, and the terms on which a session takes it.

use base::{payload::Payload, prelude::*};
use core::num::NonZeroU32;
use rtrs::proto::io::{Direction, Message};

/// Names one unbroken stretch of connectivity. A new one starts when a path comes up while none
/// was, and then the server may have forgotten everything about the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(pub(crate) NonZeroU32);

impl Epoch {
    /// A number for it, never zero.
    #[inline]
    pub const fn to_bits(self) -> u32 {
        self.0.get()
    }

    /// The epoch that has that number; none for zero.
    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        NonZeroU32::new(bits).map(Self)
    }
}

/// What a session's requests must keep to, for all of its life.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Requests in flight.
    pub queue_depth: usize,
    /// Bytes of data in a request.
    pub max_io_size: usize,
    /// Pieces of that data. All but the first must start, and all but the last end, on 4 KiB.
    pub max_segments: usize,
}

/// The connection that a request takes on whichever path is chosen.
#[derive(Clone, Copy, Debug)]
pub enum Queue {
    /// That of a CPU; the number is taken modulo theirs.
    Cpu(usize),
    /// One whose replies are noticed only by [`Transport::poll`](crate::Transport::poll).
    Poll(usize),
}

/// One of a session's users, whose requests may be stuck while those of others are not.
///
/// The last eighth of the queue depth goes only to a user who has fewer requests than are free.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// Tells the user from the session's others.
    pub number: NonZeroU32,
    /// How many of its requests are in flight.
    pub in_flight: usize,
}

/// Why a request was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// There is no room now; [`Events::room`](crate::Events::room) follows.
    Busy,
    /// Its [`Share`] has all that it may. That changes when one of its own requests ends, or
    /// without notice.
    OverShare,
    /// No path is up, or the epoch is over.
    NoPath,
    /// It breaks the [`Limits`], or cannot be mapped for the adapter.
    Invalid,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Busy | Refusal::OverShare => ENOMEM,
            Refusal::NoPath => ECONNABORTED,
            Refusal::Invalid => EINVAL,
        }
    }
}

/// A request that has its id.
pub(crate) struct Submission<'a> {
    pub(crate) id: u16,
    pub(crate) cid: usize,
    pub(crate) direction: Direction,
    pub(crate) message: &'a [u8],
    pub(crate) resent: bool,
}

/// What a link keeps of a [`Submission`], to send it and perhaps to send it again.
#[derive(Clone)]
pub(crate) struct Envelope {
    pub(crate) cid: usize,
    pub(crate) direction: Direction,
    pub(crate) message: Message,
}

/// What became of an attempt to take a request's next step.
pub(crate) enum Step {
    Taken,
    /// The send queue or the mailbox is full.
    NoRoom,
    /// The server has not granted the request's chunk yet.
    NoChunk,
    /// It was abandoned, and needs no more steps. Its id is free.
    Dropped,
}

/// The list on which a request waits for the send queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Mail,
    /// It takes little of the wire.
    Light,
    /// It is a large write.
    Bulk,
}

/// What a reply or a completion leads to.
pub(crate) enum Outcome {
    /// Nothing yet.
    Pending,
    /// The request must be queued for another step.
    NeedsStep,
    /// It has ended, with this errno.
    Ended(Payload, u16),
    /// It was abandoned. Its payload is free, if it still had one, and so is its id unless it
    /// needs another step.
    Abandoned {
        payload: Option<Payload>,
        needs_step: bool,
    },
}
