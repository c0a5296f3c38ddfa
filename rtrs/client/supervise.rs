// SPDX-License-Identifier: GPL-2.0

//! What a path's owner does while its link is up: it keeps the heartbeat, the right chunks and
//! the reserve of memory.

use crate::{conn::Conn, link::Link, shared::Shared};
use base::{
    prelude::*,
    time::{coarse_ms, now_ns},
};
use rtrs::{
    proto::{
        heartbeat::{self, Heartbeat, Pulse},
        imm::Imm,
        Millis,
    },
    Cause, MARK_TAG,
};

const NO_DATA: Cause = Cause::new(
    ETIMEDOUT,
    "it passes heartbeats but no data; compare the MTU of both ends and of what is between",
);
/// Chunks that no request has needed for this long go back to the server.
const CHUNK_IDLE: Millis = 30_000;

/// Sleeps until `link` has failed, and returns why.
pub(crate) fn supervise(link: &Link, session: &Shared) -> Cause {
    let (health, state) = (&*link.health, &*link.state);
    let mut heartbeat = Heartbeat::new(now_ms());
    let (first_chunks, mut asked) = (state.chunks.load(Relaxed), 0);
    loop {
        if let Err(cause) = health.check() {
            return cause;
        }
        let wanted = state.permits.chunks_wanted.load(Relaxed) as usize;
        if wanted > asked.max(state.chunks.load(Relaxed)) {
            asked = wanted;
            link.signal(Imm::Grow(wanted as u32));
        }
        if state.chunks_came.xchg(false, Full) {
            session.multipath.count_chunks();
            unpark(link);
        }

        let (timeout, mut heard) = (session.settings.heartbeat_timeout(link.can_fence()), false);
        let take_heard = || {
            heard = health.take_heard();
            heard
        };
        match heartbeat.poll(now_ms(), timeout, take_heard) {
            Pulse::Rest(time) => {
                // Only now does writeback clean pages, and the link may not last.
                let again = session.reserve.refill().unwrap_or(time);
                health.bell.wait(Some(time.min(again)));
            }
            Pulse::Dead => health.fail(Cause::new(ETIMEDOUT, "heartbeat timeout")),
            Pulse::Probe => {
                let _ = state.probed_at.cmpxchg(0, now_ns(), Relaxed);
                link.signal(Imm::Heartbeat);
                if heard {
                    health.require(probe_connections(link, timeout));
                }
                let needed_at = state.permits.needed_at.load(Relaxed);
                if coarse_ms().saturating_sub(needed_at) >= CHUNK_IDLE {
                    give_back(link, first_chunks, session);
                }
                // A request to grow may have overtaken one to shrink, and be void.
                asked = 0;
            }
        }
    }
}

/// Queues the requests again that have been waiting for their chunks.
fn unpark(link: &Link) {
    let state = &*link.state;
    for id in state.permits.in_use() {
        let parked = state.slot(id.into()).ok().and_then(|slot| {
            let mut slot = slot.lock();
            slot.chunk.remote?;
            Some((slot.unpark()?, link.queue_pairs.get(slot.envelope.cid)?))
        });
        if let Some((class, queue_pair)) = parked {
            Conn::enqueue(queue_pair, state, (id, class), false);
        }
    }
}

/// Tells the server to take back the chunks from `first` on, as far as they are not in use.
fn give_back(link: &Link, first: usize, session: &Shared) {
    let state = &*link.state;
    state.permits.chunks_wanted.store(0, Relaxed);
    let shrunk = link.queue_pairs.first().and_then(|admin| {
        admin.with(|_, conn| {
            let had = state.chunks.load(Relaxed);
            let slots = state.slots.get(first..had).unwrap_or_default().iter().rev();
            let keep = had - slots.take_while(|slot| slot.lock().forget_chunk()).count();
            state.chunks.store(keep, Relaxed);
            (keep < had).then(|| conn.signals.raise(Imm::Shrink(keep as u32)))
        })
    });
    if shrunk.flatten().is_some() {
        link.signal(Imm::Heartbeat);
        session.multipath.count_chunks();
    }
}

/// A connection is stuck behind a packet that does not get through, while the heartbeat has its
/// own. A slow device cannot be mistaken for that, since no probe waits for one.
fn probe_connections(link: &Link, timeout: u32) -> Result<(), Cause> {
    let is_idle = link.state.inflight.load(Relaxed) == 0;
    for queue_pair in link.queue_pairs.iter().skip(1) {
        let silent = &queue_pair.handler().silent;
        // What comes on a poll queue is seen only if somebody looks. Its poller has the first turn.
        if is_idle || silent.load(Relaxed) != 0 {
            queue_pair.poll(u16::MAX);
        }
        if is_idle {
            silent.store(0, Relaxed);
            continue;
        }
        match silent.fetch_add(1, Relaxed) {
            0 => (),
            ticks if heartbeat::is_overdue(ticks + 1, timeout) => return Err(NO_DATA),
            _ if link.state.terms.features.mailbox => Conn::signal(queue_pair, Imm::Heartbeat),
            // A full queue has a completion coming anyway.
            _ => drop(queue_pair.with(|queue, _| queue.mark(MARK_TAG))),
        }
    }
    Ok(())
}

/// Sleeps until a packet of the largest size has reached the server.
///
/// It overwrites the first chunk, so `link` must have chunks of its own, and must not be in use.
pub(crate) fn prove(link: &Link, timeout: Millis) -> Result<(), Cause> {
    let (state, admin) = (&link.state, link.queue_pairs.first().ok_or(EINVAL)?);
    let chunk = state.slot(0)?.lock().chunk.remote.ok_or(EINVAL)?;
    let end = link.health.post(admin, 1, timeout, |queue| {
        queue.write(
            Some(state.sink.whole()),
            rtrs::target(&chunk),
            None,
            Some(MARK_TAG),
        )?;
        Ok(queue.added())
    })?;
    let arrived = || {
        Ok(admin
            .with(|queue, _| queue.retired() >= end)
            .filter(|done| *done))
    };
    match link.health.wait_for(timeout, "a large packet", arrived) {
        // An adapter may give up on the packet before we do.
        Err(cause) if cause.error != ECANCELED && !link.health.is_disconnected() => Err(NO_DATA),
        result => result.map(drop),
    }
}
