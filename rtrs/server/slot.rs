// SPDX-License-Identifier: GPL-2.0

//! A link's slots. Each has the buffers of one request id, and the request that is using them.

use crate::{link::Link, session::Session};
use base::prelude::*;
use rdma::{Direction::Outgoing, DmaBuffer, MemoryRegion, ProtectionDomain, Remote, Span};
use rtrs::{
    proto::{
        io::{Descriptor, Direction, Message},
        mailbox, Violation,
    },
    Fifo,
};

/// Where a request's data is while it is served.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    /// In the chunk, which the client can still write: `always_invalidate` is off.
    OpenChunk,
    /// In the chunk, whose key is invalidated first.
    ClosedChunk,
    /// In the slot's private buffer.
    Private,
}

/// What the reply to a request in a chunk must know.
#[derive(Clone, Copy)]
pub(crate) struct ByChunk {
    /// Where a read's data goes.
    pub(crate) target: Remote,
    /// How much of the chunk the request occupies.
    pub(crate) used: u32,
}

/// The way that a request came, and that its reply takes. `mailbox` and `chunk` each have a
/// `read` and a `reply`.
#[derive(Clone, Copy)]
pub(crate) enum Via {
    Mailbox,
    Chunk(ByChunk),
}

/// The checked copy of a request's header.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) id: u16,
    pub(crate) cid: u16,
    pub(crate) direction: Direction,
    pub(crate) data_len: u32,
    pub(crate) storage: Storage,
    pub(crate) via: Via,
}

/// A request whose message is still in memory that the client can write.
pub(crate) struct Incoming<'a> {
    pub(crate) arrival: Arrival,
    pub(crate) message: Span<'a>,
    /// What must be copied to the private buffer.
    pub(crate) data: Option<Span<'a>>,
}

/// The result of a request, on its way to the client.
pub(crate) struct Reply<'a> {
    pub(crate) id: u16,
    /// Positive, or zero.
    pub(crate) errno: u16,
    /// What a successful read returns, unless that is nothing.
    pub(crate) data: Option<Span<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Waits at the gate.
    Held,
    /// Holds the gate, and waits for the chunk's key to be invalidated.
    Invalidating,
    /// Holds the gate, and waits for the link's worker.
    Queued,
    /// Belongs to the session's handler, or waits for its reply to be sent.
    Served,
}

impl Arrival {
    /// Its phase once it has taken its gate.
    #[inline]
    pub(crate) fn past_the_gate(&self) -> Phase {
        match self.storage {
            Storage::ClosedChunk => Phase::Invalidating,
            Storage::OpenChunk | Storage::Private => self.servable(),
        }
    }

    /// Its phase once it is ready to be served.
    #[inline]
    pub(crate) fn servable(&self) -> Phase {
        // Admin requests may sleep for long, and their connection must keep answering heartbeats.
        match self.cid {
            0 => Phase::Queued,
            _ => Phase::Served,
        }
    }
}

pub(crate) struct State {
    pub(crate) request: Option<(Phase, Arrival)>,
    /// The message of a request that could not be served at once.
    pub(crate) message: Message,
    /// What opens the chunk to the client.
    pub(crate) region: Option<MemoryRegion>,
}

#[pin_data]
pub(crate) struct Slot {
    /// Memory that the client writes to. Each link has its own, so that no late packet of a lost
    /// path can land in a request that came over another.
    pub(crate) chunk: SetOnce<DmaBuffer>,
    /// Small requests are served from here, out of the client's reach.
    private: Option<DmaBuffer>,
    /// Where a new key or a grant is sent from.
    pub(crate) note: DmaBuffer,
    #[pin]
    pub(crate) state: SpinLockIrq<State>,
}

impl Slot {
    fn new(private: Option<DmaBuffer>, note: DmaBuffer) -> Result<Pin<KBox<Self>>> {
        let state = State {
            request: None,
            message: Message::default(),
            region: None,
        };
        let slot = pin_init!(Self {
            chunk: SetOnce::new(),
            private,
            note,
            state <- new_spinlock_irq!(state),
        });
        KBox::pin_init(slot, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn buffer(&self, storage: Storage) -> Result<&DmaBuffer, Violation> {
        let buffer = match storage {
            Storage::OpenChunk | Storage::ClosedChunk => self.chunk.as_ref(),
            Storage::Private => self.private.as_ref(),
        };
        buffer.ok_or(Violation("request in a chunk that was not granted"))
    }
}

/// A link's slots, by id, and what its worker must look at.
pub(crate) struct RequestTable {
    pub(crate) session: Arc<Session>,
    slots: KVVec<Pin<KBox<Slot>>>,
    /// The ids that the worker must serve.
    pub(crate) queued: Pin<KBox<SpinLockIrq<Fifo<u16>>>>,
    /// Some request may be waiting at its gate.
    pub(crate) holding: Atomic<bool>,
    /// Wakes the worker.
    pub(crate) work: Arc<Bell>,
}

impl RequestTable {
    pub(crate) fn new(link: &Link, session: Arc<Session>, pd: &ProtectionDomain) -> Result<Self> {
        let (terms, depth) = (&link.terms, link.depth());
        let private = match terms.new_keys || terms.features.mailbox {
            true => depth,
            false => 0,
        };
        let mut private = DmaBuffer::many(pd, private, mailbox::MAX_DATA, Outgoing)?.into_iter();
        let mut slots = KVVec::with_capacity(depth, GFP_KERNEL)?;
        for note in DmaBuffer::many(pd, depth, Descriptor::LEN, Outgoing)? {
            slots.push(Slot::new(private.next(), note)?, GFP_KERNEL)?;
        }
        Ok(Self {
            session,
            slots,
            queued: KBox::pin_init(new_spinlock_irq!(Fifo::new(depth)?), GFP_KERNEL)?,
            holding: Atomic::new(false),
            work: Arc::pin_init(Bell::new(), GFP_KERNEL)?,
        })
    }

    #[inline]
    pub(crate) fn slot(&self, id: u16) -> Result<&Slot, Violation> {
        let slot = self.slots.get(usize::from(id));
        slot.map(|slot| &**slot).ok_or(Violation("id out of range"))
    }

    /// Frees the gates of the requests that were never served, once nothing can serve them.
    pub(crate) fn drop_unserved(&self) {
        for slot in &self.slots {
            let unserved = (slot.state.lock().request)
                .take_if(|(phase, _)| matches!(phase, Phase::Invalidating | Phase::Queued));
            unserved.inspect(|(_, arrival)| self.session.leave(arrival.id));
        }
    }
}
