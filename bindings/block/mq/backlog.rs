// SPDX-License-Identifier: GPL-2.0

//! Hardware queues that wait for a resource which their disks share.

use core::{
    cell::Cell,
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

use crate::sys;

/// One hardware queue's place in a [`Backlog`], whose lock guards every field.
pub(super) struct Waiter {
    /// Not null exactly while the waiter is in line.
    hctx: Cell<*mut sys::blk_mq_hw_ctx>,
    next: Cell<*const Waiter>,
    retired: Cell<bool>,
}

impl Waiter {
    pub(super) fn new() -> Self {
        Self {
            hctx: Cell::new(ptr::null_mut()),
            next: Cell::new(ptr::null()),
            retired: Cell::new(false),
        }
    }
}

/// # Invariants
///
/// `head` starts a list of live waiters with live hardware queues. `tail` is the last, if any.
struct Line {
    head: *const Waiter,
    tail: *const Waiter,
}

// SAFETY: The waiters are touched only by the holder of the line.
unsafe impl Send for Line {}

impl Line {
    /// # Safety
    ///
    /// `waiter` must be in no line. It and its queue must stay live for as long as it is in this.
    unsafe fn push(&mut self, waiter: &Waiter) {
        waiter.next.set(ptr::null());
        if self.head.is_null() {
            self.head = waiter;
        } else {
            // SAFETY: By the type invariant.
            unsafe { &*self.tail }.next.set(waiter);
        }
        self.tail = waiter;
    }
}

/// The hardware queues whose driver was [busy](super::Request::busy), longest waiting first.
///
/// It provides order and promptness only. blk-mq also retries each of them every few milliseconds.
#[pin_data]
pub struct Backlog {
    #[pin]
    line: SpinLockIrq<Line>,
    occupied: AtomicBool,
}

impl Backlog {
    /// Makes an empty backlog.
    pub fn new() -> Result<Arc<Self>> {
        let line = Line {
            head: ptr::null(),
            tail: ptr::null(),
        };
        Arc::pin_init(
            pin_init!(Self {
                line <- new_spinlock_irq!(line),
                occupied: AtomicBool::new(false),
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
        // SAFETY: By the invariant of `Line`.
        let Some(first) = (unsafe { line.head.as_ref() }) else {
            return;
        };
        line.head = first.next.get();
        self.occupied.store(!line.head.is_null(), Relaxed);
        // SAFETY: The queue was in line, and the lock holds off `retire`, so it is still live.
        // An asynchronous run is allowed in any context.
        unsafe { sys::blk_mq_run_hw_queue(first.hctx.replace(ptr::null_mut()), true) };
    }

    /// Puts `hctx` at the end of the line, unless it is in line already.
    ///
    /// # Safety
    ///
    /// `waiter` must be used with this backlog only. It and `hctx` must stay live and in place
    /// until [`Self::retire`] has been called for it.
    pub(super) unsafe fn join(&self, waiter: &Waiter, hctx: *mut sys::blk_mq_hw_ctx) {
        let mut line = self.line.lock();
        if waiter.hctx.get().is_null() && !waiter.retired.get() {
            waiter.hctx.set(hctx);
            // SAFETY: It is in no line, and the caller vouches for the rest.
            unsafe { line.push(waiter) };
            self.occupied.store(true, Relaxed);
        }
    }

    /// Takes `waiters` out of the line for good.
    ///
    /// # Safety
    ///
    /// They must be used with this backlog only.
    pub(super) unsafe fn retire(&self, waiters: &[Waiter]) {
        let mut line = self.line.lock();
        for waiter in waiters {
            waiter.retired.set(true);
        }
        let mut next = core::mem::replace(&mut line.head, ptr::null());
        // SAFETY: By the invariant of `Line`, whose list this was.
        while let Some(waiter) = unsafe { next.as_ref() } {
            next = waiter.next.get();
            if !waiter.retired.get() {
                // SAFETY: It has just left this same line.
                unsafe { line.push(waiter) };
            }
        }
        self.occupied.store(!line.head.is_null(), Relaxed);
    }
}
