// SPDX-License-Identifier: GPL-2.0

//! Hardware queues that wait for a resource which their disks share.

use core::ptr;

use base::prelude::*;
use kernel::list::{
    impl_list_arc_safe, impl_list_item, AtomicTracker, List, ListArc, ListLinks, TryNewListArc,
};

use crate::sys;

/// One hardware queue's place in a [`Backlog`], whose lock guards every field.
///
/// # Invariants
///
/// `hctx` is live while the waiter is in line.
#[pin_data]
pub(super) struct Waiter {
    #[pin]
    links: ListLinks,
    /// Knows whether the waiter is in line.
    #[pin]
    tracker: AtomicTracker,
    hctx: Atomic<*mut sys::blk_mq_hw_ctx>,
    retired: Atomic<bool>,
}

impl_list_arc_safe! {
    impl ListArcSafe<0> for Waiter { tracked_by tracker: AtomicTracker; }
}

impl_list_item! {
    impl ListItem<0> for Waiter { using ListLinks { self.links }; }
}

impl Waiter {
    pub(super) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            links <- ListLinks::new(),
            tracker <- AtomicTracker::new(),
            hctx: Atomic::new(ptr::null_mut()),
            retired: Atomic::new(false),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }
}

/// The hardware queues whose driver was [busy](super::Request::busy), longest waiting first.
///
/// It provides order and promptness only. blk-mq also retries each of them every few milliseconds.
#[pin_data]
pub struct Backlog {
    #[pin]
    line: SpinLockIrq<List<Waiter>>,
    occupied: Atomic<bool>,
}

impl Backlog {
    /// Makes an empty backlog.
    pub fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self {
                line <- new_spinlock_irq!(List::new()),
                occupied: Atomic::new(false),
            }),
            GFP_KERNEL,
        )
    }

    /// Restarts the queue that has waited longest, if there is one. Any context.
    #[inline]
    pub fn restart_one(&self) {
        if self.occupied.load(Relaxed) {
            self.restart_first();
        }
    }

    fn restart_first(&self) {
        let mut line = self.line.lock();
        let Some(first) = line.pop_front() else {
            return;
        };
        self.occupied.store(!line.is_empty(), Relaxed);
        // SAFETY: The queue was in line, and the lock holds off `retire`, so it is still live.
        // An asynchronous run is allowed in any context.
        unsafe { sys::blk_mq_run_hw_queue(first.hctx.load(Relaxed), true) };
    }

    /// Puts `hctx` at the end of the line, unless it is in line already.
    ///
    /// # Safety
    ///
    /// `waiter` must be used with this backlog only. `hctx` must stay live until [`Self::retire`]
    /// has been called for it.
    pub(super) unsafe fn join(&self, waiter: &Arc<Waiter>, hctx: *mut sys::blk_mq_hw_ctx) {
        let mut line = self.line.lock();
        if waiter.retired.load(Relaxed) {
            return;
        }
        if let Some(waiter) = ListArc::try_from_arc_borrow(waiter.as_arc_borrow()) {
            // INVARIANT: The caller vouches for `hctx`.
            waiter.hctx.store(hctx, Relaxed);
            line.push_back(waiter);
            self.occupied.store(true, Relaxed);
        }
    }

    /// Takes `waiters` out of the line for good.
    ///
    /// # Safety
    ///
    /// They must be used with this backlog only.
    pub(super) unsafe fn retire(&self, waiters: &[Arc<Waiter>]) {
        let mut line = self.line.lock();
        for waiter in waiters {
            waiter.retired.store(true, Relaxed);
            // SAFETY: By the caller's promise it is in this list or in none.
            unsafe { line.remove(waiter) };
        }
        self.occupied.store(!line.is_empty(), Relaxed);
    }
}
