// SPDX-License-Identifier: GPL-2.0

//! Opens a link's memory to the client: in the handshake, and later chunk by chunk.

use crate::{chunk, conn::Conn, limits, link::Link, slot::RequestTable};
use base::prelude::*;
use rdma::{Direction, DmaBuffer, MemoryRegion, ProtectionDomain, QueuePair};
use rtrs::{
    proto::{imm::Imm, info, io::Descriptor, mailbox, Millis},
    Cause, Inbox, Mailbox,
};

/// The pause between tries to allocate a chunk.
const STARVED_PAUSE: Millis = 100;

type Chunk = (DmaBuffer, MemoryRegion);

/// Allocates chunks and mailboxes, registers them, and tells the client their keys.
pub(crate) struct Granter<'a> {
    link: &'a Link,
    table: &'a RequestTable,
    domain: &'a ProtectionDomain,
    /// Connection 0, which does the registering.
    admin: &'a QueuePair<Conn>,
    /// How many chunks the client has.
    pub(crate) granted: usize,
    /// Memory for the next chunk. The domain would keep it even if it were dropped.
    spare: Option<DmaBuffer>,
    /// Since when there has been no memory for the next chunk.
    starved_at: Option<Millis>,
    /// When to try again. The client can ring the bell, and must not set the pace of reclaim.
    retry_at: Millis,
}

impl<'a> Granter<'a> {
    pub(crate) fn new(
        admin: &'a QueuePair<Conn>,
        table: &'a RequestTable,
        domain: &'a ProtectionDomain,
    ) -> Self {
        Self {
            link: &admin.handler().link,
            table,
            domain,
            admin,
            granted: 0,
            spare: None,
            starved_at: None,
            retry_at: 0,
        }
    }

    /// Opens the first chunks and the mailboxes, and answers the info `request`.
    pub(crate) fn reply(
        &mut self,
        request: &info::Request<'_>,
        queue_pairs: &[Arc<QueuePair<Conn>>],
    ) -> Result<(), Cause> {
        let (link, domain, admin) = (self.link, self.domain, self.admin);
        let (health, timeout) = (&link.health, limits::handshake_timeout());
        let count = limits::first_chunks(&link.terms);
        let len = info::REPLY_LEN + (count + link.mailboxes()) * Descriptor::LEN;
        let reply = DmaBuffer::new(domain, len, Direction::Outgoing)?;
        reply.whole().write(&info::Reply::encode(count as u16))?;
        let mut places = (info::REPLY_LEN..len).step_by(Descriptor::LEN);
        let mut append = |descriptor: Descriptor| {
            (reply.at(places.next().ok_or(ERANGE)?, Descriptor::LEN)?).write(&descriptor.encode())
        };

        while self.granted < count {
            let chunk = self.allocate()?;
            append(self.open(chunk, false)?)?;
        }
        for (queue_pair, theirs) in queue_pairs.iter().skip(1).zip(request.mailboxes.iter()) {
            let mut inbox = Inbox::new(domain, mailbox::size_for(link.mailboxes()))?;
            let mailbox = Mailbox::new(domain, &inbox, &theirs)?;
            append(health.post(admin, 1, timeout, |queue| inbox.open(queue))?)?;
            queue_pair.with(|_, outbox| outbox.mailbox = Some(mailbox));
            queue_pair.handler().inbox.populate(inbox.buffer);
        }
        // It follows the registrations on the same queue, so the keys work when it arrives.
        health.post(admin, 1, timeout, |queue| queue.send(reply.whole(), None))
    }

    /// Grants the next chunk, or pauses if there is no memory for it yet.
    ///
    /// Closing the path at once would fail I/O over a shortage that reclaim soon ends.
    pub(crate) fn grow(&mut self) -> Result<(), Cause> {
        let pause = self.retry_at.saturating_sub(now_ms());
        if pause > 0 {
            self.link.health.bell.wait(Some(pause));
            return Ok(());
        }
        match self.allocate() {
            Err(error) if error == ENOMEM => self.starve(),
            chunk => {
                self.starved_at = None;
                self.open(chunk?, true).map(drop)
            }
        }
    }

    fn starve(&mut self) -> Result<(), Cause> {
        let (link, now) = (self.link, now_ms());
        if self.starved_at.is_none() {
            let name = Escaped(&self.table.session.name);
            base::warn_limited!("{}: path {} waits for memory\n", name, link.ends);
        }
        if now.saturating_sub(*self.starved_at.get_or_insert(now)) >= limits::handshake_timeout() {
            return Err(Cause::new(ENOMEM, "no memory for another chunk"));
        }
        self.retry_at = now.saturating_add(STARVED_PAUSE);
        Ok(())
    }

    /// Allocates the next chunk, still closed.
    fn allocate(&mut self) -> Result<Chunk> {
        let size = self.link.terms.geometry.chunk_size() as usize;
        let buffer = match self.spare.take() {
            Some(buffer) => buffer,
            None => DmaBuffer::new(self.domain, size, Direction::Both)?,
        };
        let region = MemoryRegion::new(self.domain, self.spare.insert(buffer))?;
        Ok((self.spare.take().ok_or(EINVAL)?, region))
    }

    /// Opens a chunk as the next one. With `announce`, tells the client so.
    fn open(&mut self, chunk: Chunk, announce: bool) -> Result<Descriptor, Cause> {
        let (id, timeout) = (self.granted as u16, limits::handshake_timeout());
        let (slot, mut chunk) = (self.table.slot(id)?, Some(chunk));
        let descriptor = self.link.health.post(self.admin, 2, timeout, |queue| {
            let (buffer, mut region) = chunk.take().ok_or(EINVAL)?;
            queue.register(&mut region)?;
            let descriptor = rtrs::describe(region.remote(), buffer.size());
            slot.state.lock().region = Some(region);
            slot.chunk.populate(buffer);
            if announce {
                chunk::send_note(queue, slot, &descriptor.encode(), Imm::Grant(id.into()))?;
            }
            Ok(descriptor)
        })?;
        self.granted += 1;
        Ok(descriptor)
    }
}
