// SPDX-License-Identifier: GPL-2.0

//! An owning pointer protected by RCU.

use core::{marker::PhantomData, ptr};

use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full},
        rcu,
    },
};

use crate::sys;

/// Sleeps until every reader that is under way has ended.
pub fn await_readers() {
    // SAFETY: It only needs to be able to sleep.
    unsafe { sys::synchronize_rcu() };
}

/// A value that is read often, without a lock, and seldom replaced.
///
/// # Invariants
///
/// `value` is null or a leaked `KBox<T>`, which is given back only after a grace period.
pub struct Rcu<T> {
    value: Atomic<*mut T>,
    _owns: PhantomData<KBox<T>>,
}

// SAFETY: Readers share the value between tasks, and `replace` moves it between them.
unsafe impl<T: Send + Sync> Sync for Rcu<T> {}

impl<T> Rcu<T> {
    /// Makes an empty one.
    pub const fn new() -> Self {
        Self {
            value: Atomic::new(ptr::null_mut()),
            _owns: PhantomData,
        }
    }

    /// Lends the current value to `f`, which must not sleep. Any context.
    #[inline]
    pub fn read<R>(&self, f: impl FnOnce(Option<&T>) -> R) -> R {
        let _rcu = rcu::read_lock();
        // SAFETY: By the type invariant the value stays until the read lock is dropped, and `f`
        // cannot keep the reference.
        f(unsafe { self.value.load(Acquire).as_ref() })
    }

    /// Publishes `new` and returns the old value, once no reader has it.
    ///
    /// Sleeps for an expedited grace period if there was an old value.
    pub fn replace(&self, new: Option<KBox<T>>) -> Option<KBox<T>> {
        let new = new.map_or(ptr::null_mut(), KBox::into_raw);
        let old = self.value.xchg(new, Full);
        if old.is_null() {
            return None;
        }
        // SAFETY: It only needs to be able to sleep.
        unsafe { sys::synchronize_rcu_expedited() };
        // SAFETY: `old` is a leaked box that only this call took out, and its readers are gone.
        Some(unsafe { KBox::from_raw(old) })
    }
}

impl<T> Default for Rcu<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for Rcu<T> {
    fn drop(&mut self) {
        let value = *self.value.get_mut();
        if !value.is_null() {
            // SAFETY: It is a leaked box, and a reader would still be borrowing `self`.
            drop(unsafe { KBox::from_raw(value) });
        }
    }
}
