// SPDX-License-Identifier: GPL-2.0

//! The RPCs of one connection, from their call until their regions are back.
//!
//! Everything here runs under the transport's lock, and does not sleep.

use crate::{
    counters::Counters,
    dial::{Cause, Health},
    pool::{self, Pool},
    proto::{
        call::{chunk_error, Chunk, Header},
        plan::{Plan, ReplyForm, Shape},
        reply::{Message, Placement},
        terms::Terms,
        Violation, PLAIN_HEADER,
    },
    ring::Ring,
    rpc::{Offer, Rpc},
};
use base::prelude::*;
use core::{fmt, net::SocketAddr, ops::Range};
use rdma::{Completion, Handler, ProtectionDomain, QueuePair, Quiet, Revocation, SendQueue, Tag};
use sunrpc::{Call, Layout, Outgoing, Reply, Side, Xprt, CALLBACK_SLOTS};

/// For callbacks, and for buffers that wait for their batch to be posted again.
const RECEIVES_BESIDE_REPLIES: usize = 2 * CALLBACK_SLOTS as usize + 32;

/// The server's address, for the log.
#[derive(Clone, Copy)]
pub(crate) struct Server(pub(crate) SocketAddr);

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

base::display!(Server);

/// The only way to the send queue, so that every work request is counted.
struct Poster<H: Handler> {
    queue_pair: Arc<QueuePair<H>>,
    /// The numbers of the work requests that are not known to have completed.
    queued: Range<u64>,
}

impl<H: Handler> Poster<H> {
    /// Posts what `add` adds. After a failure, only closing the connection gets the regions back.
    #[inline(always)]
    fn post<T>(
        &mut self,
        health: &Health,
        add: impl FnOnce(&mut SendQueue<'_>) -> Result<T>,
    ) -> Result<T> {
        let posted = self.queue_pair.with(|queue, _| {
            let added = add(queue);
            self.queued.end = queue.added();
            added
        });
        posted.ok_or(ENOTCONN)?.map_err(|error| {
            health.fail(Cause::with_errno(error, "cannot post a work request"));
            ENOTCONN
        })
    }
}

pub(crate) struct Exchange<H: Handler> {
    xprt: Arc<Xprt>,
    counters: Arc<Counters>,
    server: Server,
    pub(crate) health: Arc<Health>,
    poster: Poster<H>,
    domain: Arc<ProtectionDomain>,
    pub(crate) terms: Terms,
    region_len: usize,
    send_depth: usize,
    ring: Ring,
    pub(crate) pool: Pool,
    rpcs: KVVec<Rpc>,
    read_chunk: Chunk,
    /// Regions that the server has a key to. The send queue keeps a place for each invalidation.
    open: usize,
    /// Invalidations that have been posted, and those that have completed.
    pub(crate) invalidations: (u64, u64),
    credits: u32,
    /// The xids of callbacks whose refusal has not been sent. It never grows.
    refused: KVec<u32>,
    /// Sends are held back until something is returned.
    starved: bool,
    /// The server has replied to something.
    pub(crate) useful: bool,
}

fn shape(layout: Layout, sealed: bool) -> Shape {
    Shape {
        head: layout.head,
        pages: layout.pages,
        tail: layout.tail,
        separable: layout.separable && !sealed,
    }
}

/// A connection that the server has accepted.
pub(crate) struct Accepted {
    pub(crate) server: Server,
    pub(crate) health: Arc<Health>,
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) terms: Terms,
    pub(crate) region_len: usize,
}

impl<H: Handler> Exchange<H> {
    /// Sleeps.
    pub(crate) fn new(
        xprt: &Arc<Xprt>,
        counters: &Arc<Counters>,
        queue_pair: Arc<QueuePair<H>>,
        accepted: &Accepted,
    ) -> Result<KBox<Self>> {
        let depth = queue_pair.with(|queue, _| queue.room()).ok_or(ENOTCONN)?;
        // The largest RPC must fit beside the work requests that no completion is due for.
        if depth * 3 / 4 <= 2 * pool::PER_RPC {
            return Err(EOPNOTSUPP);
        }
        let mut rpcs = KVVec::with_capacity(xprt.slots(), GFP_KERNEL)?;
        for _ in 0..xprt.slots() {
            rpcs.push(Rpc::new()?, GFP_KERNEL)?;
        }
        let queued = 0..0;
        let exchange = Self {
            xprt: xprt.clone(),
            counters: counters.clone(),
            server: accepted.server,
            health: accepted.health.clone(),
            poster: Poster { queue_pair, queued },
            domain: accepted.domain.clone(),
            terms: accepted.terms,
            region_len: accepted.region_len,
            send_depth: depth,
            ring: Ring::new(&accepted.domain, depth)?,
            pool: Pool::new(depth)?,
            rpcs,
            read_chunk: Chunk::default(),
            open: 0,
            invalidations: (0, 0),
            credits: 1,
            refused: KVec::with_capacity(CALLBACK_SLOTS as usize, GFP_KERNEL)?,
            starved: false,
            useful: false,
        };
        Ok(KBox::new(exchange, GFP_KERNEL)?)
    }

    pub(crate) fn send(&mut self, mut call: Call<'_>) -> Result {
        let sealed = call.is_sealed();
        let room = shape(call.reply_layout(), sealed);
        let message = shape(call.message().layout(), sealed);
        let Some(plan) = Plan::new(&message, &room, &self.terms, self.region_len) else {
            self.counters.failed_calls.add(1);
            return Err(EMSGSIZE);
        };
        self.reserve(plan.regions())?;

        let rpc = self.rpcs.get_mut(call.slot()).ok_or(EIO)?;
        let (domain, pool) = (&*self.domain, &mut self.pool);
        let loaded = (rpc.load(&mut call, Side::Call, plan.read.clone(), pool, domain))
            .and_then(|()| rpc.load(&mut call, Side::Reply, plan.written.clone(), pool, domain));
        if let Err(error) = loaded {
            rpc.release(pool, |region| region.unload_unused(domain));
            self.counters.failed_calls.add(1);
            // The device is short of DMA addresses for now.
            return Err(if error == ENOMEM { ENOBUFS } else { EIO });
        }
        if pool.is_low() {
            self.health.bell.ring();
        }

        let xid = call.message().xid();
        let (read, ring) = (&mut self.read_chunk, &mut self.ring);
        let posted = self.poster.post(&self.health, |queue| {
            rpc.open(queue, &plan, read)?;
            let header = Header {
                xid,
                credits: self.xprt.slots() as u32,
                read: (!read.segments().is_empty()).then_some((plan.position() as u32, read)),
                written: Some((plan.form, &rpc.chunk)),
            };
            ring.send(queue, &header, call.message(), &plan.inline)
        });
        let form = plan.form;
        rpc.offer = Some(Offer { xid, room, form });
        self.open += plan.regions();
        let counters = &self.counters;
        if plan.regions() != 0 {
            let written = rpc.chunk.segments();
            counters.read_segments.add(read.segments().len());
            counters.long_calls.add(usize::from(plan.position() == 0));
            (counters.bytes_offered).add(written.iter().map(|piece| piece.len as usize).sum());
            match form {
                ReplyForm::WriteChunk => counters.write_segments.add(written.len()),
                ReplyForm::Inline | ReplyForm::ReplyChunk => {
                    counters.reply_segments.add(written.len())
                }
            }
        }
        counters.bytes_copied_out.add(posted?);
        Ok(())
    }

    pub(crate) fn answer(&mut self, answer: &Outgoing<'_>) -> Result {
        let whole = 0..shape(answer.layout(), true).total();
        if PLAIN_HEADER + whole.end > self.terms.send {
            let cause = Cause::violation("callback whose answer does not fit a message");
            self.health.fail(cause);
            return Err(ENOTCONN);
        }
        self.reserve(0)?;
        let header = Header {
            xid: answer.xid(),
            credits: CALLBACK_SLOTS,
            read: None,
            written: None,
        };
        let posted = self.poster.post(&self.health, |queue| {
            self.ring.send(queue, &header, answer, &[whole])
        });
        self.counters.bytes_copied_out.add(posted?);
        Ok(())
    }

    /// Tells the server, now or once there is room, that callback `xid` should have had no chunks.
    #[cold]
    pub(crate) fn refuse_callback(&mut self, xid: u32) -> Result<(), Violation> {
        base::warn_limited!("{}: a callback with chunks is refused\n", self.server);
        (self.refused.push_within_capacity(xid)).map_err(|_| Violation("too many callbacks"))?;
        self.send_refusals();
        Ok(())
    }

    #[cold]
    fn send_refusals(&mut self) {
        while self.has_room(0) {
            let Some(xid) = self.refused.pop() else {
                return;
            };
            let error = chunk_error(xid, CALLBACK_SLOTS);
            // A failure closes the connection, which tells the server too.
            let _ = (self.poster).post(&self.health, |queue| self.ring.send_bytes(queue, &error));
        }
        self.starved |= !self.refused.is_empty();
    }

    /// Whether the send queue and the ring can take a message with that many `regions`.
    #[inline(always)]
    fn has_room(&self, regions: usize) -> bool {
        let queued = &self.poster.queued;
        let taken = (queued.end - queued.start) as usize + self.open;
        taken + 2 * regions < self.send_depth && !self.ring.is_empty(queued.start)
    }

    /// Checks that a message with that many `regions` can be sent, or has it wait.
    #[inline(always)]
    fn reserve(&mut self, regions: usize) -> Result {
        if self.pool.has(regions) && self.has_room(regions) {
            return Ok(());
        }
        self.starve()
    }

    #[cold]
    fn starve(&mut self) -> Result {
        if self.ring.is_empty(self.poster.queued.start) {
            self.counters.ring_empty.add(1);
        }
        if self.pool.is_low() {
            self.health.bell.ring();
        }
        self.starved = true;
        self.xprt.wait_for_room();
        Err(EAGAIN)
    }

    /// Something has been returned or added that a sender may be waiting for.
    pub(crate) fn feed(&mut self) {
        if core::mem::take(&mut self.starved) {
            self.send_refusals();
            self.xprt.room();
        }
    }

    /// Takes `message`, which may have come with a `revocation`, as a reply.
    pub(crate) fn reply(
        &mut self,
        message: &Message<'_>,
        mut revocation: Option<Revocation<'_>>,
    ) -> Result<(), Violation> {
        // Without an RPC, the caller has been killed or has given up. SUNRPC counts that.
        let Some(reply) = self.xprt.claim(message.xid) else {
            return Ok(());
        };
        let slot = reply.slot();
        let rpc = self.rpcs.get_mut(slot);
        let Some((offer, rpc)) = rpc.and_then(|rpc| Some((rpc.offer.take()?, rpc))) else {
            return Err(Violation("reply before its call"));
        };
        let Offer { xid, room, form } = offer;
        if xid != message.xid || shape(reply.layout(), !room.separable) != room {
            return Err(Violation("reply before its call"));
        }
        if revocation.is_some() {
            let (before, domain) = (rpc.regions.len(), &*self.domain);
            rpc.release(&mut self.pool, |region| {
                let own = revocation.take_if(|it| region.is_revoked_by(it))?;
                region.unload_revoked(domain, own)
            });
            if rpc.regions.len() == before {
                return Err(Violation("reply invalidates a key of another RPC"));
            }
            self.open = self.open.saturating_sub(1);
        }
        self.useful = true;
        if core::mem::replace(&mut self.credits, message.credits) != message.credits {
            // The device may have cut the receive queue short.
            let receives = self.domain.limits().entries_per_queue();
            let most = receives.saturating_sub(RECEIVES_BESIDE_REPLIES);
            self.xprt.set_credits(most.min(message.credits as usize));
        }

        let (inline, placement) = match message.reply(&room, form, &rpc.chunk) {
            Ok((inline, placement)) => (inline, Ok(placement)),
            Err(Violation(text)) => {
                self.counters.bad_replies.add(1);
                base::warn_limited!("{}: an RPC fails: {}\n", self.server, text);
                (&[][..], Err(EIO))
            }
        };
        if rpc.regions.is_empty() {
            finish(&self.counters, reply, placement, inline);
        } else {
            rpc.inline.clear();
            // A received message fits, so this does not allocate.
            let kept = rpc.inline.extend_from_slice(inline, GFP_ATOMIC);
            rpc.reply = Some((reply, kept.map_err(Error::from).and(placement)));
            self.invalidate(slot);
        }
        self.feed();
        Ok(())
    }

    /// Takes the keys of an RPC away from the server, which then cannot reply to it.
    pub(crate) fn invalidate(&mut self, slot: usize) {
        let Some(rpc) = self.rpcs.get_mut(slot) else {
            return;
        };
        rpc.offer = None;
        let posted = self.poster.post(&self.health, |queue| {
            let mut open = rpc.regions.iter_mut().filter(|region| region.is_open());
            open.try_fold(0, |count, region| {
                region.close(queue, slot as Tag).map(|()| count + 1)
            })
        });
        if let Ok(count) = posted {
            self.open = self.open.saturating_sub(count);
            self.invalidations.0 += count as u64;
            self.counters.local_invalidations.add(count);
        }
    }

    /// A work request has completed: an invalidation, if it has the `slot` of an RPC.
    pub(crate) fn sent(&mut self, completion: &Completion<'_, H>, slot: Option<Tag>) {
        self.poster.queued.start = completion.retired();
        if let Some(rpc) = slot.and_then(|slot| self.rpcs.get_mut(slot as usize)) {
            self.invalidations.1 += 1;
            rpc.release(&mut self.pool, |region| region.unload(completion));
            if let Some((reply, placement)) = rpc.reply.take_if(|_| rpc.regions.is_empty()) {
                finish(&self.counters, reply, placement, &rpc.inline);
            }
        }
        self.feed();
    }

    /// Gives back what the RPCs of a closed connection have lent, and ends those that have their
    /// reply. SUNRPC sends the others again.
    pub(crate) fn reclaim(&mut self, quiet: &Quiet<'_>) {
        for rpc in &mut self.rpcs {
            self.counters.regions_reclaimed.add(rpc.regions.len());
            for mut region in rpc.regions.drain_all() {
                drop(region.reclaim(quiet));
            }
            if let Some((reply, placement)) = rpc.reply.take() {
                finish(&self.counters, reply, placement, &rpc.inline);
            }
        }
    }
}

/// Ends an RPC whose regions are back.
#[inline(always)]
fn finish(counters: &Counters, mut reply: Reply, placement: Result<Placement>, inline: &[u8]) {
    let result = placement.and_then(|placement| {
        reply.shorten_head(placement.head);
        let mut copied = 0;
        for (offset, bytes) in placement.copies(inline) {
            if !bytes.is_empty() {
                reply.write(offset, bytes)?;
                copied += bytes.len();
            }
        }
        counters.bytes_copied_in.add(copied);
        (counters.bytes_returned).add(placement.len.saturating_sub(copied));
        Ok(placement.len)
    });
    reply.complete(result);
}
