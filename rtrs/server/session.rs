// SPDX-License-Identifier: GPL-2.0

//! A session as its user sees it, and the gates that its paths share.

use crate::{Address, Path, Request};
use base::linux::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use base::sync::Bell;
use rtrs::{
    proto::gate::{Admission, Gate, LinkId},
    Health,
};

/// What a server offers.
pub trait Service: Send + Sync {
    /// A client has opened a session, whose requests have ids below `queue_depth`.
    ///
    /// Runs in process context. No two open sessions have the same `name`, which holds neither
    /// `/` nor `.` but is otherwise the client's choice.
    fn open_session(&self, name: &[u8], queue_depth: usize) -> Result<Arc<dyn SessionHandler>>;
}

/// Serves one session.
pub trait SessionHandler: Send + Sync {
    /// A request has arrived. `message` is a private copy.
    ///
    /// Runs in process context, on several CPUs at once. Sleeping holds up the requests behind
    /// this one, but no heartbeat.
    fn request(&self, request: Request, message: &[u8]);

    /// Must call `deliver`, which passes a run of requests to [`SessionHandler::request`].
    fn batch(&self, deliver: &mut dyn FnMut()) {
        deliver();
    }

    /// Whether a `client` at that address may begin another link. If not, it gets `EACCES`.
    ///
    /// May sleep. The session may be closing meanwhile, or have just closed.
    fn admits(&self, _client: Address) -> bool {
        true
    }

    /// A link is shaking hands, and has brought no request yet. An error closes it. May sleep.
    fn path_up(&self, _path: Path) -> Result {
        Ok(())
    }

    /// A link whose [`SessionHandler::path_up`] succeeded brings no more requests. May sleep.
    ///
    /// Some of them may still be unanswered, and the path's next link may be up already.
    fn path_down(&self, _path: &Path) {}

    /// The last path is gone and every request has been answered. Runs in process context.
    fn closed(&self);
}

#[derive(Default)]
struct Guarded {
    gate: Gate,
    /// Wakes whoever must look at the waiting request again.
    waiter: Option<Arc<Bell>>,
}

/// A session whose handshake has succeeded.
pub(crate) struct Session {
    pub(crate) name: KVec<u8>,
    pub(crate) handler: Arc<dyn SessionHandler>,
    gates: KVVec<Pin<KBox<SpinLockIrq<Guarded>>>>,
}

impl Session {
    pub(crate) fn open(service: &dyn Service, name: &[u8], depth: usize) -> Result<Arc<Self>> {
        let mut gates = KVVec::with_capacity(depth, GFP_KERNEL)?;
        for _ in 0..depth {
            let gate = KBox::pin_init(new_spinlock_irq!(Guarded::default()), GFP_KERNEL)?;
            gates.push(gate, GFP_KERNEL)?;
        }
        let mut copy = KVec::new();
        copy.extend_from_slice(name, GFP_KERNEL)?;
        // Allocated first, so that nothing can fail once the service has a session to close.
        let session = base::linux::sync::UniqueArc::new_uninit(GFP_KERNEL)?;
        let session = session.write(Self {
            name: copy,
            handler: service.open_session(name, depth)?,
            gates,
        });
        Ok(session.into())
    }

    /// Takes request `id` of `link` to its gate, for the first time or `again`.
    ///
    /// If it must wait, `bell` is rung when that may have changed.
    #[inline]
    pub(crate) fn knock(
        &self,
        id: u16,
        link: LinkId,
        health: &Health,
        bell: &Arc<Bell>,
        again: bool,
    ) -> Option<Admission> {
        let mut guarded = self.gates.get(usize::from(id))?.lock();
        // Checked under the lock, so that nothing from a failed link slips in behind a resend.
        if health.has_failed() {
            return None;
        }
        let entry = match again {
            true => guarded.gate.resume(link),
            false => guarded.gate.enter(link),
        };
        if !again {
            let waiter = matches!(entry, Admission::Wait { .. }).then(|| bell.clone());
            if let Some(superseded) = core::mem::replace(&mut guarded.waiter, waiter) {
                superseded.ring();
            }
        }
        Some(entry)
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
