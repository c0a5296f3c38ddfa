// SPDX-License-Identifier: GPL-2.0

//! Stopping the soft interrupt that polls a completion queue.
//!
//! `ib_free_cq` waits only until that poller has declared itself idle. The poller then still arms
//! the queue again, and by that time the queue may have been freed. So it is stopped here first,
//! and an RCU grace period, which waits for every soft interrupt, sees it out.

use crate::sys;

/// Keeps a queue's poller from starting again. Its last run may not have returned yet.
pub(crate) struct Stopped {
    /// Queues that are stopped together need only one grace period between them.
    since: usize,
}

impl Stopped {
    /// Sleeps until no handler runs.
    ///
    /// # Safety
    ///
    /// `cq` must be live and polled by a soft interrupt, and must not have been stopped before.
    pub(crate) unsafe fn new(cq: *mut sys::ib_cq) -> Self {
        // SAFETY: By the caller's promise it has a poller, which nobody else disables.
        let since = unsafe {
            sys::cq_poller_disable(cq);
            // `ib_free_cq` needs it enabled, and a late interrupt must not start it even then.
            sys::cq_poller_mask(cq);
            sys::rcu_get_state()
        };
        Self { since }
    }

    /// Sleeps until the poller has left the queue for good, so that `ib_free_cq` may have it.
    ///
    /// # Safety
    ///
    /// `cq` must be the one that was stopped, and still be live.
    pub(crate) unsafe fn release(self, cq: *mut sys::ib_cq) {
        // SAFETY: The state is from RCU, and by the caller's promise `new` has disabled the poller.
        unsafe {
            sys::rcu_wait_since(self.since);
            sys::cq_poller_enable(cq);
        }
    }
}
