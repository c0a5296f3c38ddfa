// SPDX-License-Identifier: GPL-2.0

//! One connection of a link: what it sends, and what it does with each completion.

use crate::{
    by_mail::Mailer,
    events::Notifier,
    link_state::LinkState,
    outbox::Outbox,
    request::{Class, Outcome},
};
use base::prelude::*;
use rdma::{Completion, DmaBuffer, Failure, Handler, QueuePair, Received, SendQueue, Span, Tag};
use rtrs::{
    proto::{
        imm::Imm,
        io::{Descriptor, NewKey},
        mailbox::{Notice, ReplyRecord, HEADER_LEN, UNIT},
        proof::Verdict,
        Violation,
    },
    Cause, Health, Signals, MAIL_TAG, MARK_TAG,
};

const UNEXPECTED: Violation = Violation("unexpected message");

pub(crate) struct Conn {
    health: Arc<Health>,
    notifier: Notifier,
    cid: usize,
    /// The server decides when messages come, so only a check can keep them from coming too soon.
    established: SetOnce<Established>,
    /// Requests were queued with `more`, and nobody has sent them yet.
    held: Atomic<bool>,
    /// The ticks of the heartbeat since it was last shown to work.
    pub(crate) silent: Atomic<u32>,
}

struct Established {
    link: Arc<LinkState>,
    /// Extension: the ring that the server writes replies to.
    inbox: Option<DmaBuffer>,
}

/// What the send queue's lock protects.
pub(crate) struct State {
    pub(crate) signals: Signals,
    pub(crate) phase: Phase,
}

#[expect(clippy::large_enum_variant, reason = "it is nearly always up")]
pub(crate) enum Phase {
    /// The server has yet to be believed. With its verdict, once that has come.
    Proof(Option<Verdict>),
    /// With room for the info reply while that is awaited, and its length once it is there.
    Handshake(Option<(KVVec<u8>, Option<usize>)>),
    Up(Outbox),
}

impl Conn {
    pub(crate) fn new(
        health: Arc<Health>,
        notifier: Notifier,
        cid: usize,
        proof: bool,
    ) -> (Self, State) {
        let conn = Self {
            health,
            notifier,
            cid,
            established: SetOnce::new(),
            held: Atomic::new(false),
            silent: Atomic::new(0),
        };
        let phase = match proof {
            true => Phase::Proof(None),
            false => Phase::Handshake(None),
        };
        let signals = Signals::default();
        (conn, State { signals, phase })
    }

    /// Ends the handshake, whose reply must have been taken. `mail` has the inbox, if any.
    pub(crate) fn establish(
        queue_pair: &QueuePair<Self>,
        link: Arc<LinkState>,
        mail: Option<(DmaBuffer, Mailer)>,
    ) -> Result {
        let (inbox, mailer) = mail.unzip();
        let outbox = Outbox::new(link.slots.len(), mailer)?;
        queue_pair.with(|_, state| state.phase = Phase::Up(outbox));
        let established = &queue_pair.handler().established;
        established.populate(Established { link, inbox });
        Ok(())
    }

    #[inline]
    fn established(&self) -> Result<&Established, Violation> {
        (self.established.as_ref()).ok_or(Violation("message before the handshake"))
    }

    /// Changes what is to be sent, and then sends all that can be.
    #[inline]
    pub(crate) fn drive(
        queue_pair: &QueuePair<Self>,
        link: &LinkState,
        change: impl FnOnce(&mut Outbox),
    ) {
        let conn = queue_pair.handler();
        queue_pair.with(|queue, State { signals, phase }| {
            if let Phase::Up(outbox) = phase {
                change(outbox);
                conn.health.require(conn.pump(link, queue, signals, outbox));
            }
        });
    }

    /// Queues request `id` for its next step. On a closed connection it stays in its slot.
    #[inline]
    pub(crate) fn enqueue(
        queue_pair: &QueuePair<Self>,
        link: &LinkState,
        (id, class): (u16, Class),
        more: bool,
    ) {
        let conn = queue_pair.handler();
        queue_pair.with(|queue, State { signals, phase }| {
            if let Phase::Up(outbox) = phase {
                let queued = outbox.list(class).push(id).map_err(Cause::from);
                conn.held.store(more, Relaxed);
                conn.health.require(queued.and_then(|()| match more {
                    true => Ok(()),
                    false => conn.pump(link, queue, signals, outbox),
                }));
            }
        });
    }

    #[inline]
    pub(crate) fn commit(queue_pair: &QueuePair<Self>, link: &LinkState) {
        let held = &queue_pair.handler().held;
        if held.load(Relaxed) {
            Self::drive(queue_pair, link, |_| held.store(false, Relaxed));
        }
    }

    /// Sends `signal` as soon as there is room, even during the handshake.
    pub(crate) fn signal(queue_pair: &QueuePair<Self>, signal: impl Into<Option<Imm>>) {
        queue_pair.with(|queue, state| {
            if let Some(signal) = signal.into() {
                state.signals.raise(signal);
            }
            let sent = state.signals.flush(queue).map_err(Cause::from);
            queue_pair.handler().health.require(sent);
        });
    }

    #[inline]
    fn pump(
        &self,
        link: &LinkState,
        queue: &mut SendQueue<'_>,
        signals: &mut Signals,
        outbox: &mut Outbox,
    ) -> Result<(), Cause> {
        signals.flush(queue)?;
        outbox.pump(link, &self.health, queue)
    }

    #[inline]
    fn works(&self) {
        // Reading first keeps the cache line shared with the owner.
        if self.silent.load(Relaxed) != 0 {
            self.silent.store(0, Relaxed);
        }
    }

    /// Acts on what has happened to request `id`. No lock may be held.
    #[inline(always)]
    fn follow(queue_pair: &QueuePair<Self>, link: &LinkState, id: u16, outcome: Outcome) {
        let step = || Self::enqueue(queue_pair, link, (id, Class::Light), false);
        match outcome {
            Outcome::Pending => (),
            Outcome::NeedsStep => step(),
            Outcome::Ended(payload, errno) => link.finish(id, payload, errno),
            Outcome::Abandoned {
                payload,
                needs_step,
            } => {
                match needs_step {
                    true => step(),
                    false => link.free(id, Err(ECANCELED)),
                }
                payload
                    .into_iter()
                    .for_each(|it| it.complete(Err(ECANCELED)));
            }
        }
    }

    fn receive(completion: &Completion<'_, Self>, message: &Received<'_>) -> Result<(), Cause> {
        let (conn, queue_pair) = (completion.handler(), completion.queue_pair());
        let Some(immediate) = message.immediate else {
            return Self::greeting(&queue_pair, message.data);
        };
        let up = conn.established();
        match Imm::decode(immediate)? {
            Imm::Mail(notice) => return Self::mail(completion, up?, notice, None),
            Imm::LoneReply(id, notice) => {
                let data_len = up?.link.slot(id.into())?.lock().mailed_reply_len() as u16;
                let len = data_len.div_ceil(UNIT as u16);
                let reply = ReplyRecord {
                    id,
                    errno: 0,
                    data_len,
                };
                return Self::mail(completion, up?, Notice { len, ..notice }, Some(reply));
            }
            Imm::Reply { id, errno } => {
                return Self::reply(completion, &up?.link, id, errno, message.data);
            }
            _ if up.is_err() && Self::awaits_proof(&queue_pair) => {
                return Err(Violation("message before the proof").into());
            }
            Imm::Heartbeat => Self::signal(&queue_pair, Imm::HeartbeatAck),
            Imm::News => {
                Self::signal(&queue_pair, Imm::HeartbeatAck);
                conn.notifier.read(|events| events.map(|e| e.noticed()));
            }
            Imm::HeartbeatAck if conn.cid != 0 => (),
            Imm::HeartbeatAck => up.iter().for_each(|up| up.link.heartbeat_answered()),
            Imm::Grant(id) => Self::grant(&queue_pair, &up?.link, id, message.data)?,
            Imm::Fenced if up.is_ok_and(|up| up.link.fencer.confirm(&conn.health)) => (),
            Imm::Fenced | Imm::Request(_) | Imm::Grow(_) | Imm::Shrink(_) | Imm::Fence => {
                return Err(UNEXPECTED.into());
            }
        }
        Ok(())
    }

    #[cold]
    fn awaits_proof(queue_pair: &QueuePair<Self>) -> bool {
        queue_pair.with(|_, state| matches!(state.phase, Phase::Proof(_))) == Some(true)
    }

    /// The verdict, or the info reply.
    fn greeting(queue_pair: &QueuePair<Self>, data: &[u8]) -> Result<(), Cause> {
        let kept = queue_pair.with(|_, state| {
            if let Phase::Proof(verdict @ None) = &mut state.phase {
                *verdict = Some(Verdict::decode(data)?);
                return Ok(());
            }
            let Phase::Handshake(Some((room, len @ None))) = &mut state.phase else {
                return Err(UNEXPECTED);
            };
            (room.get_mut(..data.len()).ok_or(UNEXPECTED)?).copy_from_slice(data);
            *len = Some(data.len());
            Ok(())
        });
        kept.transpose()?;
        queue_pair.handler().health.bell.ring();
        Ok(())
    }

    fn grant(
        queue_pair: &QueuePair<Self>,
        link: &LinkState,
        id: u32,
        data: &[u8],
    ) -> Result<(), Cause> {
        let (conn, chunk, slot) = (
            queue_pair.handler(),
            Descriptor::decode(data)?,
            link.slot(id)?,
        );
        let taken = queue_pair.with(|_, _| {
            let (id, next) = (id as usize, link.chunks.load(Relaxed));
            if conn.cid != 0 || id < next || chunk.len != link.terms.geometry.chunk_size() {
                return Err(Violation("bad grant of a chunk"));
            }
            // A later one has crossed our word that we give chunks back.
            if id == next {
                slot.lock().chunk.remote = Some(chunk);
                link.chunks.store(next + 1, Relaxed);
            }
            Ok(())
        });
        taken.transpose()?;
        link.chunks_came.xchg(true, Full);
        conn.health.bell.ring();
        Ok(())
    }

    /// The reply to a request in a chunk.
    fn reply(
        completion: &Completion<'_, Self>,
        link: &LinkState,
        id: u32,
        errno: u16,
        data: &[u8],
    ) -> Result<(), Cause> {
        let conn = completion.handler();
        // Extension: a key that has not changed is left out.
        let has_key = link.terms.new_keys && !(link.terms.features.mailbox && data.is_empty());
        let key = has_key.then(|| NewKey::decode(data, id)).transpose()?;
        let key = key.map(|message| message.key);
        let outcome = (link.slot(id)?.lock()).answer(completion, conn.cid, errno, key)?;
        link.stats.completed_for(conn.cid, 1);
        Self::follow(&completion.queue_pair(), link, id as u16, outcome);
        Ok(())
    }

    /// A batch of replies, or the data of a `lone` one.
    fn mail(
        completion: &Completion<'_, Self>,
        Established { link, inbox }: &Established,
        notice: Notice,
        lone: Option<ReplyRecord>,
    ) -> Result<(), Cause> {
        const NO_MAILBOX: Violation = Violation("mail without a mailbox");

        let (conn, queue_pair) = (completion.handler(), completion.queue_pair());
        let arrived = |_: &mut SendQueue<'_>, state: &mut State| match &mut state.phase {
            Phase::Up(outbox) => {
                (outbox.mailer.as_mut().ok_or(NO_MAILBOX)?.mailbox).arrived(notice)
            }
            Phase::Proof(_) | Phase::Handshake(_) => Err(NO_MAILBOX.into()),
        };
        let Some(mut rest) = queue_pair.with(arrived).transpose()? else {
            return Ok(());
        };
        let inbox = inbox.as_ref().ok_or(NO_MAILBOX)?;
        let batch = inbox.span(rest.clone())?;
        batch.sync_for_cpu(completion.domain())?;

        let mut replies = 0;
        if let Some(reply) = lone {
            conn.deliver(link, &reply, batch)?;
            (replies, rest.start) = (1, rest.end);
        }
        while !rest.is_empty() {
            let mut header = [0; HEADER_LEN];
            inbox.span(rest.clone())?.read(&mut header)?;
            let reply = ReplyRecord::decode(header, rest.len())?;
            conn.deliver(link, &reply, inbox.span(rest.start + HEADER_LEN..rest.end)?)?;
            rest.start += reply.size();
            replies += 1;
        }

        batch.sync_for_device(completion.domain())?;
        link.stats.completed_for(conn.cid, replies);
        Self::drive(&queue_pair, link, |outbox| {
            if let Some(mailer) = &mut outbox.mailer {
                mailer.unanswered = mailer.unanswered.saturating_sub(replies);
                mailer.mailbox.consumed();
            }
        });
        Ok(())
    }

    /// Ends a request that was answered by mail. Its data is at the start of `data`.
    #[inline(always)]
    fn deliver(&self, link: &LinkState, reply: &ReplyRecord, data: Span<'_>) -> Result<(), Cause> {
        let slot = link.slot(reply.id.into())?;
        let Some(mut payload) = slot.lock().answer_mail(self.cid, reply)? else {
            link.free(reply.id, Err(ECANCELED));
            return Ok(());
        };
        let (pages, at) = data.pages();
        let copied = match reply.data_len {
            0 => Ok(()),
            _ => payload.copy_from(pages, at),
        };
        let errno = copied.map_or_else(|error| -error.to_errno() as u16, |()| reply.errno);
        link.finish(reply.id, payload, errno);
        Ok(())
    }
}

impl Handler for Conn {
    type State = State;

    fn received(completion: &Completion<'_, Self>, message: Received<'_>) {
        let health = &completion.handler().health;
        health.heard();
        completion.handler().works();
        health.require(Self::receive(completion, &message));
    }

    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>) {
        let (conn, queue_pair) = (completion.handler(), completion.queue_pair());
        let Ok(Established { link, .. }) = conn.established() else {
            // The handshake may be waiting for room, and so may a signal.
            conn.health.bell.ring();
            return Self::signal(&queue_pair, None);
        };
        // Only a server with the extension answers a heartbeat here, which proves both directions.
        if !link.terms.features.mailbox {
            conn.works();
        }
        if let Some((id, slot)) = tag.and_then(|id| Some((id as u16, link.slot(id).ok()?))) {
            let outcome = slot.lock().settle(completion);
            Self::follow(&queue_pair, link, id, outcome);
        } else if tag == Some(MARK_TAG) && conn.cid == 0 {
            conn.health.bell.ring();
        }
        Self::drive(&queue_pair, link, |outbox| {
            if let (Some(MAIL_TAG), Some(mailer)) = (tag, &mut outbox.mailer) {
                mailer.mailbox.completed();
            }
        });
    }

    fn failed(&self, failure: Failure) {
        self.health.fail(failure.into());
    }
}
