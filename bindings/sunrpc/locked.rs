// SPDX-License-Identifier: GPL-2.0

//! A guard for the spinlocks inside SUNRPC's structures.

use crate::sys;

/// Holds one of SUNRPC's spinlocks.
pub(crate) struct Locked(*mut sys::spinlock_t);

impl Locked {
    /// # Safety
    ///
    /// `lock` must be initialised, and stay until the result is dropped.
    #[inline]
    pub(crate) unsafe fn new(lock: *mut sys::spinlock_t) -> Self {
        // SAFETY: By the caller's promise.
        unsafe { sys::spin_lock(lock) };
        Self(lock)
    }
}

impl Drop for Locked {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `new` has taken it.
        unsafe { sys::spin_unlock(self.0) };
    }
}
