// SPDX-License-Identifier: GPL-2.0

//! The exchange of names and buffers that makes a link of its connections.

use crate::{
    by_chunk::{Chunk, TRAILER_LEN},
    by_mail::Mailer,
    conn::{Conn, Phase},
    connect::{Connections, Plan},
    fence::Fencer,
    link::Link,
    link_state::{LinkState, Slots},
    slot::Slot,
    stats::Stats,
    trace::Label,
};
use base::prelude::*;
use rdma::{Direction, DmaBuffer, DmaPayload, QueuePair};
use rtrs::{
    proto::{
        info,
        io::{Descriptor, NewKey},
        mailbox,
        proof::Verdict,
    },
    Cause, Inbox, Mailbox,
};

impl Connections {
    fn mailboxes(&self) -> usize {
        self.list.len().saturating_sub(1) * usize::from(self.terms.features.mailbox)
    }

    /// The length of the longest info reply.
    fn reply_len(&self) -> usize {
        let descriptors = usize::from(self.terms.geometry.queue_depth()) + self.mailboxes();
        info::REPLY_LEN + descriptors * Descriptor::LEN
    }

    /// Starts to receive on every connection.
    pub(crate) fn listen(&self) -> Result {
        let (admin, others) = self.list.split_first().ok_or(EINVAL)?;
        let verdict = Verdict::LEN * usize::from(self.terms.features.proof);
        admin.receive_after([verdict, self.reply_len()], Descriptor::LEN)?;
        let len = NewKey::LEN * usize::from(self.terms.new_keys);
        (others.iter()).try_for_each(|connection| connection.receive(verdict, len))
    }

    /// `stats` and `rank` are the path's.
    pub(crate) fn shake_hands(
        &self,
        plan: &Plan<'_>,
        stats: &Arc<Stats>,
        rank: u64,
    ) -> Result<Arc<Link>, Cause> {
        let (terms, domain) = (self.terms, &self.domain);
        let (admin, mailboxes) = (self.list.first().ok_or(EINVAL)?, self.mailboxes());
        let reply = KVVec::from_elem(0, self.reply_len(), GFP_KERNEL)?;
        let awaited = Phase::Handshake(Some((reply, None)));
        admin.queue_pair().with(|_, state| state.phase = awaited);

        let slots = self.new_slots()?;

        let inboxes = self.send_info_request(plan, admin.queue_pair(), mailboxes)?;
        let bytes = self.await_info_reply(plan, admin.queue_pair())?;
        let reply = info::Reply::decode(&bytes, &terms, mailboxes)?;
        for (slot, chunk) in slots.iter().zip(reply.chunks()) {
            slot.lock().chunk.remote = Some(chunk);
        }
        let chunks = reply.chunks().count().min(slots.len());
        let state = LinkState {
            terms,
            slots,
            permits: self.permits.clone(),
            stats: stats.clone(),
            label: Label::new(plan.name, self.ends)?,
            fencer: Fencer::new(domain, terms.features)?,
            inflight: Atomic::new(0),
            probed_at: Atomic::new(0),
            sink: DmaBuffer::new(domain, 4096, Direction::Both)?,
            chunks: Atomic::new(chunks),
            chunks_came: Atomic::new(false),
        };
        let mut link = Link {
            state: Arc::new(state, GFP_KERNEL)?,
            health: self.health.clone(),
            domain: domain.clone(),
            queue_pairs: KVec::with_capacity(self.list.len(), GFP_KERNEL)?,
            rank,
            address: plan.address,
        };
        let mut rings = inboxes.into_iter().zip(reply.mailboxes.iter());
        for (cid, connection) in self.list.iter().enumerate() {
            let mut mail = None;
            if let Some((ours, theirs)) = (cid != 0).then(|| rings.next()).flatten() {
                let mailbox = Mailbox::new(domain, &ours, &theirs)?;
                mail = Some((
                    ours.buffer,
                    Mailer {
                        mailbox,
                        unanswered: 0,
                    },
                ));
            }
            Conn::establish(connection.queue_pair(), link.state.clone(), mail)?;
            (link.queue_pairs).push(connection.queue_pair().clone(), GFP_KERNEL)?;
        }
        Ok(Arc::new(link, GFP_KERNEL)?)
    }

    fn new_slots(&self) -> Result<Slots> {
        let (domain, limits) = (&self.domain, self.permits.limits);
        let trailers =
            DmaBuffer::many(domain, limits.queue_depth, TRAILER_LEN, Direction::Outgoing)?;
        let mut slots = KVVec::with_capacity(limits.queue_depth, GFP_KERNEL)?;
        for trailer in trailers {
            let slot = Slot::new(Chunk {
                remote: None,
                trailer,
                data: DmaPayload::new(domain, limits.max_io_size)?,
            });
            let slot = KBox::pin_init(new_spinlock_irq!(slot), GFP_KERNEL)?;
            slots.push(slot, GFP_KERNEL)?;
        }
        Ok(slots)
    }

    fn send_info_request(
        &self,
        plan: &Plan<'_>,
        admin: &QueuePair<Conn>,
        mailboxes: usize,
    ) -> Result<KVec<Inbox>, Cause> {
        let (domain, health, timeout) = (&self.domain, &self.health, plan.timeout.into());
        let len = info::REQUEST_LEN + mailboxes * Descriptor::LEN;
        let request = DmaBuffer::new(domain, len, Direction::Outgoing)?;
        request.whole().write(&info::Request::encode(plan.name)?)?;
        let mut inboxes = KVec::with_capacity(mailboxes, GFP_KERNEL)?;
        let size = mailbox::our_size(mailboxes, self.permits.limits.queue_depth);
        for at in (info::REQUEST_LEN..len).step_by(Descriptor::LEN) {
            let mut inbox = Inbox::new(domain, size)?;
            let descriptor = health.post(admin, 1, timeout, |queue| inbox.open(queue))?;
            (request.at(at, Descriptor::LEN)?).write(&descriptor.encode())?;
            inboxes.push(inbox, GFP_KERNEL)?;
        }
        health.post(admin, 1, timeout, |queue| queue.send(request.whole(), None))?;
        Ok(inboxes)
    }

    fn await_info_reply(
        &self,
        plan: &Plan<'_>,
        admin: &QueuePair<Conn>,
    ) -> Result<KVVec<u8>, Cause> {
        let arrived = || {
            let reply = admin.with(|_, state| match &mut state.phase {
                Phase::Handshake(reply) => reply.take_if(|(_, len)| len.is_some()),
                Phase::Proof(_) | Phase::Up(_) => None,
            });
            Ok(reply.flatten())
        };
        match (self.health).wait_for(plan.timeout.into(), "the handshake", arrived) {
            Ok((mut bytes, len)) => {
                bytes.truncate(len.unwrap_or(0));
                Ok(bytes)
            }
            Err(_) if self.health.is_disconnected() => Err(Cause::with_text(
                ECONNRESET,
                "the server refused the handshake",
                "the session name may be in use, or held for a dead client until its heartbeat \
                 times out",
            )),
            Err(cause) => Err(cause),
        }
    }
}
