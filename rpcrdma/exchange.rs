// SPDX-License-Identifier: GPL-2.0

//! The RPCs of one connection, from their call until their regions are back.
//!
//! Everything here runs under the transport's lock, and does not sleep.

use crate::{
    owner::{Conn, Link},
    pool::{self, Pool, Region},
    proto::{
        call::{Chunk, Header},
        plan::{Pieces, Plan, ReplyForm, Shape},
        reply::{Message, Placement},
        terms::{Terms, INLINE},
        Segment, Violation, PLAIN_HEADER,
    },
    ring::Ring,
    transport::Shared,
};
use core::ops::Range;
use kernel::{prelude::*, sync::Arc};
use rdma::{
    Cause, Completion, Direction, ProtectionDomain, QueuePair, Quiet, Received, SendQueue, Tag,
};
use sunrpc::{Call, Layout, Outgoing, Reply, Side, CALLBACK_SLOTS};

/// For callbacks, and for buffers that wait for their batch to be posted again.
const RECEIVES_BESIDE_REPLIES: usize = 2 * CALLBACK_SLOTS as usize + 32;

/// A call that waits for its reply.
#[derive(Clone, Copy)]
struct Offer {
    xid: u32,
    room: Shape,
    form: ReplyForm,
}

/// The state of one slot.
struct Rpc {
    offer: Option<Offer>,
    /// Where the server may write its reply.
    chunk: Chunk,
    /// Those of the read chunk come first.
    regions: KVec<Region>,
    /// A reply that waits for the regions' invalidation, and its inline part. That cannot be copied
    /// sooner: unmapping a region may overwrite its memory with the adapter's copy.
    reply: Option<(Reply, Result<Placement>)>,
    inline: KVec<u8>,
}

pub(crate) struct Exchange {
    pub(crate) link: Arc<Link>,
    queue_pair: Arc<QueuePair<Conn>>,
    domain: Arc<ProtectionDomain>,
    pub(crate) terms: Terms,
    region_len: usize,
    send_depth: usize,
    /// The numbers of the work requests that are not known to have completed.
    queued: Range<u64>,
    ring: Ring,
    pub(crate) pool: Pool,
    rpcs: KVVec<Rpc>,
    read_chunk: Chunk,
    /// Regions that the server has a key to. The send queue keeps a place for each invalidation.
    open: usize,
    /// Invalidations that have been posted, and those that have completed.
    pub(crate) invalidations: (u64, u64),
    credits: u32,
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

impl Exchange {
    /// Sleeps.
    pub(crate) fn new(
        link: Arc<Link>,
        queue_pair: Arc<QueuePair<Conn>>,
        domain: Arc<ProtectionDomain>,
        slots: usize,
        region_len: usize,
    ) -> Result<KBox<Self>> {
        let depth = queue_pair.with(|queue, ()| queue.room()).ok_or(ENOTCONN)?;
        // The largest RPC must fit beside the work requests that no completion is due for.
        if depth * 3 / 4 <= 2 * pool::PER_RPC {
            return Err(EOPNOTSUPP);
        }
        let mut rpcs = KVVec::with_capacity(slots, GFP_KERNEL)?;
        for _ in 0..slots {
            let rpc = Rpc {
                offer: None,
                chunk: Chunk::default(),
                regions: KVec::with_capacity(pool::PER_RPC, GFP_KERNEL)?,
                reply: None,
                inline: KVec::with_capacity(INLINE, GFP_KERNEL)?,
            };
            rpcs.push(rpc, GFP_KERNEL)?;
        }
        let exchange = Self {
            terms: link.terms(),
            link,
            queue_pair,
            region_len,
            send_depth: depth,
            queued: 0..0,
            ring: Ring::new(&domain, depth)?,
            domain,
            pool: Pool::new(depth)?,
            rpcs,
            read_chunk: Chunk::default(),
            open: 0,
            invalidations: (0, 0),
            credits: 1,
            starved: false,
            useful: false,
        };
        Ok(KBox::new(exchange, GFP_KERNEL)?)
    }

    pub(crate) fn send(&mut self, shared: &Shared, mut call: Call<'_>) -> Result {
        let sealed = call.is_sealed();
        let room = shape(call.reply_layout(), sealed);
        let message = shape(call.message().layout(), sealed);
        let Some(plan) = Plan::new(&message, &room, &self.terms, self.region_len) else {
            shared.counters.failed_calls.add(1);
            return Err(EMSGSIZE);
        };
        self.reserve(shared, plan.regions)?;

        let rpc = self.rpcs.get_mut(call.slot()).ok_or(EIO)?;
        let (domain, pool) = (&*self.domain, &mut self.pool);
        let loaded = (rpc.load(&mut call, Side::Call, plan.read.clone(), pool, domain))
            .and_then(|()| rpc.load(&mut call, Side::Reply, plan.written.clone(), pool, domain));
        if let Err(error) = loaded {
            rpc.release(pool, |region| region.unload_unused(domain));
            shared.counters.failed_calls.add(1);
            // The device is short of DMA addresses for now.
            return Err(if error == ENOMEM { ENOBUFS } else { EIO });
        }
        if pool.is_low() {
            self.link.health.bell.ring();
        }

        let xid = call.message().xid();
        let (read, ring) = (&mut self.read_chunk, &mut self.ring);
        let posted = self.queue_pair.with(|queue, ()| {
            rpc.open(queue, &plan, read)?;
            let header = Header {
                xid,
                credits: shared.xprt.slots() as u32,
                read: (!read.segments().is_empty()).then_some((plan.position() as u32, read)),
                written: Some((plan.form, &rpc.chunk)),
            };
            let sent = ring.send(queue, &header, call.message(), &plan.inline);
            self.queued.end = queue.added();
            sent
        });
        let form = plan.form;
        rpc.offer = Some(Offer { xid, room, form });
        self.open += plan.regions;
        let counters = &shared.counters;
        if plan.regions != 0 {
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
        counters.bytes_copied_out.add(self.posted(posted)?);
        Ok(())
    }

    pub(crate) fn answer(&mut self, shared: &Shared, answer: &Outgoing<'_>) -> Result {
        let whole = 0..shape(answer.layout(), true).total();
        if PLAIN_HEADER + whole.end > self.terms.send {
            let cause = Cause::violation("callback whose answer does not fit a message");
            self.link.health.fail(cause);
            return Err(ENOTCONN);
        }
        self.reserve(shared, 0)?;
        let header = Header {
            xid: answer.xid(),
            credits: CALLBACK_SLOTS,
            read: None,
            written: None,
        };
        let posted = self.queue_pair.with(|queue, ()| {
            let sent = self.ring.send(queue, &header, answer, &[whole]);
            self.queued.end = queue.added();
            sent
        });
        shared.counters.bytes_copied_out.add(self.posted(posted)?);
        Ok(())
    }

    /// Checks that a message with that many `regions` can be sent, or has it wait.
    #[inline(always)]
    fn reserve(&mut self, shared: &Shared, regions: usize) -> Result {
        let taken = (self.queued.end - self.queued.start) as usize + self.open;
        let ring_empty = self.ring.is_empty(self.queued.start);
        if self.pool.has(regions) && taken + 2 * regions < self.send_depth && !ring_empty {
            return Ok(());
        }
        self.starve(shared, ring_empty)
    }

    #[cold]
    fn starve(&mut self, shared: &Shared, ring_empty: bool) -> Result {
        if ring_empty {
            shared.counters.ring_empty.add(1);
        }
        if self.pool.is_low() {
            self.link.health.bell.ring();
        }
        self.starved = true;
        shared.xprt.wait_for_room();
        Err(EAGAIN)
    }

    /// Something has been returned or added that a sender may be waiting for.
    pub(crate) fn feed(&mut self, shared: &Shared) {
        if core::mem::take(&mut self.starved) {
            shared.xprt.room();
        }
    }

    /// After a failed post, only closing the connection gets the regions back.
    fn posted<T>(&self, posted: Option<Result<T>>) -> Result<T> {
        posted.ok_or(ENOTCONN)?.map_err(|error| {
            let cause = Cause::with_errno(error, "cannot post a work request");
            self.link.health.fail(cause);
            ENOTCONN
        })
    }

    /// Takes `message`, which came in `received`, as a reply.
    pub(crate) fn reply(
        &mut self,
        shared: &Shared,
        message: &Message<'_>,
        received: &Received<'_>,
    ) -> Result<(), Violation> {
        // Without an RPC, the caller has been killed or has given up. SUNRPC counts that.
        let Some(reply) = shared.xprt.claim(message.xid) else {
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
        if received.revokes() {
            let (before, domain) = (rpc.regions.len(), &*self.domain);
            rpc.release(&mut self.pool, |region| {
                region.unload_revoked(domain, received)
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
            shared.xprt.set_credits(most.min(message.credits as usize));
        }

        let (inline, placement) = match message.reply(&room, form, &rpc.chunk) {
            Ok((inline, placement)) => (inline, Ok(placement)),
            Err(Violation(text)) => {
                shared.counters.bad_replies.add(1);
                base::warn_limited!("{}: an RPC fails: {}\n", self.link.server, text);
                (&[][..], Err(EIO))
            }
        };
        if rpc.regions.is_empty() {
            finish(shared, reply, placement, inline);
        } else {
            rpc.inline.clear();
            // A received message fits, so this does not allocate.
            let kept = rpc.inline.extend_from_slice(inline, GFP_ATOMIC);
            rpc.reply = Some((reply, kept.map_err(Error::from).and(placement)));
            self.invalidate(shared, slot);
        }
        self.feed(shared);
        Ok(())
    }

    /// Takes the keys of an RPC away from the server, which then cannot reply to it.
    pub(crate) fn invalidate(&mut self, shared: &Shared, slot: usize) {
        let Some(rpc) = self.rpcs.get_mut(slot) else {
            return;
        };
        rpc.offer = None;
        let posted = self.queue_pair.with(|queue, ()| {
            let mut open = rpc.regions.iter_mut().filter(|region| region.is_open());
            let closed = open.try_fold(0, |count, region| {
                region.close(queue, slot as Tag).map(|()| count + 1)
            });
            self.queued.end = queue.added();
            closed
        });
        if let Ok(count) = self.posted(posted) {
            self.open = self.open.saturating_sub(count);
            self.invalidations.0 += count as u64;
            shared.counters.local_invalidations.add(count);
        }
    }

    /// A work request has completed: an invalidation, if it has the `slot` of an RPC.
    pub(crate) fn sent(
        &mut self,
        shared: &Shared,
        completion: &Completion<'_, Conn>,
        slot: Option<Tag>,
    ) {
        self.queued.start = completion.retired();
        if let Some(rpc) = slot.and_then(|slot| self.rpcs.get_mut(slot as usize)) {
            self.invalidations.1 += 1;
            rpc.release(&mut self.pool, |region| region.unload(completion));
            if let Some((reply, placement)) = rpc.reply.take_if(|_| rpc.regions.is_empty()) {
                finish(shared, reply, placement, &rpc.inline);
            }
        }
        self.feed(shared);
    }

    /// Gives back what the RPCs of a closed connection have lent, and ends those that have their
    /// reply. SUNRPC sends the others again.
    pub(crate) fn reclaim(&mut self, shared: &Shared, quiet: &Quiet<'_>) {
        for rpc in &mut self.rpcs {
            shared.counters.regions_reclaimed.add(rpc.regions.len());
            for mut region in rpc.regions.drain_all() {
                drop(region.reclaim(quiet));
            }
            if let Some((reply, placement)) = rpc.reply.take() {
                finish(shared, reply, placement, &rpc.inline);
            }
        }
    }
}

/// Ends an RPC whose regions are back.
#[inline(always)]
fn finish(shared: &Shared, mut reply: Reply, placement: Result<Placement>, inline: &[u8]) {
    let result = placement.and_then(|placement| {
        reply.shorten_head(placement.head);
        let mut copied = 0;
        for (offset, bytes) in placement.copies(inline) {
            if !bytes.is_empty() {
                reply.write(offset, bytes)?;
                copied += bytes.len();
            }
        }
        shared.counters.bytes_copied_in.add(copied);
        (shared.counters.bytes_returned).add(placement.len.saturating_sub(copied));
        Ok(placement.len)
    });
    reply.complete(result);
}

impl Rpc {
    /// Maps each of the `pieces` of one `side` in a region of its own.
    #[inline(always)]
    fn load(
        &mut self,
        call: &mut Call<'_>,
        side: Side,
        pieces: Pieces,
        pool: &mut Pool,
        domain: &ProtectionDomain,
    ) -> Result {
        let direction = match side {
            Side::Call => Direction::Outgoing,
            Side::Reply => Direction::Incoming,
        };
        for piece in pieces {
            let payload = call.lend(side, piece)?;
            let mut region = pool.take().ok_or(ENOMEM)?;
            if let Err((error, _)) = region.load(domain, payload, direction) {
                pool.put_back(region);
                return Err(error);
            }
            // A call lends no more pieces than there is room for.
            let _ = self.regions.push_within_capacity(region);
        }
        Ok(())
    }

    /// Registers the regions, and describes them in `read` and in its own chunk.
    fn open(&mut self, queue: &mut SendQueue<'_>, plan: &Plan, read: &mut Chunk) -> Result {
        read.clear();
        self.chunk.clear();
        let reads = plan.read.len();
        for (index, region) in self.regions.iter_mut().enumerate() {
            let (remote, chunk) = match index < reads {
                true => (region.share(queue)?, &mut *read),
                false => (region.open(queue)?, &mut self.chunk),
            };
            let segment = Segment {
                key: remote.key,
                len: region.payload_len().ok_or(ENODATA)?.try_into()?,
                address: remote.address,
            };
            chunk.push(segment).ok_or(E2BIG)?;
        }
        Ok(())
    }

    /// Puts each region back that `unload` gets the payload of. Dropping that ends its loan.
    fn release<P>(&mut self, pool: &mut Pool, mut unload: impl FnMut(&mut Region) -> Option<P>) {
        for index in (0..self.regions.len()).rev() {
            if self.regions.get_mut(index).and_then(&mut unload).is_none() {
                continue;
            }
            // Their order matters only until they are open.
            if let Some(mut region) = self.regions.pop() {
                if let Some(place) = self.regions.get_mut(index) {
                    core::mem::swap(place, &mut region);
                }
                pool.put_back(region);
            }
        }
    }
}
