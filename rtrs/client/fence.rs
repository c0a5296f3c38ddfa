// SPDX-License-Identifier: GPL-2.0

//! A live link's part in shutting a lost one: one fence, or one probe, at a time.

use base::prelude::*;
use rdma::{Direction, DmaBuffer, ProtectionDomain};
use rtrs::{
    proto::{connect::Features, io::Fence, Millis},
    Cause, Health,
};

#[pin_data]
pub(crate) struct Fencer {
    /// Where fences are sent from, if the server takes them. Its holder may wait for `bell`.
    #[pin]
    turn: Mutex<Option<DmaBuffer>>,
    /// A fence has been sent and not yet confirmed.
    pending: Atomic<bool>,
    /// Rung on that confirmation, and when the link closes.
    bell: Arc<Bell>,
}

impl Fencer {
    pub(crate) fn new(domain: &ProtectionDomain, features: Features) -> Result<Pin<KBox<Self>>> {
        let buffer = || DmaBuffer::new(domain, Fence::LEN, Direction::Outgoing);
        let buffer = features.fence.then(buffer).transpose()?;
        let bell = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let this = pin_init!(Self {
            turn <- new_mutex!(buffer),
            pending: Atomic::new(false),
            bell,
        });
        KBox::pin_init(this, GFP_KERNEL)
    }

    /// Has `send` tell the server to shut a lost link, and sleeps until it has.
    ///
    /// An error means that this link has failed too. Its own owner, who keeps no heartbeat
    /// meanwhile, must give a `timeout`.
    pub(crate) fn fence(
        &self,
        fence: &Fence,
        health: &Health,
        timeout: Option<Millis>,
        send: impl FnOnce(DmaBuffer),
    ) -> Result<(), Cause> {
        let turn = self.turn.lock();
        let buffer = turn.as_ref().ok_or(EINVAL)?;
        health.check()?;
        buffer.whole().write(&fence.encode())?;
        self.pending.xchg(true, Full);
        send(buffer.clone());
        if let Some(timeout) = timeout {
            let confirmed = || Ok((!self.pending.load(Relaxed)).then_some(()));
            return health.wait_for(timeout, "the server to shut a lost path", confirmed);
        }
        while self.pending.load(Relaxed) {
            health.check()?;
            self.bell.wait(None);
        }
        Ok(())
    }

    /// Runs `probe` in its turn, with a bell that is rung when the link closes.
    pub(crate) fn sponsor<R>(&self, probe: impl FnOnce(&Arc<Bell>) -> R) -> R {
        let _turn = self.turn.lock();
        probe(&self.bell)
    }

    /// The server has confirmed a fence. Returns whether one had been sent.
    pub(crate) fn confirm(&self, health: &Health) -> bool {
        let pending = self.pending.xchg(false, Full);
        if pending {
            self.bell.ring();
            health.bell.ring();
        }
        pending
    }

    /// The link has failed, and is closing.
    pub(crate) fn abort(&self) {
        self.bell.ring();
    }
}
