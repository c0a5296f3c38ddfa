// SPDX-License-Identifier: GPL-2.0

//! A link's slots. Each has the buffers of one request id, and the request that is using them.

use crate::{limits, link::Link, session::Session};
use base::{prelude::*, scatter::Scatter, work::WorkQueue};
use rdma::{Direction::Outgoing, DmaBuffer, OpenBuffer, ProtectionDomain, Remote, Span};
use rtrs::proto::{
    io::{Descriptor, Direction, Message, MAX_MESSAGE},
    mailbox, Violation,
};

/// How many admin requests of a link may sleep at once. Our client sends one at a time.
const ADMIN_TASKS: u16 = 8;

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
    /// Whether the client is told the chunk's key, which has not always changed.
    pub(crate) sends_key: bool,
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

/// Room for the private copy of a message.
#[derive(Default)]
pub(crate) struct MessageCopy {
    short: [u8; 32],
    /// Most messages are short, and clearing room for the longest would show.
    long: Option<[u8; MAX_MESSAGE]>,
}

impl MessageCopy {
    #[inline(always)]
    pub(crate) fn room(&mut self, len: usize) -> Result<&mut [u8], Violation> {
        match self.short.get_mut(..len) {
            Some(room) => Ok(room),
            None => (self.long.insert([0; MAX_MESSAGE]).get_mut(..len))
                .ok_or(Violation("user message is too long")),
        }
    }
}

/// A request whose header and message have been copied.
pub(crate) struct Incoming<'a> {
    pub(crate) arrival: Arrival,
    pub(crate) message: &'a [u8],
    /// What must still be copied to the private buffer.
    pub(crate) data: Option<Span<'a>>,
}

/// The result of a request, on its way to the client.
pub(crate) struct Reply {
    pub(crate) id: u16,
    /// Positive, or zero.
    pub(crate) errno: u16,
    /// How much data a successful read returns.
    pub(crate) len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Waits at the gate.
    Held,
    /// Holds the gate, and waits for the chunk's key to be invalidated.
    Invalidating,
    /// Belongs to the session's handler, or waits for its reply to be sent.
    Served,
}

impl Arrival {
    /// Its phase once it has taken its gate.
    #[inline]
    pub(crate) fn past_the_gate(&self) -> Phase {
        match self.storage {
            Storage::ClosedChunk => Phase::Invalidating,
            Storage::OpenChunk | Storage::Private => Phase::Served,
        }
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) request: Option<(Phase, Arrival)>,
    /// The message of a request that could not be served at once.
    pub(crate) message: Message,
    /// Memory that the client writes to. Each link has its own, so that no late packet of a lost
    /// path can land in a request that came over another.
    pub(crate) chunk: Option<OpenBuffer>,
    /// How much of the chunk has gone out, of a reply that the send queue takes bit by bit.
    pub(crate) sent: usize,
}

impl State {
    #[inline]
    pub(crate) fn chunk(&mut self) -> Result<&mut OpenBuffer, Violation> {
        (self.chunk.as_mut()).ok_or(Violation("request in a chunk that was not granted"))
    }

    #[inline]
    pub(crate) fn expect_free(&self) -> Result<(), Violation> {
        (self.request.is_none().then_some(())).ok_or(Violation("request with an id that is in use"))
    }
}

/// Small requests are served from here, out of the client's reach. So is any read that fits.
pub(crate) struct Private {
    pub(crate) buffer: DmaBuffer,
    /// The pages that the buffer lies in.
    pub(crate) memory: Arc<Scatter>,
}

#[pin_data]
pub(crate) struct Slot {
    private: Option<Private>,
    /// Where a new key or a grant is sent from.
    pub(crate) note: DmaBuffer,
    #[pin]
    pub(crate) state: SpinLockIrq<State>,
}

impl Slot {
    fn new(private: Option<DmaBuffer>, note: DmaBuffer) -> Result<Pin<KBox<Self>>> {
        let private = private.map(|buffer| -> Result<_> {
            let memory = Scatter::new([buffer.whole().pages().0].into_iter())?;
            Ok(Private { buffer, memory })
        });
        let (private, state) = (private.transpose()?, State::default());
        let slot = pin_init!(Self {
            private,
            note,
            state <- new_spinlock_irq!(state),
        });
        KBox::pin_init(slot, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn private(&self) -> Result<&Private> {
        self.private.as_ref().ok_or(EINVAL)
    }
}

/// A link's slots, by id.
pub(crate) struct RequestTable {
    pub(crate) session: Arc<Session>,
    slots: KVVec<Pin<KBox<Slot>>>,
    /// Some request may be waiting at its gate.
    pub(crate) holding: Atomic<bool>,
    /// Gives each request of connection 0 a task, since it may sleep for long. Only the link's
    /// owner empties this, so that no task ever drops its own queue.
    pub(crate) tasks: Pin<KBox<Mutex<Option<WorkQueue>>>>,
}

impl RequestTable {
    pub(crate) fn new(link: &Link, session: Arc<Session>, pd: &ProtectionDomain) -> Result<Self> {
        let (terms, depth) = (&link.terms, link.depth());
        // A client takes the lowest free ids for large requests. These are only a saving, and so
        // are done without when memory is fragmented.
        let chunk_size = terms.geometry.chunk_size() as usize;
        let mut large = KVec::new();
        for _ in 0..limits::read_buffers(terms) {
            match DmaBuffer::new(pd, chunk_size, Outgoing) {
                Ok(buffer) => large.push(buffer, GFP_KERNEL)?,
                Err(_) => break,
            }
        }
        let small = match terms.new_keys || terms.features.mailbox {
            true => depth - large.len(),
            false => 0,
        };
        let small = DmaBuffer::many(pd, small, mailbox::MAX_DATA, Outgoing)?;
        let mut private = Iterator::chain(large.into_iter(), small);
        let mut slots = KVVec::with_capacity(depth, GFP_KERNEL)?;
        for note in DmaBuffer::many(pd, depth, Descriptor::LEN, Outgoing)? {
            slots.push(Slot::new(private.next(), note)?, GFP_KERNEL)?;
        }
        let tasks = Some(WorkQueue::new(c"rtrs_admin", ADMIN_TASKS)?);
        Ok(Self {
            session,
            slots,
            holding: Atomic::new(false),
            tasks: KBox::pin_init(new_mutex!(tasks), GFP_KERNEL)?,
        })
    }

    #[inline]
    pub(crate) fn slot(&self, id: u16) -> Result<&Slot, Violation> {
        let slot = self.slots.get(usize::from(id));
        slot.map(|slot| &**slot).ok_or(Violation("id out of range"))
    }

    /// Once `link` is closed, frees the gates of the requests that were never served, and lets go
    /// of the chunks. A request that is being served has its own hold on its data.
    pub(crate) fn clear(&self, link: &Link) {
        for slot in &self.slots {
            let mut state = slot.state.lock();
            let unserved = (state.request).take_if(|(phase, _)| *phase == Phase::Invalidating);
            let _chunk = state.chunk.take();
            drop(state);
            unserved.inspect(|(_, arrival)| self.session.leave(arrival.id, link));
        }
    }
}
