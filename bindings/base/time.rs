// SPDX-License-Identifier: GPL-2.0

//! Clocks as plain numbers, for protocol logic that takes time as an argument. Any context.

use crate::sys;

const NS_PER_MS: u64 = 1_000_000;

/// Returns the monotonic time in nanoseconds.
#[inline]
pub fn now_ns() -> u64 {
    // SAFETY: It has no requirements outside NMI context.
    unsafe { sys::ktime_get() as u64 }
}

/// Returns the monotonic time in milliseconds.
#[inline]
pub fn now_ms() -> u64 {
    now_ns() / NS_PER_MS
}

/// Returns milliseconds that advance with the timer's tick, and cost almost nothing to read.
///
/// They are never zero, and compare only with each other.
#[inline]
pub fn coarse_ms() -> u64 {
    // SAFETY: It only reads a counter.
    unsafe { sys::coarse_ms() }
}

/// Returns the milliseconds since 1970, by a clock that can be set.
#[inline]
pub fn wall_ms() -> u64 {
    // SAFETY: It has no requirements outside NMI context.
    unsafe { sys::ktime_get_real() as u64 / NS_PER_MS }
}
