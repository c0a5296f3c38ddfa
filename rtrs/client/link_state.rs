// SPDX-License-Identifier: GPL-2.0

//! What a link's completion handlers share with submitters and its owner, from its handshake on.

use crate::{fence::Fencer, permits::Permits, slot::Slot, stats::Stats, trace::Label};
use base::{payload::Payload, prelude::*, time::now_ns};
use rdma::DmaBuffer;
use rtrs::proto::{connect::Accept, Violation};

pub(crate) type Slots = KVVec<Pin<KBox<SpinLockIrq<Slot>>>>;

pub(crate) struct LinkState {
    pub(crate) terms: Accept,
    pub(crate) slots: Slots,
    pub(crate) permits: Arc<Permits>,
    pub(crate) stats: Arc<Stats>,
    pub(crate) label: Label,
    pub(crate) fencer: Pin<KBox<Fencer>>,
    pub(crate) inflight: Atomic<usize>,
    /// When the heartbeat that is still unanswered left, or zero.
    pub(crate) probed_at: Atomic<u64>,
    /// Where the data of a read goes that was abandoned.
    pub(crate) sink: DmaBuffer,
    /// How many chunks it has. That changes under the lock of the first connection.
    pub(crate) chunks: Atomic<usize>,
    /// Extension: some have come.
    pub(crate) chunks_came: Atomic<bool>,
}

impl LinkState {
    #[inline]
    pub(crate) fn slot(&self, id: u32) -> Result<&SpinLockIrq<Slot>, Violation> {
        let slot = self.slots.get(id as usize);
        slot.map(|slot| &**slot).ok_or(Violation("id out of range"))
    }

    pub(crate) fn heartbeat_answered(&self) {
        let probed_at = self.probed_at.xchg(0, Relaxed);
        if probed_at != 0 {
            let latency = now_ns().saturating_sub(probed_at);
            self.stats.latency.store(latency, Relaxed);
        }
    }

    /// Ends a request that has left its slot, with the server's `errno`. No lock may be held.
    #[inline]
    pub(crate) fn finish(&self, id: u16, payload: Payload, errno: u16) {
        let result = match errno {
            0 => Ok(()),
            // To our user these mean that the epoch is over, or that it has abandoned the request.
            _ if matches!(base::errno(errno.into()), ECONNABORTED | ECANCELED) => Err(EIO),
            _ => Err(base::errno(errno.into())),
        };
        self.free(id, result);
        payload.complete(result);
    }

    /// Frees the id of a request that has left its slot.
    #[inline]
    pub(crate) fn free(&self, id: u16, result: Result) {
        self.inflight.fetch_sub(1, Relaxed);
        self.label.complete(id, result);
        self.permits.release(id);
    }
}
