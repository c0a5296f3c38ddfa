// SPDX-License-Identifier: GPL-2.0

//! Waiting until something is true.

use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full},
    types::Opaque,
};

use super::bell::jiffies;
use crate::{sys, time::now_ms};

/// Wakes any number of tasks that each wait for something to become true.
///
/// Unlike `CondVar`'s, its wait ends on a fatal signal and on no other.
#[pin_data]
pub struct Condition {
    changes: Atomic<i32>,
    #[pin]
    queue: Opaque<sys::wait_queue_head>,
}

// SAFETY: A wait queue belongs to no task.
unsafe impl Send for Condition {}
// SAFETY: A wait queue has its own lock, and `changes` is atomic.
unsafe impl Sync for Condition {}

impl Condition {
    /// Makes one for which nobody waits.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            changes: Atomic::new(0),
            // SAFETY: `slot` is valid for writes, and pinned.
            queue <- Opaque::ffi_init(|slot| unsafe { sys::init_waitqueue_head(slot) }),
        })
    }

    /// Has every waiter look again. Any context.
    pub fn notify_all(&self) {
        self.changes.fetch_add(1, Full);
        // SAFETY: `new` initialised the queue.
        unsafe { sys::wake_up(self.queue.get()) };
    }

    /// Sleeps until `ready` has a result. A fatal signal gives `EINTR`, the timeout `ETIMEDOUT`.
    pub fn wait_for<R>(
        &self,
        timeout_ms: Option<u64>,
        mut ready: impl FnMut() -> Option<R>,
    ) -> Result<R> {
        let deadline = timeout_ms.map(|timeout| now_ms().saturating_add(timeout));
        loop {
            let seen = self.changes.load(Acquire);
            if let Some(result) = ready() {
                return Ok(result);
            }
            let left = jiffies(deadline.map(|deadline| deadline.saturating_sub(now_ms())));
            // SAFETY: `new` initialised the queue, and the helper reads `changes` atomically.
            match unsafe { sys::await_change(self.queue.get(), self.changes.as_ptr(), seen, left) }
            {
                ..0 => return Err(EINTR),
                _ if left == 0 => return Err(ETIMEDOUT),
                _ => (),
            }
        }
    }
}
