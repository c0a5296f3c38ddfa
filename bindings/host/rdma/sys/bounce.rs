// SPDX-License-Identifier: GPL-2.0

//! Bounce buffers, placed as swiotlb places them for a device that asks for no alignment.

use super::state;
use kernel::{page::PAGE_SIZE, sched};
use std::collections::BTreeMap;

pub(super) const LONGEST: usize = 256 << 10;
/// A buffer of less than a page begins at any multiple of this.
const SLOT: usize = 2048;

struct Buffer {
    original: *mut u8,
    len: usize,
    memory: Vec<u8>,
    /// Where in `memory` the copy is.
    start: usize,
}

state!(fn buffers() -> BTreeMap<u64, Buffer>);

/// Copies `len` bytes at `address` to a new buffer, and returns the address of that.
///
/// # Safety
///
/// They must be readable.
pub(super) unsafe fn take(address: u64, len: u32) -> u64 {
    let (original, len) = (address as *mut u8, len as usize);
    assert!(len <= LONGEST, "a mapping is too long for a bounce buffer");
    let mut memory = vec![0; len + PAGE_SIZE + SLOT];
    let askew = len < PAGE_SIZE && sched::one_in(2);
    let start = memory.as_ptr().align_offset(PAGE_SIZE) + usize::from(askew) * SLOT;
    let copy = memory.as_mut_ptr().wrapping_add(start);
    // SAFETY: The caller vouches for the original, and the new memory has room.
    unsafe { copy.copy_from(original, len) };
    let buffer = Buffer {
        original,
        len,
        memory,
        start,
    };
    buffers(|all| all.insert(copy as u64, buffer));
    copy as u64
}

/// Frees the buffer at `address`, and first copies it back if it may have been `written`.
///
/// # Safety
///
/// Its original must then be writable.
pub(super) unsafe fn give_back(address: u64, written: bool) {
    let buffer = buffers(|all| all.remove(&address)).expect("a bounce buffer");
    if written {
        let copy = &buffer.memory[buffer.start..][..buffer.len];
        // SAFETY: By the caller's promise.
        unsafe { buffer.original.copy_from(copy.as_ptr(), copy.len()) };
    }
}
