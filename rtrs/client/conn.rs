// SPDX-License-Identifier: GPL-2.0

//! One connection of a link: what it sends, and what it does with each completion.

use crate::{
    link::Link,
    slot::{Answered, Step},
};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc, SetOnce,
    },
};
use base::time::now_ns;
use rdma::{Completion, DmaBuffer, Failure, Handler, QueuePair, Received, SendQueue, Span, Tag};
use rtrs::{
    proto::{
        imm::Imm,
        io::{Descriptor, NewKey},
        mailbox::{Notice, ReplyRecord, HEADER_LEN, UNIT},
        Violation,
    },
    Cause, Fifo, Mailbox, Signals, MAIL_TAG,
};

pub(crate) struct Conn {
    link: Arc<Link>,
    cid: usize,
    /// Extension: the ring that the server writes replies to.
    pub(crate) inbox: SetOnce<DmaBuffer>,
    /// Requests were queued with `more`, and nobody has sent them yet.
    held: Atomic<bool>,
}

/// What the send queue's lock protects.
pub(crate) struct State {
    /// The ids that wait for their next step, each at most once.
    pub(crate) waiting: Fifo<u16>,
    pub(crate) signals: Signals,
    /// Extension: a fence that waits to be sent.
    pub(crate) fence: Option<DmaBuffer>,
    pub(crate) mailbox: Option<Mailbox>,
    /// Requests that went through the mailbox and have not been answered.
    mailed: usize,
}

impl Conn {
    pub(crate) fn new(link: Arc<Link>, cid: usize) -> Result<(Self, State)> {
        let conn = Self {
            link,
            cid,
            inbox: SetOnce::new(),
            held: Atomic::new(false),
        };
        let state = State {
            // The handshake replaces it, once the queue depth is known.
            waiting: Fifo::new(1)?,
            signals: Signals::default(),
            fence: None,
            mailbox: None,
            mailed: 0,
        };
        Ok((conn, state))
    }

    /// Changes the state, and then sends all that can be sent.
    #[inline]
    pub(crate) fn drive(queue_pair: &QueuePair<Self>, change: impl FnOnce(&mut State)) {
        let conn = queue_pair.handler();
        queue_pair.with(|queue, state| {
            change(state);
            conn.link.health.require(conn.pump(queue, state));
        });
    }

    /// Queues request `id` for its next step. On a closed connection it stays in its slot.
    #[inline]
    pub(crate) fn enqueue(queue_pair: &QueuePair<Self>, id: u16, more: bool) {
        let conn = queue_pair.handler();
        queue_pair.with(|queue, state| {
            let queued = state.waiting.push(id).map_err(Cause::from);
            conn.held.store(more, Relaxed);
            let sent = queued.and_then(|()| match more {
                true => Ok(()),
                false => conn.pump(queue, state),
            });
            conn.link.health.require(sent);
        });
    }

    #[inline]
    pub(crate) fn commit(queue_pair: &QueuePair<Self>) {
        let held = &queue_pair.handler().held;
        if held.load(Relaxed) {
            Self::drive(queue_pair, |_| held.store(false, Relaxed));
        }
    }

    fn pump(&self, queue: &mut SendQueue<'_>, state: &mut State) -> Result<(), Cause> {
        state.signals.flush(queue)?;
        if let Some(fence) = state.fence.take_if(|_| queue.room() != 0) {
            queue.send(fence.whole(), Some(Imm::Fence.encode()))?;
        }
        while let Some(id) = state.waiting.front() {
            let ready = self.link.ready()?;
            let (geometry, mailbox) = (ready.terms.geometry, state.mailbox.as_mut());
            let mut slot = ready.slot(id.into())?.lock();
            match slot.advance(id, geometry, queue, mailbox, state.mailed)? {
                Step::Mailed => state.mailed += 1,
                Step::Posted => (),
                Step::NoRoom => break,
                Step::NoChunk => {
                    self.want_chunk(id);
                    break;
                }
            }
            state.waiting.pop();
        }
        if let Some(mailbox) = &mut state.mailbox {
            mailbox.flush(queue, state.mailed.saturating_sub(1), Some(state.mailed))?;
        }
        Ok(())
    }

    /// Has the link's owner ask the server for more chunks.
    #[cold]
    fn want_chunk(&self, id: u16) {
        let wanted = &self.link.chunks_wanted;
        let mut seen = wanted.load(Relaxed);
        while seen <= id.into() {
            match wanted.cmpxchg(seen, usize::from(id) + 1, Full) {
                Ok(_) => return self.link.health.bell.ring(),
                Err(now) => seen = now,
            }
        }
    }

    fn receive(completion: &Completion<'_, Self>, message: &Received<'_>) -> Result<(), Cause> {
        let (conn, queue_pair) = (completion.handler(), completion.queue_pair());
        let link = &*conn.link;
        let Some(immediate) = message.immediate else {
            return conn.info_reply(message.data);
        };
        match Imm::decode(immediate)? {
            Imm::Mail(notice) => return Self::mail(completion, notice, None),
            Imm::LoneReply(id, notice) => {
                let data_len = link.ready()?.slot(id.into())?.lock().mailed_reply_len() as u16;
                let len = data_len.div_ceil(UNIT as u16);
                let reply = ReplyRecord {
                    id,
                    errno: 0,
                    data_len,
                };
                return Self::mail(completion, Notice { len, ..notice }, Some(reply));
            }
            Imm::Reply { id, errno } => return Self::reply(completion, id, errno, message.data),
            Imm::Heartbeat => Self::drive(&queue_pair, |s| s.signals.raise(Imm::HeartbeatAck)),
            Imm::News => {
                Self::drive(&queue_pair, |s| s.signals.raise(Imm::HeartbeatAck));
                link.transport.announce_news();
            }
            Imm::HeartbeatAck => {
                let probed_at = link.probed_at.xchg(0, Relaxed);
                if probed_at != 0 {
                    let latency = now_ns().saturating_sub(probed_at);
                    link.stats.latency.store(latency, Relaxed);
                }
            }
            Imm::Grant(id) => conn.grant(id, message.data)?,
            Imm::Fenced if link.fencing.xchg(false, Full) => {
                link.fenced.ring();
                link.health.bell.ring();
            }
            Imm::Fenced | Imm::Request(_) | Imm::Grow(_) | Imm::Fence => {
                return Err(Violation("unexpected message").into());
            }
        }
        Ok(())
    }

    fn info_reply(&self, data: &[u8]) -> Result<(), Cause> {
        let mut progress = self.link.progress.lock();
        let expected = self.cid == 0 && progress.reply_len.is_none();
        (progress.reply.get_mut(..data.len()).filter(|_| expected))
            .ok_or(Violation("unexpected message"))?
            .copy_from_slice(data);
        progress.reply_len = Some(data.len());
        self.link.health.bell.ring();
        Ok(())
    }

    fn grant(&self, id: u32, data: &[u8]) -> Result<(), Cause> {
        let (ready, chunk) = (self.link.ready()?, Descriptor::decode(data)?);
        let mut slot = ready.slot(id)?.lock();
        if slot.chunk.is_some() || chunk.len != ready.terms.geometry.chunk_size() {
            return Err(Violation("bad grant of a chunk").into());
        }
        slot.chunk = Some(chunk);
        drop(slot);
        self.link.chunks_came.xchg(true, Full);
        self.link.health.bell.ring();
        Ok(())
    }

    /// The reply to a request in a chunk.
    fn reply(
        completion: &Completion<'_, Self>,
        id: u32,
        errno: u16,
        data: &[u8],
    ) -> Result<(), Cause> {
        let conn = completion.handler();
        let ready = conn.link.ready()?;
        let key = (ready.terms.new_keys.then(|| NewKey::decode(data, id))).transpose()?;
        let key = key.map(|message| message.key);
        let answered = (ready.slot(id)?.lock()).answer(completion, conn.cid, errno, key)?;
        conn.link.stats.completed_for(conn.cid, 1);
        match answered {
            Answered::Ended(payload, errno) => conn.link.finish(id as u16, payload, errno),
            Answered::NeedsStep => Self::enqueue(&completion.queue_pair(), id as u16, false),
            Answered::Pending => (),
        }
        Ok(())
    }

    /// A batch of replies, or the data of a `lone` one.
    fn mail(
        completion: &Completion<'_, Self>,
        notice: Notice,
        lone: Option<ReplyRecord>,
    ) -> Result<(), Cause> {
        const NO_MAILBOX: Violation = Violation("mail without a mailbox");

        let (conn, queue_pair) = (completion.handler(), completion.queue_pair());
        let arrived = |_: &mut SendQueue<'_>, state: &mut State| {
            state.mailbox.as_mut().ok_or(NO_MAILBOX)?.arrived(notice)
        };
        let Some(mut rest) = queue_pair.with(arrived).transpose()? else {
            return Ok(());
        };
        let inbox = conn.inbox.as_ref().ok_or(NO_MAILBOX)?;
        let batch = inbox.span(rest.clone())?;
        batch.sync_for_cpu(completion.domain())?;

        let mut replies = 0;
        if let Some(reply) = lone {
            conn.deliver(&reply, batch)?;
            (replies, rest.start) = (1, rest.end);
        }
        while !rest.is_empty() {
            let mut header = [0; HEADER_LEN];
            inbox.span(rest.clone())?.read(&mut header)?;
            let reply = ReplyRecord::decode(header, rest.len())?;
            conn.deliver(&reply, inbox.span(rest.start + HEADER_LEN..rest.end)?)?;
            rest.start += reply.size();
            replies += 1;
        }

        batch.sync_for_device(completion.domain())?;
        conn.link.stats.completed_for(conn.cid, replies);
        Self::drive(&queue_pair, |state| {
            state.mailed = state.mailed.saturating_sub(replies);
            state.mailbox.iter_mut().for_each(Mailbox::consumed);
        });
        Ok(())
    }

    /// Ends a request that was answered by mail. Its data is at the start of `data`.
    #[inline(always)]
    fn deliver(&self, reply: &ReplyRecord, data: Span<'_>) -> Result<(), Cause> {
        let slot = self.link.ready()?.slot(reply.id.into())?;
        let mut payload = slot.lock().answer_mail(self.cid, reply)?;
        let (pages, at) = data.pages();
        let copied = match reply.data_len {
            0 => Ok(()),
            _ => payload.copy_from(pages, at),
        };
        let errno = copied.map_or_else(|error| -error.to_errno() as u16, |()| reply.errno);
        self.link.finish(reply.id, payload, errno);
        Ok(())
    }
}

impl Handler for Conn {
    type State = State;

    fn received(completion: &Completion<'_, Self>, message: Received<'_>) {
        let health = &completion.handler().link.health;
        health.heard();
        health.require(Self::receive(completion, &message));
    }

    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>) {
        let link = &completion.handler().link;
        if let Some(id) = tag.filter(|tag| *tag != MAIL_TAG) {
            let slot = link.ready().and_then(|ready| ready.slot(id));
            if let Some((payload, errno)) = slot.ok().and_then(|s| s.lock().settle(completion)) {
                link.finish(id as u16, payload, errno);
            }
        } else if link.ready().is_err() {
            // The handshake may be waiting for room.
            link.health.bell.ring();
        }
        Self::drive(&completion.queue_pair(), |state| {
            if tag == Some(MAIL_TAG) {
                state.mailbox.iter_mut().for_each(Mailbox::completed);
            }
        });
    }

    fn failed(&self, failure: Failure) {
        self.link.health.fail(failure.into());
    }
}
