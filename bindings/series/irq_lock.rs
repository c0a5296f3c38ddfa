// SPDX-License-Identifier: GPL-2.0

//! A spinlock that keeps interrupts off, for a `kernel` crate that has none.
//!
//! Guards can be dropped in any order, so none can hold the flags to restore. Each CPU counts its
//! guards instead, and the last to go restores the flags that the first has saved.

use crate::sys;
use kernel::{
    ffi::c_char,
    sync::{
        atomic::{Atomic, Relaxed},
        lock::{Backend, Guard, Lock},
    },
};

/// A spinlock that interrupt handlers may take too.
pub type SpinLockIrq<T> = Lock<T, IrqBackend>;
/// Its guard.
pub type SpinLockIrqGuard<'a, T> = Guard<'a, T, IrqBackend>;

/// The backend of [`SpinLockIrq`].
pub struct IrqBackend;

/// This CPU's count of guards, and the flags of the first.
///
/// With `PREEMPT_RT` a holder can be preempted, and the two mean nothing. Both ways to unlock then
/// do the same.
#[inline]
fn nesting() -> &'static [Atomic<usize>; 2] {
    // SAFETY: These are two words that live as long as this module, and are used only here.
    unsafe { &*sys::lock_nesting().cast() }
}

#[inline]
fn enter(flags: usize) {
    let [count, first] = nesting();
    let before = count.load(Relaxed);
    count.store(before.wrapping_add(1), Relaxed);
    if before == 0 {
        first.store(flags, Relaxed);
    }
}

// SAFETY: The C spinlock gives mutual exclusion, and `relock` is the default, which calls `lock`.
unsafe impl Backend for IrqBackend {
    type State = sys::spinlock_t;
    type GuardState = ();

    #[inline]
    unsafe fn init(lock: *mut Self::State, name: *const c_char, key: *mut sys::lock_class_key) {
        // SAFETY: The caller gives a lock to write, and a name and a key that last.
        unsafe { sys::__spin_lock_init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) {
        let mut flags = 0;
        // SAFETY: The caller gives a lock that is initialised.
        unsafe { sys::lock_saving_irqs(lock, &mut flags) };
        enter(flags);
    }

    #[inline]
    unsafe fn try_lock(lock: *mut Self::State) -> Option<()> {
        let mut flags = 0;
        // SAFETY: As above.
        unsafe { sys::try_lock_saving_irqs(lock, &mut flags) }.then(|| enter(flags))
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, (): &()) {
        let [count, first] = nesting();
        let left = count.load(Relaxed).wrapping_sub(1);
        count.store(left, Relaxed);
        match left {
            // SAFETY: The caller holds the lock, and this CPU has no other guard.
            0 => unsafe { sys::unlock_restoring_irqs(lock, first.load(Relaxed)) },
            // SAFETY: The caller holds the lock.
            _ => unsafe { sys::spin_unlock(lock) },
        }
    }

    #[inline]
    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: The caller gives a lock that is initialised.
        unsafe { sys::spin_assert_is_held(lock) }
    }
}
