// SPDX-License-Identifier: GPL-2.0

//! Sets a link up, connection by connection, and takes it down again.

use crate::{
    conn::Conn,
    link::{Link, Ready, Route},
    slot::{Slot, TRAILER_LEN},
    trace::Label,
    Limits, PathAddress,
};
use base::linux::{
    prelude::*,
    sync::{new_spinlock_irq, Arc},
};
use base::{reserve::Reserve, sync::Bell, time::now_ms};
use rdma::{
    Config, Connection, Direction, DmaBuffer, DmaPayload, Id, Polling, ProtectionDomain, SendQueue,
};
use rtrs::{
    proto::{
        connect::{Accept, Request},
        failover::Answer,
        info,
        io::{Descriptor, Fence, NewKey},
        mailbox, Millis, Violation,
    },
    Cause, Ends, Fifo, Inbox, Mailbox, SEND_DEPTH,
};

const PAGE: usize = 4096;
/// Low enough for the longest write to fit a send queue even at one piece per work request.
const MAX_SEGMENTS: usize = 128;
/// Enough for the default depth on the first connection, where the depth is not yet known.
const ADMIN_RECEIVES: usize = 512;
/// How long ib_core looks for the server's link-layer address. It can miss a reply that comes at
/// once and then notices it only at this timeout, so this must be short, and below any step's.
const NEIGHBOUR_TIMEOUT: u32 = 3000;
/// How long an orderly close waits for the server to confirm it.
const FAREWELL: Millis = 1000;

/// What an attempt needs to know.
pub(crate) struct Plan<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) address: PathAddress,
    /// The request of connection 0.
    pub(crate) request: Request,
    pub(crate) tos: Option<u8>,
    /// How long each step may take.
    pub(crate) timeout: u32,
    pub(crate) rank: u64,
    pub(crate) reserve: &'a Reserve,
}

/// Owns the connections of a link.
pub(crate) struct Attempt {
    pub(crate) link: Arc<Link>,
    connections: KVec<Connection<Conn>>,
    pub(crate) domain: Option<Arc<ProtectionDomain>>,
    steps: usize,
    /// A link whose failure ends the attempt too. It rings the same bell.
    sponsor: Option<Arc<Link>>,
}

impl Attempt {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            connections: KVec::new(),
            domain: None,
            steps: 0,
            sponsor: None,
        }
    }

    /// Connects and, if the link is still `wanted` then, shakes hands.
    pub(crate) fn connect(
        &mut self,
        plan: &Plan<'_>,
        wanted: impl FnOnce() -> bool,
    ) -> Result<Option<(Arc<Route>, Ends)>, Cause> {
        let count = plan.request.connections;
        self.connections.reserve(count.into(), GFP_KERNEL)?;

        let id = self.resolve(plan)?;
        let domain = self.domain.insert(id.new_domain()?).clone();
        let (client, server) = id.ends()?;
        self.open(plan, &domain, id, 0, ADMIN_RECEIVES)?;
        let accept = self.link.progress.lock().accept;
        let terms = accept.ok_or(EINVAL)??;
        if terms.features.shared_with(plan.request.features) != terms.features {
            return Err(Violation("extension that was not offered").into());
        }
        let limits = self.check_limits(&terms, &domain)?;
        for cid in 1..count {
            let id = self.resolve(plan)?;
            self.open(plan, &domain, id, cid, limits.queue_depth)?;
        }

        if !wanted() {
            return Ok(None);
        }
        self.shake_hands(plan, &domain, terms, &limits)?;
        let mut queue_pairs = KVec::with_capacity(count.into(), GFP_KERNEL)?;
        for connection in &self.connections {
            queue_pairs.push(connection.queue_pair().clone(), GFP_KERNEL)?;
        }
        let fence = || DmaBuffer::new(&domain, Fence::LEN, Direction::Outgoing);
        let fence = terms.features.fence.then(fence).transpose()?;
        let ends = Ends::new(client, server, &domain);
        self.link.label.populate(Label::new(plan.name, ends)?);
        let link = self.link.clone();
        let route = Route::new(link, domain, queue_pairs, plan.rank, plan.address, fence)?;
        Ok(Some((route, ends)))
    }

    /// Asks for the first connection only, and closes it at once if it comes.
    ///
    /// Gives up when `sponsor` fails and `bell` is rung.
    pub(crate) fn probe(plan: &Plan<'_>, sponsor: &Arc<Link>, bell: &Arc<Bell>) -> Result<Answer> {
        let (transport, stats) = (sponsor.transport.clone(), sponsor.stats.clone());
        let mut this = Self::new(Link::new(transport, stats, bell.clone())?);
        this.sponsor = Some(sponsor.clone());
        let opened = this.resolve(plan).and_then(|id| {
            let domain = this.domain.insert(id.new_domain()?).clone();
            this.open(plan, &domain, id, 0, 1)
        });
        let rejection = this.link.progress.lock().rejection;
        Ok(match opened {
            Ok(()) => Answer::Dropped,
            Err(_) => rejection.map_or(Answer::Unknown, Answer::of_rejection),
        })
    }

    fn step(&mut self, plan: &Plan<'_>, what: &'static str) -> Result<(), Cause> {
        // The connection manager handles the answer on a workqueue, and allocates there.
        plan.reserve.make_room();
        self.steps += 1;
        let done = || {
            (self.sponsor.iter()).try_for_each(|sponsor| sponsor.health.check())?;
            Ok((self.link.progress.lock().steps >= self.steps).then_some(()))
        };
        self.link.health.wait_for(plan.timeout.into(), what, done)
    }

    fn resolve(&mut self, plan: &Plan<'_>) -> Result<Id, Cause> {
        let (from, to) = (plan.address.source, plan.address.destination);
        let id = Id::resolve_address(from, to, plan.tos, NEIGHBOUR_TIMEOUT, self.link.clone())
            .map_err(|error| {
                Cause::with_errno(error, "no RDMA device or route for these addresses")
            })?;
        self.step(plan, "the server's address")?;
        (id.resolve_route(plan.timeout))
            .map_err(|error| Cause::with_errno(error, "no route to the server"))?;
        self.step(plan, "a route")?;
        Ok(id)
    }

    fn open(
        &mut self,
        plan: &Plan<'_>,
        domain: &Arc<ProtectionDomain>,
        id: Id,
        cid: u16,
        receives: usize,
    ) -> Result<(), Cause> {
        let polling = match usize::from(cid) <= self.link.transport.cpus {
            true => Polling::SoftIrq,
            false => Polling::Direct,
        };
        let mut config = Config::new(domain, polling);
        config.send_depth = SEND_DEPTH;
        config.send_segments = if cid == 0 { 2 } else { MAX_SEGMENTS };
        config.receive_depth = receives;
        config.vector = cid.saturating_sub(1).into();

        let (conn, state) = Conn::new(self.link.clone(), cid.into())?;
        let request = Request {
            cid,
            ..plan.request
        }
        .encode();
        let connection = Connection::connect(id, &config, conn, state, &request)?;
        self.connections.push(connection, GFP_KERNEL)?;
        self.step(plan, "the server to accept")
    }

    /// Returns the session's limits, provided that this server and adapter can keep them.
    fn check_limits(&self, terms: &Accept, domain: &ProtectionDomain) -> Result<Limits, Cause> {
        let adapter = domain.limits();
        // Data that starts inside a page ends in one more; a write must fit half the send queue.
        let gathered = (adapter.entries_per_queue() / 4).saturating_mul(adapter.send_segments);
        let pages = adapter.region_pages.min(gathered).saturating_sub(1);
        let max_segments = pages.min(MAX_SEGMENTS);
        let (depth, server_io) = (
            terms.geometry.queue_depth().into(),
            terms.max_io_size() as usize,
        );
        let limits = self.link.transport.settle(Limits {
            queue_depth: depth,
            max_io_size: server_io.min(max_segments * PAGE),
            max_segments,
        })?;

        let header = terms.max_header_size as usize;
        let needs = [
            ("the server's sess_queue_depth", limits.queue_depth, depth),
            (
                "the server's max_chunk_size",
                limits.max_io_size + header,
                server_io + header,
            ),
            (
                "the adapter's largest request",
                limits.max_io_size.max(PAGE),
                max_segments * PAGE,
            ),
        ];
        match needs.into_iter().find(|(_, needed, has)| has < needed) {
            Some((setting, needed, has)) => Err(Cause::shrunk(setting, needed, has)),
            None => Ok(limits),
        }
    }

    fn shake_hands(
        &mut self,
        plan: &Plan<'_>,
        domain: &ProtectionDomain,
        terms: Accept,
        limits: &Limits,
    ) -> Result<(), Cause> {
        let io_connections = self.connections.get(1..).unwrap_or_default();
        let mailboxes = if terms.features.mailbox {
            io_connections.len()
        } else {
            0
        };
        let descriptors = usize::from(terms.geometry.queue_depth()) + mailboxes;
        let reply_len = info::REPLY_LEN + descriptors * Descriptor::LEN;
        let room = KVVec::zeroed(reply_len, GFP_KERNEL)?;
        // The empty vector goes after the lock does: freeing may sleep.
        let _empty = core::mem::replace(&mut self.link.progress.lock().reply, room);

        let keys = if terms.new_keys { NewKey::LEN } else { 0 };
        for (cid, connection) in self.connections.iter().enumerate() {
            let waiting = Fifo::new(limits.queue_depth)?;
            connection
                .queue_pair()
                .with(|_, state| state.waiting = waiting);
            match cid {
                0 => connection.receive(reply_len, Descriptor::LEN)?,
                _ => connection.receive(0, keys)?,
            }
        }
        let mut slots = KVVec::with_capacity(limits.queue_depth, GFP_KERNEL)?;
        for trailer in
            DmaBuffer::many(domain, limits.queue_depth, TRAILER_LEN, Direction::Outgoing)?
        {
            let slot = Slot::new(trailer, DmaPayload::new(domain, limits.max_io_size)?);
            slots.push(
                KBox::pin_init(new_spinlock_irq!(slot), GFP_KERNEL)?,
                GFP_KERNEL,
            )?;
        }

        let inboxes = self.send_info_request(plan, domain, mailboxes)?;
        let bytes = self.await_info_reply(plan)?;
        let reply = info::Reply::decode(&bytes, &terms, mailboxes)?;
        for (slot, chunk) in slots.iter().zip(reply.chunks()) {
            slot.lock().chunk = Some(chunk);
        }
        let rings = inboxes.into_iter().zip(reply.mailboxes.iter());
        for (connection, (ours, theirs)) in io_connections.iter().zip(rings) {
            let (queue_pair, mailbox) = (
                connection.queue_pair(),
                Mailbox::new(domain, &ours, &theirs)?,
            );
            queue_pair.handler().inbox.populate(ours.buffer);
            queue_pair.with(|_, state| state.mailbox = Some(mailbox));
        }
        self.link.set_ready(Ready { terms, slots });
        Ok(())
    }

    fn send_info_request(
        &self,
        plan: &Plan<'_>,
        domain: &ProtectionDomain,
        mailboxes: usize,
    ) -> Result<KVec<Inbox>, Cause> {
        let len = info::REQUEST_LEN + mailboxes * Descriptor::LEN;
        let request = DmaBuffer::new(domain, len, Direction::Outgoing)?;
        request.whole().write(&info::Request::encode(plan.name)?)?;
        let mut inboxes = KVec::with_capacity(mailboxes, GFP_KERNEL)?;
        for at in (info::REQUEST_LEN..len).step_by(Descriptor::LEN) {
            let mut inbox = Inbox::new(domain, mailbox::size_for(mailboxes))?;
            let descriptor = self.post(plan, |queue| inbox.open(queue))?;
            request
                .at(at, Descriptor::LEN)?
                .write(&descriptor.encode())?;
            inboxes.push(inbox, GFP_KERNEL)?;
        }
        self.post(plan, |queue| queue.send(request.whole(), None))?;
        Ok(inboxes)
    }

    fn post<T>(
        &self,
        plan: &Plan<'_>,
        post: impl FnMut(&mut SendQueue<'_>) -> Result<T>,
    ) -> Result<T, Cause> {
        let admin = self.connections.first().ok_or(EINVAL)?.queue_pair();
        self.link.health.post(admin, 1, plan.timeout.into(), post)
    }

    fn await_info_reply(&self, plan: &Plan<'_>) -> Result<KVVec<u8>, Cause> {
        let link = &self.link;
        let reply = link
            .health
            .wait_for(plan.timeout.into(), "the handshake", || {
                let mut progress = link.progress.lock();
                let len = progress.reply_len;
                Ok(len.map(|len| (core::mem::take(&mut progress.reply), len)))
            });
        match reply {
            Ok((mut bytes, len)) => {
                bytes.truncate(len);
                Ok(bytes)
            }
            Err(_) if link.progress.lock().disconnected => Err(Cause::with_text(
                ECONNRESET,
                "the server refused the handshake",
                "the session name may be in use, or held for a dead client until its heartbeat \
                 times out",
            )),
            Err(cause) => Err(cause),
        }
    }

    /// Stops all use of the link's memory.
    pub(crate) fn close(&mut self) {
        self.connections.iter_mut().for_each(Connection::close);
    }

    /// Gives the server a moment to confirm the close, so that the session's name and the path's
    /// addresses are free again when an admin's command returns.
    pub(crate) fn linger(&self) {
        let deadline = now_ms() + FAREWELL;
        while !self.link.progress.lock().disconnected && now_ms() < deadline {
            (self.link.health.bell).wait(Some(deadline.saturating_sub(now_ms())));
        }
    }
}
