// SPDX-License-Identifier: GPL-2.0

//! One connection of a link: what it sends, and what it does with each completion.

use crate::{
    admit,
    link::Link,
    slot::{Company, MAX_REPLY_COST},
};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc, SetOnce,
    },
};
use rdma::{Completion, DmaBuffer, Failure, Handler, QueuePair, Received, SendQueue, Tag};
use rtrs::{
    proto::{imm::Imm, io::Fence, mailbox::Notice, Violation},
    Cause, Fifo, Mailbox, Signals, MAIL_TAG,
};

/// What a request needs the send queue for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Job {
    pub(crate) id: u16,
    /// The errno to reply with, or `None` to invalidate the chunk's key.
    pub(crate) reply: Option<u16>,
}

pub(crate) struct Conn {
    pub(crate) link: Arc<Link>,
    pub(crate) cid: u16,
    /// Extension: the ring that the client writes requests to.
    pub(crate) inbox: SetOnce<DmaBuffer>,
    /// Requests that the session's handler has and has not answered.
    pub(crate) serving: Atomic<usize>,
    /// Several requests are being delivered. Replies that are ready by the end leave together.
    pub(crate) delivering: Atomic<bool>,
}

/// What the send queue's lock protects.
pub(crate) struct State {
    /// The wait list. It has at most one job per id.
    pub(crate) waiting: Fifo<Job>,
    pub(crate) signals: Signals,
    pub(crate) mailbox: Option<Mailbox>,
}

impl Conn {
    pub(crate) fn new(link: Arc<Link>, cid: u16) -> Result<(Self, State)> {
        let state = State {
            waiting: Fifo::new(link.depth())?,
            signals: Signals::default(),
            mailbox: None,
        };
        let conn = Self {
            link,
            cid,
            inbox: SetOnce::new(),
            serving: Atomic::new(0),
            delivering: Atomic::new(false),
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

    /// Does `job` now, or as soon as there is room.
    #[inline]
    pub(crate) fn enqueue(queue_pair: &QueuePair<Self>, job: Job) {
        let conn = queue_pair.handler();
        queue_pair.with(|queue, state| conn.link.health.require(conn.begin(queue, state, job)));
    }

    #[inline(always)]
    fn begin(&self, queue: &mut SendQueue<'_>, state: &mut State, job: Job) -> Result<(), Cause> {
        if state.waiting.waiting() != 0 || !self.attempt(queue, state, job, true)? {
            // Whatever brings room back pumps.
            state.waiting.push(job)?;
            if queue.room() < MAX_REPLY_COST {
                self.link.send_queue_waits.add(1, Relaxed);
            }
        }
        self.flush_mail(queue, state)
    }

    /// The session's handler has answered request `id`. Any context.
    #[inline]
    pub(crate) fn respond(queue_pair: &QueuePair<Self>, id: u16, errno: u16) {
        let conn = queue_pair.handler();
        if let Ok(ready) = conn.link.ready() {
            ready.session.leave(id);
        }
        let last = conn.serving.fetch_sub(1, Full) == 1;
        let reply = Some(errno);
        Self::enqueue(queue_pair, Job { id, reply });
        if last && conn.link.health.has_failed() {
            conn.link.health.bell.ring();
        }
    }

    /// The session's handler leaves request `id` unanswered. Any context.
    pub(crate) fn abandon(&self, id: u16) {
        self.link.path.bar();
        if let Ok(ready) = self.link.ready() {
            ready.session.leave(id);
        }
        self.serving.fetch_sub(1, Full);
        self.link.health.bell.ring();
    }

    fn pump(&self, queue: &mut SendQueue<'_>, state: &mut State) -> Result<(), Cause> {
        state.signals.flush(queue)?;
        while let Some(job) = state.waiting.front() {
            if !self.attempt(queue, state, job, false)? {
                break;
            }
            state.waiting.pop();
        }
        self.flush_mail(queue, state)
    }

    /// Does a job that is `fresh` or has waited. Returns false if there is no room.
    #[inline(always)]
    fn attempt(
        &self,
        queue: &mut SendQueue<'_>,
        state: &mut State,
        job: Job,
        fresh: bool,
    ) -> Result<bool, Cause> {
        let slot = self.link.ready()?.slot(job.id)?;
        let Some(errno) = job.reply else {
            return slot.invalidate(queue, job.id);
        };
        let serving = self.serving.load(Relaxed);
        let alone = fresh && serving == 0 && !self.delivering.load(Relaxed);
        let (mailbox, terms) = (state.mailbox.as_mut(), &self.link.terms);
        slot.reply(queue, mailbox, Company { serving, alone }, terms, errno)
    }

    #[inline]
    fn flush_mail(&self, queue: &mut SendQueue<'_>, state: &mut State) -> Result<(), Cause> {
        if let Some(mailbox) = &mut state.mailbox {
            if !self.delivering.load(Relaxed) {
                mailbox.flush(queue, self.serving.load(Relaxed), None)?;
            }
        }
        Ok(())
    }

    fn receive(completion: &Completion<'_, Self>, message: &Received<'_>) -> Result<(), Cause> {
        let link = &*completion.handler().link;
        let features = link.terms.features;
        let Some(immediate) = message.immediate else {
            return completion.handler().info_request(message.data);
        };
        link.ready()?;
        match Imm::decode(immediate)? {
            Imm::Mail(notice) => return Self::mail(completion, notice),
            Imm::Request(place) => return admit::from_chunk(completion, place),
            Imm::Heartbeat | Imm::News => {
                Self::drive(&completion.queue_pair(), |s| {
                    s.signals.raise(Imm::HeartbeatAck)
                });
                return Ok(());
            }
            Imm::HeartbeatAck => return Ok(()),
            Imm::Grow(chunks) if features.mailbox => {
                let mut wishes = link.wishes.lock();
                wishes.chunks = wishes.chunks.max(chunks as usize);
            }
            Imm::Fence if features.fence => {
                link.wishes.lock().fence = Some(Fence::decode(message.data)?);
            }
            Imm::Grow(_)
            | Imm::Fence
            | Imm::Reply { .. }
            | Imm::Grant(_)
            | Imm::Fenced
            | Imm::LoneReply(..) => {
                return Err(Violation("unexpected message").into());
            }
        }
        link.health.bell.ring();
        Ok(())
    }

    fn info_request(&self, data: &[u8]) -> Result<(), Cause> {
        let mut copy = KVec::new();
        copy.extend_from_slice(data, GFP_KERNEL)?;
        let mut wishes = self.link.wishes.lock();
        if self.cid != 0 || core::mem::replace(&mut wishes.greeted, true) {
            return Err(Violation("unexpected message").into());
        }
        wishes.handshake = Some(copy);
        self.link.health.bell.ring();
        Ok(())
    }

    /// A batch of requests.
    fn mail(completion: &Completion<'_, Self>, notice: Notice) -> Result<(), Cause> {
        const NO_MAILBOX: Violation = Violation("mail without a mailbox");

        let (conn, queue_pair) = (completion.handler(), completion.queue_pair());
        let inbox = conn.inbox.as_ref().ok_or(NO_MAILBOX)?;
        let arrived = |_: &mut SendQueue<'_>, state: &mut State| {
            state.mailbox.as_mut().ok_or(NO_MAILBOX)?.arrived(notice)
        };
        let Some(records) = queue_pair.with(arrived).transpose()? else {
            return Ok(());
        };
        let batch = inbox.span(records.clone())?;
        batch.sync_for_cpu(completion.domain())?;
        admit::from_mail(completion, inbox, records)?;
        batch.sync_for_device(completion.domain())?;
        Self::drive(&queue_pair, |state| {
            conn.delivering.store(false, Relaxed);
            state.mailbox.iter_mut().for_each(Mailbox::consumed);
        });
        Ok(())
    }
}

impl Handler for Conn {
    type State = State;

    fn received(completion: &Completion<'_, Self>, message: Received<'_>) {
        let health = &completion.handler().link.health;
        health.heard();
        if !health.has_failed() {
            health.require(Self::receive(completion, &message));
        }
    }

    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>) {
        let conn = completion.handler();
        Self::drive(&completion.queue_pair(), |state| {
            if tag == Some(MAIL_TAG) {
                state.mailbox.iter_mut().for_each(Mailbox::completed);
            }
        });
        if conn.cid == 0 {
            // The owner may be waiting for room.
            conn.link.health.bell.ring();
        }
        if let Some(id) = tag.and_then(|tag| u16::try_from(tag).ok()) {
            conn.link.health.require(admit::invalidated(completion, id));
        }
    }

    fn failed(&self, failure: Failure) {
        self.link.health.fail(failure.into());
    }
}
