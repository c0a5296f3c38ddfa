// SPDX-License-Identifier: GPL-2.0

//! The kernel's random numbers. Any context.

use crate::sys;

/// Fills `bytes` with random data.
#[inline]
pub fn fill(bytes: &mut [u8]) {
    // SAFETY: `bytes` is writable for its length.
    unsafe { sys::get_random_bytes(bytes.as_mut_ptr().cast(), bytes.len()) }
}

/// Returns a random number.
#[inline]
pub fn u32() -> u32 {
    // SAFETY: It has no requirements.
    unsafe { sys::get_random_u32() }
}
