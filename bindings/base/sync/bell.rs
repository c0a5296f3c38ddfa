// SPDX-License-Identifier: GPL-2.0

//! A wake-up that is remembered.

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full},
    types::Opaque,
};

use crate::sys;

/// Tells one task that there is something to look at.
///
/// A ring is kept until a wait takes it, and several rings count as one. What was written before
/// a ring is visible after the wait that takes it.
#[pin_data]
pub struct Bell {
    rung: Atomic<i32>,
    #[pin]
    queue: Opaque<sys::wait_queue_head>,
}

// SAFETY: A wait queue belongs to no task.
unsafe impl Send for Bell {}
// SAFETY: A wait queue has its own lock, and `rung` is atomic.
unsafe impl Sync for Bell {}

impl Bell {
    /// Makes a bell that has not been rung.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            rung: Atomic::new(0),
            // SAFETY: `slot` is valid for writes, and pinned.
            queue <- Opaque::ffi_init(|slot| unsafe { sys::init_waitqueue_head(slot) }),
        })
    }

    /// Rings the bell. Any context, hard IRQ too.
    #[inline]
    pub fn ring(&self) {
        if self.rung.xchg(1, Full) == 0 {
            // SAFETY: `new` initialised the queue.
            unsafe { sys::wake_up(self.queue.get()) };
        }
    }

    /// Sleeps until the bell is rung, or for at least `timeout_ms`. Returns whether it was rung.
    ///
    /// The sleep ignores signals, and counts neither as load nor as a hung task.
    pub fn wait(&self, timeout_ms: Option<u64>) -> bool {
        let timeout = jiffies(timeout_ms);
        // SAFETY: `new` initialised the queue, and the helper accesses `rung` atomically.
        unsafe { sys::take_flag_idle(self.queue.get(), self.rung.as_ptr(), timeout) > 0 }
    }

    /// Like [`Self::wait`], but a fatal signal gives `EINTR`.
    pub fn wait_killable(&self, timeout_ms: Option<u64>) -> Result<bool> {
        let timeout = jiffies(timeout_ms);
        // SAFETY: `new` initialised the queue, and the helper accesses `rung` atomically.
        match unsafe { sys::take_flag_killable(self.queue.get(), self.rung.as_ptr(), timeout) } {
            ..0 => Err(EINTR),
            left => Ok(left > 0),
        }
    }

    /// Takes a ring, if there has been one.
    pub(crate) fn take(&self) {
        self.rung.xchg(0, Full);
    }

    /// What a ring wakes.
    pub(crate) fn queue(&self) -> *mut sys::wait_queue_head {
        self.queue.get()
    }
}

/// `msecs_to_jiffies` would take 25 days or more, which an admin may set, to mean for ever.
pub(crate) fn jiffies(timeout_ms: Option<u64>) -> c_long {
    const FOR_EVER: c_long = c_long::MAX;
    match timeout_ms {
        None => FOR_EVER,
        Some(0) => 0,
        // One more, because the current jiffy may be nearly over.
        Some(ms) => ms
            .checked_mul(sys::CONFIG_HZ.into())
            .and_then(|scaled| c_long::try_from(scaled.div_ceil(1000) + 1).ok())
            .unwrap_or(FOR_EVER),
    }
}
