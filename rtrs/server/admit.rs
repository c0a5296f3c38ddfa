// SPDX-License-Identifier: GPL-2.0

//! A request's way from memory that the client can write to the session's handler.
//!
//! Its header and message are copied once and checked. It then passes its gate, has its chunk
//! closed if need be, and is served. Only the first step is sure to happen in the handler of the
//! completion that announced it.

use crate::{
    conn::{Conn, Established, Request},
    fence::ABANDONED,
    link::Link,
    outbox::Job,
    slot::{Arrival, Incoming, MessageCopy, Phase, State, Storage},
};
use base::{prelude::*, thread::without_io};
use rdma::{Completion, QueuePair};
use rtrs::{
    proto::{
        gate::{Admission, LinkId},
        io::{Direction, Message},
    },
    Cause,
};

/// Copies a request into its slot, and takes it on as far as it can go.
#[inline(always)]
pub(crate) fn admit(
    qp: ArcBorrow<'_, QueuePair<Conn>>,
    established: &Established,
    incoming: Incoming<'_>,
) -> Result<(), Cause> {
    let (arrival, message) = (&incoming.arrival, incoming.message);
    let (link, table) = (&qp.handler().link, &established.table);
    let slot = table.slot(arrival.id)?;
    let mut state = slot.state.lock();
    state.expect_free()?;
    if let Some(data) = incoming.data {
        slot.private()?.buffer.whole().copy_from(data)?;
    }
    (link.traffic).count(arrival.direction, arrival.data_len as usize + message.len());

    let phase = match table.session.enter(arrival.id, link, message) {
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
    let (mut state, link) = (slot.state.lock(), &completion.handler().link);
    let request = state.request.filter(|_| !link.health.has_failed());
    let Some((Phase::Invalidating, arrival)) = request else {
        return Ok(());
    };
    if arrival.direction == Direction::Write {
        (state.chunk()?).sync_for_cpu(0..arrival.data_len as usize, completion.domain())?;
    }
    let next = (Phase::Served, &arrival);
    resume(completion.queue_pair(), established, state, next)
}

/// Takes a request that has waited, and whose message is in its slot, to its `next` phase.
#[inline(always)]
fn resume(
    qp: ArcBorrow<'_, QueuePair<Conn>>,
    established: &Established,
    state: SpinLockIrqGuard<'_, State>,
    next: (Phase, &Arrival),
) -> Result<(), Cause> {
    let mut copy = MessageCopy::default();
    let message = copy.room(state.message.as_bytes().len())?;
    message.copy_from_slice(state.message.as_bytes());
    enter(qp, established, state, next, message)
}

/// Puts a request into `phase`, and sets off what happens there. May sleep.
#[inline(always)]
fn enter(
    qp: ArcBorrow<'_, QueuePair<Conn>>,
    established: &Established,
    mut state: SpinLockIrqGuard<'_, State>,
    (phase, arrival): (Phase, &Arrival),
    message: &[u8],
) -> Result<(), Cause> {
    let in_chunk = phase == Phase::Served && arrival.storage != Storage::Private;
    let chunk = match in_chunk {
        true => Some(state.chunk()?.memory().clone()),
        false => None,
    };
    state.request = Some((phase, *arrival));
    drop(state);

    match phase {
        Phase::Served => {
            qp.handler().activity.serving.add(1, Relaxed);
            let request = Request::new(qp.into(), arrival, chunk);
            match arrival.cid {
                0 => serve_apart(established, request, message),
                _ => established.handler.request(request, message),
            }
        }
        Phase::Invalidating => {
            let (id, reply, by_mail) = (arrival.id, None, false);
            Conn::enqueue(&qp, &established.table, Job { id, reply, by_mail });
        }
        Phase::Held => {
            established.table.holding.xchg(true, Full);
            qp.handler().link.health.bell.ring();
        }
    }
    Ok(())
}

/// An admin request may sleep for long, and must hold up neither heartbeats nor other requests.
#[inline(never)]
fn serve_apart(established: &Established, request: Request, message: &[u8]) {
    let (handler, mut copy) = (established.handler.clone(), Message::default());
    if copy.set(message).is_err() {
        return request.respond(Err(EINVAL));
    }
    // A client on this very host may need the answer to write its dirty pages out.
    let serve = move |request| without_io(|| handler.request(request, copy.as_bytes()));
    if let Some(tasks) = &*established.table.tasks.lock() {
        if let Err(request) = without_io(|| tasks.spawn(request, serve)) {
            request.respond(Err(ENOMEM));
        }
    }
}

/// Looks again at request `id` of `link`, if it waits at its gate.
///
/// Returns the link that must be closed for it to go on, if any.
pub(crate) fn retry_gate(
    link: &Link,
    queue_pairs: &[Arc<QueuePair<Conn>>],
    established: &Established,
    id: u16,
) -> Result<Option<LinkId>, Cause> {
    let table = &established.table;
    let state = table.slot(id)?.state.lock();
    let Some((Phase::Held, arrival)) = state.request else {
        return Ok(None);
    };
    let qp = queue_pairs.get(usize::from(arrival.cid)).ok_or(EINVAL)?;
    match table.session.resume(id, link) {
        Some(Admission::Go) => {
            let next = (arrival.past_the_gate(), &arrival);
            resume(qp.as_arc_borrow(), established, state, next).map(|()| None)
        }
        Some(Admission::Wait { abandoned }) => {
            table.holding.xchg(true, Full);
            Ok(Some(abandoned))
        }
        Some(Admission::Superseded) => Err(ABANDONED),
        None => Ok(None),
    }
}
