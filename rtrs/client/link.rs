// SPDX-License-Identifier: GPL-2.0

//! A link that is up, as submitters see it.

use crate::{
    address::PathAddress,
    conn::Conn,
    link_state::LinkState,
    request::{Class, Refusal, Submission},
};
use base::{payload::Payload, prelude::*};
use core::num::NonZeroU32;
use rdma::{ProtectionDomain, QueuePair};
use rtrs::{
    proto::{imm::Imm, io::Fence, policy::Load, Millis},
    Cause, Health,
};

/// The connections of one attempt of a path. The last reference must go in process context.
pub(crate) struct Link {
    pub(crate) state: Arc<LinkState>,
    pub(crate) health: Arc<Health>,
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) queue_pairs: KVec<Arc<QueuePair<Conn>>>,
    /// Its path's place in the session.
    pub(crate) rank: u64,
    pub(crate) address: PathAddress,
}

impl Link {
    /// Takes over a request. From then on only a reply or the link's end gives it up.
    #[inline]
    pub(crate) fn start(
        &self,
        request: &Submission<'_>,
        payload: Payload,
        more: bool,
    ) -> Result<(), (Refusal, Payload)> {
        let (state, len) = (&*self.state, payload.len());
        let slot = state.slot(request.id.into());
        let (Ok(slot), Some(queue_pair)) = (slot, self.queue_pairs.get(request.cid)) else {
            return Err((Refusal::Invalid, payload));
        };
        let class = (slot.lock()).fill(&self.domain, &state.terms, request, payload)?;

        state.inflight.add(1, Relaxed);
        state.stats.count(request, len);
        state.label.submit(request, len);
        Conn::enqueue(queue_pair, state, (request.id, class), more);
        Ok(())
    }

    /// Gives up on request `id`, if it is here and of the share with that `number`.
    ///
    /// Returns false if the adapter still has its payload.
    pub(crate) fn abandon(&self, id: u16, number: NonZeroU32) -> bool {
        let state = &*self.state;
        let Ok(slot) = state.slot(id.into()) else {
            return true;
        };
        // While a slot has a payload, its id does not change hands.
        let chosen = || {
            Some(slot.lock())
                .filter(|slot| slot.has_payload() && state.permits.age(id, number).is_some())
        };
        let Some(cid) = chosen().map(|slot| slot.envelope.cid) else {
            return true;
        };
        let payload = match (self.domain.quiesce(), self.queue_pairs.get(cid)) {
            (Ok(quiet), _) => chosen().and_then(|mut slot| slot.abandon_closed(&quiet)),
            (Err(_), Some(queue_pair)) => {
                let abandoned = queue_pair.with(|queue, _| {
                    Some(
                        chosen()
                            .filter(|slot| slot.envelope.cid == cid)?
                            .abandon(queue),
                    )
                });
                let (payload, needs_step) = abandoned.flatten().unwrap_or((None, false));
                if needs_step {
                    Conn::enqueue(queue_pair, state, (id, Class::Light), false);
                }
                // Nobody else may be polling any more.
                queue_pair.poll(u16::MAX);
                payload
            }
            (Err(_), None) => None,
        };
        payload.map(|it| it.complete(Err(ECANCELED))).is_some()
    }

    /// Sends what connection `cid` has held back for `more`.
    #[inline]
    pub(crate) fn commit(&self, cid: usize) {
        if let Some(queue_pair) = self.queue_pairs.get(cid) {
            Conn::commit(queue_pair, &self.state);
        }
    }

    pub(crate) fn signal(&self, signal: Imm) {
        if let Some(admin) = self.queue_pairs.first() {
            Conn::signal(admin, signal);
        }
    }

    /// Whether the server takes fences.
    pub(crate) fn can_fence(&self) -> bool {
        self.state.terms.features.fence
    }

    /// See [`Fencer::fence`](crate::fence::Fencer::fence).
    pub(crate) fn fence(&self, fence: &Fence, timeout: Option<Millis>) -> Result<(), Cause> {
        let admin = self.queue_pairs.first().ok_or(EINVAL)?;
        let send = |buffer| Conn::drive(admin, &self.state, |outbox| outbox.fence = Some(buffer));
        self.state.fencer.fence(fence, &self.health, timeout, send)
    }
}

impl Load for Link {
    #[inline]
    fn inflight(&self) -> usize {
        self.state.inflight.load(Relaxed)
    }

    #[inline]
    fn latency(&self) -> u64 {
        self.state.stats.latency.load(Relaxed)
    }
}
