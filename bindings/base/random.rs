// SPDX-License-Identifier: GPL-2.0

//! The kernel's random numbers.

use kernel::error::{to_result, Result};

use crate::sys;

/// Fills `bytes` with random data. Any context.
#[inline]
pub fn fill(bytes: &mut [u8]) {
    // SAFETY: `bytes` is writable for its length.
    unsafe { sys::get_random_bytes(bytes.as_mut_ptr().cast(), bytes.len()) }
}

/// The same, with data that no other boot repeats. Sleeps until the generator has been seeded.
#[inline]
pub fn fill_seeded(bytes: &mut [u8]) -> Result {
    // SAFETY: It has no requirements.
    to_result(unsafe { sys::wait_for_random_bytes() }).map(|()| fill(bytes))
}

/// Returns a random number. Any context.
#[inline]
pub fn u32() -> u32 {
    // SAFETY: It has no requirements.
    unsafe { sys::get_random_u32() }
}
