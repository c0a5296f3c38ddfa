// SPDX-License-Identifier: GPL-2.0

//! Opens a link's memory to the client: in the handshake, and later chunk by chunk as it asks.

use crate::{
    chunk,
    conn::{Conn, Established},
    limits::{self, LinkCharges},
    link::Link,
    slot::Via,
};
use base::prelude::*;
use rdma::{Direction, DmaBuffer, OpenBuffer, ProtectionDomain, QueuePair};
use rtrs::{
    proto::{imm::Imm, info, io::Descriptor, mailbox, Millis, Violation},
    Cause, Inbox, Mailbox, MARK_TAG,
};

/// The pause between tries to allocate a chunk.
const STARVED_PAUSE: Millis = 100;

/// Allocates chunks and mailboxes, tells the client their keys, and frees what it gives back.
pub(crate) struct Granter {
    link: Arc<Link>,
    pub(crate) established: Arc<Established>,
    /// By connection number. The first does the registering.
    pub(crate) queue_pairs: KVec<Arc<QueuePair<Conn>>>,
    /// How many chunks the client has.
    granted: usize,
    /// Those that it has given back, and that a send queue may still name.
    returned: KVVec<OpenBuffer>,
    /// How many connections have been asked, since then, to show that they are done with them.
    marked: usize,
    /// While there is no memory, when to try again. The client can ring the bell, and must not set
    /// the pace of reclaim.
    retry_at: Option<Millis>,
}

impl Granter {
    pub(crate) fn new(
        link: Arc<Link>,
        established: Arc<Established>,
        queue_pairs: KVec<Arc<QueuePair<Conn>>>,
    ) -> Self {
        Self {
            link,
            established,
            queue_pairs,
            granted: 0,
            returned: KVVec::new(),
            marked: 0,
            retry_at: None,
        }
    }

    pub(crate) fn admin(&self) -> Result<&QueuePair<Conn>> {
        Ok(self.queue_pairs.first().ok_or(EINVAL)?)
    }

    /// Opens the first chunks and the mailboxes, and answers the info `request`.
    pub(crate) fn reply(
        &mut self,
        request: &info::Request<'_>,
        domain: &ProtectionDomain,
    ) -> Result<(), Cause> {
        let count = limits::first_chunks(&self.link.terms);
        let len = info::REPLY_LEN + (count + self.link.mailboxes()) * Descriptor::LEN;
        let reply = DmaBuffer::new(domain, len, Direction::Outgoing)?;
        reply.whole().write(&info::Reply::encode(count as u16))?;
        let mut places = (info::REPLY_LEN..len).step_by(Descriptor::LEN);
        let mut append = |descriptor: Descriptor| {
            (reply.at(places.next().ok_or(ERANGE)?, Descriptor::LEN)?).write(&descriptor.encode())
        };

        while self.granted < count {
            let chunk = self.allocate(domain)?;
            append(self.open(chunk, false)?)?;
        }
        let (link, admin, timeout) = (&self.link, self.admin()?, limits::handshake_timeout());
        for (queue_pair, theirs) in self
            .queue_pairs
            .iter()
            .skip(1)
            .zip(request.mailboxes.iter())
        {
            let mut inbox = Inbox::new(domain, mailbox::our_size(link.mailboxes(), link.depth()))?;
            let mailbox = Mailbox::new(domain, &inbox, &theirs)?;
            append((link.health).post(admin, 1, timeout, |queue| inbox.open(queue))?)?;
            queue_pair.with(|_, outbox| outbox.mailbox = Some(mailbox));
            queue_pair.handler().inbox.populate(inbox.buffer);
        }
        // It follows the registrations on the same queue, so the keys work when it arrives.
        (link.health).post(admin, 1, timeout, |queue| queue.send(reply.whole(), None))
    }

    /// Takes a step towards the number of chunks that the client wants. Returns how soon the next
    /// is due, unless the link's bell will tell.
    pub(crate) fn follow(
        &mut self,
        domain: &ProtectionDomain,
        charges: &mut LinkCharges,
    ) -> Result<Option<Millis>, Cause> {
        let mut control = self.link.control.lock();
        let (keep, wanted) = (control.keep.take(), control.chunks.min(self.link.depth()));
        drop(control);
        if let Some(keep) = keep {
            self.take_back(keep)?;
        }
        self.free_returned(domain, charges);
        if self.granted >= wanted {
            self.retry_at = None;
            return Ok(None);
        }
        if let Some(pause @ 1..) = self.retry_at.map(|at| at.saturating_sub(now_ms())) {
            return Ok(Some(pause));
        }

        let size = self.chunk_size() as u64;
        let chunk = match charges.grow(size) {
            Ok(true) => (self.allocate(domain).inspect_err(|_| charges.shrink(size)))
                .map_err(|_| "Linux has none"),
            Ok(false) => Err("max_memory_mb allows no more"),
            Err(_) => Err("Linux has none"),
        };
        match chunk {
            Ok(chunk) => {
                self.retry_at = None;
                // One at a time, with the heartbeat in between.
                self.open(chunk, true).map(|_| Some(0))
            }
            // The client goes on with the chunks that it has.
            Err(why) => {
                if (self
                    .retry_at
                    .replace(now_ms().saturating_add(STARVED_PAUSE)))
                .is_none()
                {
                    let name = Escaped(&self.established.table.session.name);
                    base::warn_limited!(
                        "{name}: path {} waits for memory: {why}\n",
                        self.link.ends
                    );
                }
                Ok(Some(STARVED_PAUSE))
            }
        }
    }

    fn chunk_size(&self) -> usize {
        self.link.terms.geometry.chunk_size() as usize
    }

    fn allocate(&mut self, domain: &ProtectionDomain) -> Result<OpenBuffer> {
        // Giving chunks back must need no memory.
        self.returned.reserve(self.granted + 1, GFP_KERNEL)?;
        OpenBuffer::new(domain, self.chunk_size(), self.queue_pairs.len())
    }

    /// Opens `chunk` as the next one. With `announce`, tells the client so.
    fn open(&mut self, chunk: OpenBuffer, announce: bool) -> Result<Descriptor, Cause> {
        let (id, timeout) = (self.granted as u16, limits::handshake_timeout());
        let (slot, mut chunk) = (self.established.table.slot(id)?, Some(chunk));
        let descriptor = self.link.health.post(self.admin()?, 2, timeout, |queue| {
            let mut state = slot.state.lock();
            let chunk = state.chunk.insert(chunk.take().ok_or(EINVAL)?);
            chunk.register(queue, 0)?;
            let descriptor = rtrs::describe(chunk.remote(), self.chunk_size());
            if announce {
                chunk::send_note(queue, slot, &descriptor.encode(), Imm::Grant(id.into()))?;
            }
            Ok(descriptor)
        })?;
        self.granted += 1;
        Ok(descriptor)
    }

    /// Takes all chunks but `keep` out of their slots.
    fn take_back(&mut self, keep: usize) -> Result<(), Cause> {
        if keep < limits::first_chunks(&self.link.terms) {
            return Err(Violation("a chunk of the handshake is given back").into());
        }
        while self.granted > keep {
            self.granted -= 1;
            let mut state = self
                .established
                .table
                .slot(self.granted as u16)?
                .state
                .lock();
            if state
                .request
                .is_some_and(|(_, arrival)| matches!(arrival.via, Via::Chunk(_)))
            {
                return Err(Violation("a chunk that is in use is given back").into());
            }
            if let Some(chunk) = state.chunk.take() {
                // There is room.
                let _ = self.returned.push_within_capacity(chunk);
            }
        }
        self.marked = 0;
        Ok(())
    }

    fn free_returned(&mut self, domain: &ProtectionDomain, charges: &mut LinkCharges) {
        if self.returned.is_empty() {
            return;
        }
        // One whose queue is full is asked at the next tick of the heartbeat.
        let mark =
            |qp: &&Arc<QueuePair<Conn>>| qp.with(|queue, _| queue.mark(MARK_TAG)) == Some(Ok(()));
        self.marked += (self.queue_pairs.iter().skip(self.marked))
            .take_while(mark)
            .count();
        for (cid, queue_pair) in self.queue_pairs.iter().enumerate() {
            let mut chunks = self.returned.iter_mut();
            let done = queue_pair.with(|queue, _| chunks.all(|it| it.is_done_with(queue, cid)));
            if done != Some(true) {
                return;
            }
        }
        while let Some(chunk) = self.returned.pop() {
            if chunk.free(domain).is_ok() {
                charges.shrink(self.chunk_size() as u64);
            }
        }
    }
}
