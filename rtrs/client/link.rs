// SPDX-License-Identifier: GPL-2.0

//! A link that is up, as submitters see it.

use crate::{
    address::PathAddress,
    conn::Conn,
    link_state::LinkState,
    request::{Refusal, Submission},
};
use base::{payload::Payload, prelude::*};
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
        (slot.lock()).fill(&self.domain, &state.terms, request, payload)?;

        state.inflight.add(1, Relaxed);
        state.stats.count(request, len);
        state.label.submit(request, len);
        Conn::enqueue(queue_pair, state, request.id, more);
        Ok(())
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
