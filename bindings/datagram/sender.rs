// SPDX-License-Identifier: GPL-2.0

//! The shared half of a socket: sending, and the handlers of its completions.

use crate::{
    buffer::{Buffer, Refused},
    destination::{AddressHandle, Destination, ALL_ATTACHED},
    source::{Header, Source},
};
use base::prelude::*;
use rdma::{Completion, Failure, QueuePair, Received, SendQueue, Tag};

/// A datagram that has arrived.
#[non_exhaustive]
pub struct Datagram<'a> {
    /// Its bytes, without any header.
    pub data: &'a [u8],
    /// The immediate data, in host byte order.
    pub immediate: Option<u32>,
    /// Who sent it.
    pub source: Source,
}

/// Reacts to what happens on one socket.
///
/// `received` and `returned` run one at a time in process context, perhaps before the call that
/// caused them has returned. They may sleep, but not wait for the socket to be dropped.
pub trait Handler: Send + Sync + Sized + 'static {
    /// A datagram has arrived. Its buffer is posted again afterwards.
    fn received(sender: &Sender<Self>, datagram: Datagram<'_>);

    /// Hands back each buffer that the socket has taken, once.
    ///
    /// Success means that its datagram has left, not that it has arrived. Dropping the socket hands
    /// back the rest, the receive buffers too, with `ECANCELED`; such a datagram may have left.
    fn returned(sender: &Sender<Self>, buffer: Buffer, outcome: Result);

    /// The socket works no more, and keeps its buffers until it is dropped. Runs in any context,
    /// any number of times.
    fn failed(&self, failure: Failure);
}

/// What a send needs until it has ended.
struct Loan {
    buffer: Buffer,
    _handle: Arc<AddressHandle>,
}

/// What the send queue's lock protects besides. Dropping a loan or a destination may sleep, so they
/// are taken out first.
pub(crate) struct Outgoing {
    /// One place for each work request, by its number modulo the queue's depth.
    loans: KVec<Option<Loan>>,
    lent: usize,
    mtu: usize,
    pub(crate) default: Option<Destination>,
}

impl Outgoing {
    pub(crate) fn new(depth: usize, mtu: usize) -> Result<Self> {
        let mut loans = KVec::with_capacity(depth, GFP_KERNEL)?;
        for _ in 0..depth {
            loans.push(None, GFP_KERNEL)?;
        }
        Ok(Self {
            loans,
            lent: 0,
            mtu,
            default: None,
        })
    }

    fn take(&mut self, place: usize) -> Option<Loan> {
        let loan = self.loans.get_mut(place)?.take()?;
        self.lent -= 1;
        Some(loan)
    }
}

/// Turns a queue pair's completions into those of datagrams. Since no user can name it, none can
/// reach the work requests of a reliable connection.
pub(crate) struct Adapter<H> {
    pub(crate) handler: H,
    pub(crate) roce: bool,
    /// The owner is flushing the queues, which is no failure.
    pub(crate) closing: Atomic<bool>,
}

impl<H: Handler> rdma::Handler for Adapter<H> {
    type State = Outgoing;

    fn received(completion: &Completion<'_, Self>, message: Received<'_>) {
        // A handler may be slow, and the owner waits behind all that has arrived.
        if completion.handler().closing.load(Relaxed) {
            return;
        }
        if let Some((header, data)) = message.data.split_first_chunk() {
            let roce = completion.handler().roce;
            // SAFETY: It lives as long as the message. `Source` reads only the fields that are set.
            let raw = unsafe { &*message.as_raw() };
            let datagram = Datagram {
                data,
                immediate: message.immediate,
                source: Source::new(raw, Header(*header), roce),
            };
            H::received(&Sender(completion.queue_pair().into()), datagram);
        }
    }

    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>) {
        if let Some(place) = tag {
            Sender(completion.queue_pair().into()).hand_back(place as usize, Ok(()));
        }
    }

    fn failed(&self, failure: Failure) {
        if !self.closing.load(Relaxed) {
            self.handler.failed(failure);
        }
    }
}

/// Sends through a [`Socket`](crate::Socket). It may outlive that, and then refuses.
pub struct Sender<H: Handler>(pub(crate) Arc<QueuePair<Adapter<H>>>);

impl<H: Handler> Clone for Sender<H> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<H: Handler> Sender<H> {
    /// The handler.
    pub fn handler(&self) -> &H {
        &self.0.handler().handler
    }

    /// Runs `f` under the send queue's lock, with interrupts off, and posts its sends in one chain.
    ///
    /// Returns `None`, without running `f`, once the socket is dropped. Any context.
    pub fn with<R>(&self, f: impl FnOnce(&mut Batch<'_, '_>) -> R) -> Option<R> {
        (self.0).with(|queue, outgoing| f(&mut Batch { queue, outgoing }))
    }

    /// [`Batch::send`] for a single datagram. Once the socket is dropped it gives `ENOTCONN`.
    pub fn send(
        &self,
        buffer: Buffer,
        to: Option<&Destination>,
        immediate: Option<u32>,
    ) -> Result<(), Refused<Buffer>> {
        let mut unsent = Some(buffer);
        let sent = self.with(|batch| {
            unsent
                .take()
                .map(|buffer| batch.send(buffer, to, immediate))
        });
        match unsent {
            Some(buffer) => Err(Refused(ENOTCONN, buffer)),
            None => sent.flatten().unwrap_or(Ok(())),
        }
    }

    /// Ends the loan at `place`, if there is one. The adapter must have let go of it. Sleeps.
    pub(crate) fn hand_back(&self, place: usize, outcome: Result) {
        if let Some(loan) = self.0.with_state(|outgoing| outgoing.take(place)) {
            H::returned(self, loan.buffer, outcome);
        }
    }
}

/// The locked send queue of a socket. Nothing here sleeps or allocates.
pub struct Batch<'a, 'q> {
    queue: &'a mut SendQueue<'q>,
    outgoing: &'a mut Outgoing,
}

impl Batch<'_, '_> {
    /// How many more datagrams fit. Each buffer that is handed back makes room for one.
    pub fn room(&self) -> usize {
        self.outgoing.loans.len() - self.outgoing.lent
    }

    /// Sends what `buffer` was filled with, `to` a destination or else to the socket's default.
    /// [`Handler::returned`] hands it back.
    ///
    /// A full queue refuses with `ENOSPC`. So do more bytes than the MTU with `EMSGSIZE`, the lack
    /// of any destination with `EDESTADDRREQ`, a buffer or handle of another port with `EXDEV`, and
    /// a queue pair's number of more than 24 bits with `EINVAL`.
    pub fn send(
        &mut self,
        buffer: Buffer,
        to: Option<&Destination>,
        immediate: Option<u32>,
    ) -> Result<(), Refused<Buffer>> {
        let Outgoing {
            loans,
            lent,
            mtu,
            default,
        } = &mut *self.outgoing;
        let queue = &mut *self.queue;
        // The depth is a power of two.
        let place = queue.added() as usize & (loans.len() - 1);
        let Some(free @ None) = loans.get_mut(place) else {
            return Err(Refused(ENOSPC, buffer));
        };
        let Some(to) = to.or(default.as_ref()) else {
            return Err(Refused(EDESTADDRREQ, buffer));
        };
        let mut post = || {
            buffer.memory.check_domain(queue.domain())?;
            to.handle.port.check_domain(queue.domain())?;
            if buffer.len > *mtu {
                return Err(EMSGSIZE);
            }
            if to.queue_pair > ALL_ATTACHED {
                return Err(EINVAL);
            }
            let (message, handle) = (buffer.memory.at(0, buffer.len)?, to.handle.as_raw());
            let target = (to.queue_pair, to.key);
            // SAFETY: An `Outgoing` belongs to a datagram queue pair. The handle is in its domain,
            // and the loan keeps it until the tag is reported or the queue pair has been closed.
            unsafe { queue.send_datagram(message, handle, target, immediate, place as Tag) }
        };
        if let Err(error) = post() {
            return Err(Refused(error, buffer));
        }
        let _handle = to.handle.clone();
        *free = Some(Loan { buffer, _handle });
        *lent += 1;
        Ok(())
    }
}
