// SPDX-License-Identifier: GPL-2.0

//! The one operation on atomics that the `kernel` crate lacks.

use kernel::sync::atomic::{Atomic, Full, Relaxed};

/// Makes `atomic` at least `value`. Returns whether that changed it, which is fully ordered.
#[inline]
pub fn raise(atomic: &Atomic<u64>, value: u64) -> bool {
    let mut seen = atomic.load(Relaxed);
    while seen < value {
        match atomic.cmpxchg(seen, value, Full) {
            Ok(_) => return true,
            Err(now) => seen = now,
        }
    }
    false
}
