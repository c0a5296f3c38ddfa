// SPDX-License-Identifier: GPL-2.0

//! What a session's links share on the I/O path: the gates of its request ids.

use crate::link::Link;
use base::prelude::*;
use rtrs::proto::gate::{Admission, Gate};

#[derive(Default)]
struct Guarded {
    gate: Gate,
    /// Wakes whoever must look at the waiting request again.
    waiter: Option<Arc<Bell>>,
}

/// A session whose handshake has succeeded.
pub(crate) struct Session {
    pub(crate) name: KVec<u8>,
    gates: KVVec<Pin<KBox<SpinLockIrq<Guarded>>>>,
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
        Ok(Arc::new(Self { name, gates }, GFP_KERNEL)?)
    }

    /// Locks gate `id`, unless `link` has failed.
    #[inline]
    fn gate(&self, id: u16, link: &Link) -> Option<SpinLockIrqGuard<'_, Guarded>> {
        let guarded = self.gates.get(usize::from(id))?.lock();
        // Checked under the lock, so that nothing from a failed link slips in behind a resend.
        (!link.health.has_failed()).then_some(guarded)
    }

    /// Takes request `id` to its gate. If it must wait, `bell` is rung when that may have changed.
    #[inline]
    pub(crate) fn enter(&self, id: u16, link: &Link, bell: &Arc<Bell>) -> Option<Admission> {
        let mut guarded = self.gate(id, link)?;
        let admission = guarded.gate.enter(link.id);
        let waiter = matches!(admission, Admission::Wait { .. }).then(|| bell.clone());
        if let Some(superseded) = core::mem::replace(&mut guarded.waiter, waiter) {
            superseded.ring();
        }
        Some(admission)
    }

    /// Looks again at a request that was told to wait.
    pub(crate) fn resume(&self, id: u16, link: &Link) -> Option<Admission> {
        Some(self.gate(id, link)?.gate.resume(link.id))
    }

    /// The request that holds gate `id` has ended. Any context.
    #[inline]
    pub(crate) fn leave(&self, id: u16) {
        if let Some(guarded) = self.gates.get(usize::from(id)) {
            let mut guarded = guarded.lock();
            if guarded.gate.leave() {
                guarded.waiter.iter().for_each(|bell| bell.ring());
            }
        }
    }
}
