// SPDX-License-Identifier: GPL-2.0

//! A request's way from memory that the client can write to the session's handler.
//!
//! Its header and message are copied once and checked. It then passes its gate, has its chunk
//! closed if need be, and is served. Only the first step is sure to happen in the handler of the
//! completion that announced it.

use crate::{
    conn::{Conn, Established, Request},
    outbox::Job,
    slot::{Arrival, Incoming, Phase, State, Storage},
};
use base::prelude::*;
use rdma::{Completion, QueuePair};
use rtrs::{
    proto::{
        gate::Admission,
        io::{Direction, MAX_MESSAGE},
        Violation,
    },
    Cause,
};

const SHORT_MESSAGE: usize = 32;

/// Copies a request into its slot, and takes it on as far as it can go.
#[inline(always)]
pub(crate) fn admit(
    qp: ArcBorrow<'_, QueuePair<Conn>>,
    established: &Established,
    incoming: Incoming<'_>,
) -> Result<(), Cause> {
    let (arrival, message) = (&incoming.arrival, incoming.message);
    // Most messages are short, and clearing room for the longest would show.
    let (mut short, mut long) = ([0; SHORT_MESSAGE], None);
    let copy = match short.get_mut(..message.size()) {
        Some(copy) => copy,
        None => (long.insert([0; MAX_MESSAGE]).get_mut(..message.size()))
            .ok_or(Violation("user message is too long"))?,
    };
    message.read(copy)?;
    let message = &*copy;

    let (link, table) = (&qp.handler().link, &established.table);
    let slot = table.slot(arrival.id)?;
    let mut state = slot.state.lock();
    if state.request.is_some() {
        return Err(Violation("request with an id that is in use").into());
    }
    if let Some(data) = incoming.data {
        slot.buffer(Storage::Private)?.whole().copy_from(data)?;
    }
    (link.traffic).count(arrival.direction, arrival.data_len as usize + message.len());

    let phase = match table.session.enter(arrival.id, link, &table.work) {
        None => return Ok(()),
        Some(Admission::Go) => arrival.past_the_gate(),
        Some(Admission::Wait { .. } | Admission::Superseded) => Phase::Held,
    };
    if phase != Phase::Served {
        state.message.set(message)?;
    }
    enter(qp, established, state, (phase, arrival), message)
}

/// The chunk of request `id` is closed.
pub(crate) fn invalidated(
    completion: &Completion<'_, Conn>,
    established: &Established,
    id: u16,
) -> Result<(), Cause> {
    let slot = established.table.slot(id)?;
    let (state, link) = (slot.state.lock(), &completion.handler().link);
    let request = state.request.filter(|_| !link.health.has_failed());
    let Some((Phase::Invalidating, arrival)) = request else {
        return Ok(());
    };
    if arrival.direction == Direction::Write {
        let chunk = slot.buffer(arrival.storage)?;
        let data = chunk.at(0, arrival.data_len as usize)?;
        data.sync_for_cpu(completion.domain())?;
    }
    let next = (arrival.servable(), &arrival);
    resume(completion.queue_pair(), established, state, next)
}

/// Takes a request that has waited, and whose message is in its slot, to its `next` phase.
#[inline(always)]
pub(crate) fn resume(
    qp: ArcBorrow<'_, QueuePair<Conn>>,
    established: &Established,
    state: SpinLockIrqGuard<'_, State>,
    next: (Phase, &Arrival),
) -> Result<(), Cause> {
    let message = state.message.clone();
    enter(qp, established, state, next, message.as_bytes())
}

/// Puts a request into `phase`, and sets off what happens there. May sleep.
#[inline(always)]
fn enter(
    qp: ArcBorrow<'_, QueuePair<Conn>>,
    Established { table, handler }: &Established,
    mut state: SpinLockIrqGuard<'_, State>,
    (phase, arrival): (Phase, &Arrival),
    message: &[u8],
) -> Result<(), Cause> {
    state.request = Some((phase, *arrival));
    drop(state);

    let id = arrival.id;
    match phase {
        Phase::Served => {
            qp.handler().activity.serving.add(1, Relaxed);
            handler.request(Request::new(qp.into(), arrival), message);
        }
        Phase::Invalidating => Conn::enqueue(&qp, table, Job { id, reply: None }),
        Phase::Queued => {
            table.queued.lock().push(id)?;
            table.work.ring();
        }
        Phase::Held => {
            table.holding.xchg(true, Full);
            table.work.ring();
        }
    }
    Ok(())
}
