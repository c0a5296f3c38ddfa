// SPDX-License-Identifier: GPL-2.0

//! A request's way from memory that the client can write to the session's handler.
//!
//! Its header and message are copied once and checked. It then passes its gate, has its chunk
//! closed if need be, and is served. Only the first step is sure to happen in the handler of the
//! completion that announced it.

use crate::{
    conn::{Conn, Job},
    link::Ready,
    slot::{Arrival, Phase, Slot, State},
    Direction, Request,
};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Full, Relaxed},
        ArcBorrow, SpinLockIrqGuard,
    },
};
use core::ops::Range;
use rdma::{Completion, DmaBuffer, QueuePair, Remote, Span};
use rtrs::{
    proto::{
        gate::Admission,
        io::{Header, MAX_HEADER, MAX_MESSAGE},
        mailbox::{RequestRecord, HEADER_LEN},
        Violation,
    },
    Cause,
};

const SHORT_MESSAGE: usize = 32;

/// A request in a chunk; `place` is from its immediate.
pub(crate) fn from_chunk(completion: &Completion<'_, Conn>, place: u32) -> Result<(), Cause> {
    let (conn, domain) = (completion.handler(), completion.domain());
    let (ready, terms) = (conn.link.ready()?, &conn.link.terms);
    let (id, offset) = terms.geometry.locate(place)?;
    let chunk = ready.slot(id)?.buffer(false)?;

    let end = chunk.size().min(offset as usize + MAX_HEADER);
    let mut bytes = [0; MAX_HEADER];
    let bytes = bytes
        .get_mut(..end.saturating_sub(offset as usize))
        .ok_or(ERANGE)?;
    let span = chunk.span(offset as usize..end)?;
    span.sync_for_cpu(domain)?;
    span.read(bytes)?;
    let (header, layout) = Header::decode(bytes, offset)?;
    let message = chunk.span(layout.message_at as usize..offset as usize)?;

    // For little data, a copy costs less than invalidating the key and registering a new one.
    let private = terms.new_keys && layout.data_len as usize <= terms.max_small_io_size();
    let arrival = Arrival {
        id,
        cid: conn.cid,
        direction: header.direction,
        data_len: layout.data_len,
        by_mail: false,
        private,
        target: header
            .buffer
            .as_ref()
            .map_or(Remote::default(), rtrs::target),
        chunk_used: end as u32,
    };
    let data = chunk.at(0, layout.data_len as usize)?;
    let writes = header.direction == Direction::Write && layout.data_len != 0;
    // The data lies just before the message. That of a chunk which will be closed is synced then.
    match writes && !arrival.closes_chunk(terms) {
        true => chunk.at(0, offset as usize)?.sync_for_cpu(domain)?,
        false => message.sync_for_cpu(domain)?,
    }
    admit(
        completion,
        ready,
        &arrival,
        message,
        (writes && private).then_some(data),
    )
}

/// The requests in the part `rest` of the `inbox`.
pub(crate) fn from_mail(
    completion: &Completion<'_, Conn>,
    inbox: &DmaBuffer,
    mut rest: Range<usize>,
) -> Result<(), Cause> {
    let conn = completion.handler();
    let ready = conn.link.ready()?;
    let next = |rest: &Range<usize>| -> Result<RequestRecord, Cause> {
        let mut header = [0; HEADER_LEN];
        inbox.span(rest.clone())?.read(&mut header)?;
        Ok(RequestRecord::decode(header, rest.len())?)
    };
    if rest.is_empty() {
        return Ok(());
    }
    let mut record = next(&rest)?;
    let several = record.size() < rest.len();
    let mut deliver = || loop {
        let (message_len, data_len) = (record.message_len.into(), record.data_len.into());
        let message = inbox.at(rest.start + HEADER_LEN, message_len)?;
        let arrival = Arrival {
            id: record.id,
            cid: conn.cid,
            direction: record.direction,
            data_len: record.data_len.into(),
            by_mail: true,
            private: true,
            target: Remote::default(),
            chunk_used: 0,
        };
        let data = match record.direction {
            Direction::Write => Some(inbox.at(rest.start + record.data_at(), data_len)?),
            Direction::Read => None,
        };
        admit(completion, ready, &arrival, message, data)?;
        rest.start += record.size();
        if rest.is_empty() {
            return Ok(());
        }
        record = next(&rest)?;
    };
    if !several {
        return deliver();
    }
    conn.delivering.store(true, Relaxed);
    let mut result = Err(Cause::new(EINVAL, "the session's handler dropped a batch"));
    ready.session.handler.batch(&mut || result = deliver());
    result
}

/// Copies a request into its slot, and takes it on as far as it can go.
#[inline(always)]
fn admit(
    completion: &Completion<'_, Conn>,
    ready: &Ready,
    arrival: &Arrival,
    message: Span<'_>,
    data: Option<Span<'_>>,
) -> Result<(), Cause> {
    // Most messages are short, and clearing room for the longest would show.
    let (mut short, mut long) = ([0; SHORT_MESSAGE], None);
    let copy = match short.get_mut(..message.size()) {
        Some(copy) => copy,
        None => (long.insert([0; MAX_MESSAGE]).get_mut(..message.size()))
            .ok_or(Violation("user message is too long"))?,
    };
    message.read(copy)?;
    let message = &*copy;

    let (link, slot) = (&completion.handler().link, ready.slot(arrival.id)?);
    let mut state = slot.state.lock();
    if state.request.is_some() {
        return Err(Violation("request with an id that is in use").into());
    }
    let len = arrival.data_len as usize;
    if let Some(data) = data {
        slot.buffer(true)?.whole().copy_from(data)?;
    }
    (link.traffic).count(arrival.direction, len + message.len());

    let phase = match (ready.session).knock(arrival.id, link.id, &link.health, &link.work, false) {
        None => return Ok(()),
        Some(Admission::Go) => past_the_gate(&completion.queue_pair(), arrival),
        Some(Admission::Wait { .. } | Admission::Superseded) => Phase::Held,
    };
    if phase != Phase::Served {
        state.message.set(message)?;
    }
    enter(
        completion.queue_pair(),
        ready,
        state,
        phase,
        arrival,
        message,
    )
}

/// The phase of a request that has just taken its gate.
#[inline]
pub(crate) fn past_the_gate(queue_pair: &QueuePair<Conn>, arrival: &Arrival) -> Phase {
    match arrival.closes_chunk(&queue_pair.handler().link.terms) {
        true => Phase::Invalidating,
        false => out_of_reach(arrival),
    }
}

/// The phase of a request that is ready to be served.
#[inline]
fn out_of_reach(arrival: &Arrival) -> Phase {
    // Admin requests may sleep for long, and their connection must keep answering heartbeats.
    match arrival.cid {
        0 => Phase::Queued,
        _ => Phase::Served,
    }
}

/// The chunk of request `id` is closed.
pub(crate) fn invalidated(completion: &Completion<'_, Conn>, id: u16) -> Result<(), Cause> {
    let link = &completion.handler().link;
    let ready = link.ready()?;
    let slot: &Slot = ready.slot(id)?;
    let state = slot.state.lock();
    let Some((Phase::Invalidating, arrival)) = state.request.filter(|_| !link.health.has_failed())
    else {
        return Ok(());
    };
    if arrival.direction == Direction::Write {
        let data = slot.buffer(false)?.at(0, arrival.data_len as usize)?;
        data.sync_for_cpu(completion.domain())?;
    }
    let message = state.message.clone();
    enter(
        completion.queue_pair(),
        ready,
        state,
        out_of_reach(&arrival),
        &arrival,
        message.as_bytes(),
    )
}

/// Puts a request into `phase`, and sets off what happens there. May sleep.
#[inline(always)]
pub(crate) fn enter(
    queue_pair: ArcBorrow<'_, QueuePair<Conn>>,
    ready: &Ready,
    mut state: SpinLockIrqGuard<'_, State>,
    phase: Phase,
    arrival: &Arrival,
    message: &[u8],
) -> Result<(), Cause> {
    state.request = Some((phase, *arrival));
    drop(state);

    let (conn, id) = (queue_pair.handler(), arrival.id);
    match phase {
        Phase::Served => {
            conn.serving.add(1, Relaxed);
            let request = Request::new(queue_pair.into(), arrival);
            ready.session.handler.request(request, message);
        }
        Phase::Invalidating => Conn::enqueue(&queue_pair, Job { id, reply: None }),
        Phase::Queued => {
            ready.queued.lock().push(id)?;
            conn.link.work.ring();
        }
        Phase::Held => {
            conn.link.holding.xchg(true, Full);
            conn.link.work.ring();
        }
    }
    Ok(())
}
