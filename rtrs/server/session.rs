// SPDX-License-Identifier: GPL-2.0

//! What a session's links share on the I/O path: the gates of its request ids.

use crate::link::Link;
use base::prelude::*;
use rtrs::proto::gate::{Admission, Fingerprint, Gate};

/// The most links of one session that are up, or still have requests.
pub const MAX_LANES: usize = 256;

#[derive(Default)]
struct Guarded {
    gate: Gate,
    /// Wakes the owner of the waiting request's link.
    waiter: Option<Arc<Bell>>,
}

/// A session whose handshake has succeeded.
pub(crate) struct Session {
    pub(crate) name: KVec<u8>,
    gates: KVVec<Pin<KBox<SpinLockIrq<Guarded>>>>,
    /// Whether each is taken.
    lanes: [Atomic<bool>; MAX_LANES],
}

impl Session {
    pub(crate) fn new(text: &[u8], depth: usize) -> Result<Arc<Self>> {
        let mut gates = KVVec::with_capacity(depth, GFP_KERNEL)?;
        for _ in 0..depth {
            let gate = KBox::pin_init(new_spinlock_irq!(Guarded::default()), GFP_KERNEL)?;
            gates.push(gate, GFP_KERNEL)?;
        }
        let mut name = KVec::new();
        name.extend_from_slice(text, GFP_KERNEL)?;
        let lanes = [false; MAX_LANES].map(Atomic::new);
        Ok(Arc::new(Self { name, gates, lanes }, GFP_KERNEL)?)
    }

    /// Locks gate `id`, unless `link` has failed.
    #[inline]
    fn gate(&self, id: u16, link: &Link) -> Option<SpinLockIrqGuard<'_, Guarded>> {
        let guarded = self.gates.get(usize::from(id))?.lock();
        // Checked under the lock, so that nothing from a failed link slips in behind a resend.
        (!link.health.has_failed()).then_some(guarded)
    }

    /// Takes request `id` to its gate. If it must wait, its link's bell is rung when that may end.
    #[inline]
    pub(crate) fn enter(&self, id: u16, link: &Link, message: &[u8]) -> Option<Admission> {
        let message = Fingerprint::of(message);
        let mut guarded = self.gate(id, link)?;
        let admission = guarded.gate.enter(link.id, message);
        let waits = matches!(admission, Admission::Wait { .. });
        let waiter = waits.then(|| link.health.bell.clone());
        if let Some(superseded) = core::mem::replace(&mut guarded.waiter, waiter) {
            superseded.ring();
        }
        Some(admission)
    }

    /// Looks again at a request that was told to wait.
    pub(crate) fn resume(&self, id: u16, link: &Link) -> Option<Admission> {
        Some(self.gate(id, link)?.gate.resume(link.id))
    }

    /// The request that passed gate `id` from `link` has ended. Any context.
    #[inline]
    pub(crate) fn leave(&self, id: u16, link: &Link) {
        if let Some(guarded) = self.gates.get(usize::from(id)) {
            let mut guarded = guarded.lock();
            if guarded.gate.leave(link.id) {
                guarded.waiter.iter().for_each(|bell| bell.ring());
            }
        }
    }
}

/// A link's lane, which is free again when this is dropped.
pub(crate) struct Lane(Arc<Session>, usize);

impl Lane {
    pub(crate) fn take(session: &Arc<Session>, link: &Link) -> Result<Self> {
        let lane = session
            .lanes
            .iter()
            .position(|taken| !taken.xchg(true, Full));
        link.lane.store(lane.ok_or(EUSERS)?, Relaxed);
        Ok(Self(session.clone(), link.lane.load(Relaxed)))
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.0
            .lanes
            .get(self.1)
            .inspect(|taken| taken.store(false, Release));
    }
}
