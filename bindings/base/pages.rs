// SPDX-License-Identifier: GPL-2.0

//! Memory that devices and peers may write at any time.

use core::ptr::NonNull;

use kernel::{prelude::*, sync::Arc};

use crate::sys;

/// Returns the size of the memory that the kernel manages.
pub fn total_bytes() -> u64 {
    let mut info = sys::sysinfo::default();
    // SAFETY: The call only fills in `info`.
    unsafe { sys::si_meminfo(&mut info) };
    (info.totalram as u64).saturating_mul(info.mem_unit.into())
}

/// Physically contiguous, page-aligned memory in the linear map.
///
/// The contents can change at any time, so they are only ever copied, never lent. It can be
/// dropped in any context.
///
/// # Invariants
///
/// `start` is from `alloc_pages_exact(len)`, and no reference points into the allocation.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: Pages belong to no task.
unsafe impl Send for Pages {}
// SAFETY: The contents are accessed only by `copy`, which tolerates concurrent writers.
unsafe impl Sync for Pages {}

#[expect(clippy::len_without_is_empty, reason = "it is never empty")]
impl Pages {
    /// Allocates `len` zeroed bytes; `len` must not be 0. Sleeps.
    ///
    /// A peer may have chosen `len`, so failure logs nothing and kills no process.
    pub fn new(len: usize) -> Result<Arc<Self>> {
        if len == 0 {
            return Err(EINVAL);
        }
        // SAFETY: Any size but 0 is allowed.
        let start = unsafe { sys::alloc_zeroed_pages_exact(len) };
        let start = NonNull::new(start.cast()).ok_or(ENOMEM)?;
        // INVARIANT: It was just allocated.
        Ok(Arc::new(Self { start, len }, GFP_KERNEL)?)
    }

    /// Returns the length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the address of the first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Returns the address of `len` bytes at `offset`, or `EINVAL` if they do not all exist.
    #[inline]
    pub(crate) fn range(&self, offset: usize, len: usize) -> Result<*mut u8> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(self.as_ptr().wrapping_add(offset)),
            _ => Err(EINVAL),
        }
    }

    /// Fills `dst` from `offset`. A range past the end gives `EINVAL`.
    #[inline]
    pub fn read(&self, offset: usize, dst: &mut [u8]) -> Result {
        let src = self.range(offset, dst.len())?;
        // SAFETY: Both are valid for the length, and no reference points into `self`.
        unsafe { copy_disjoint(dst.as_mut_ptr(), src, dst.len()) };
        Ok(())
    }

    /// Copies `src` to `offset`. A range past the end gives `EINVAL`.
    #[inline]
    pub fn write(&self, offset: usize, src: &[u8]) -> Result {
        let dst = self.range(offset, src.len())?;
        // SAFETY: Both are valid for the length, and no reference points into `self`.
        unsafe { copy_disjoint(dst, src.as_ptr(), src.len()) };
        Ok(())
    }

    /// Copies `len` bytes of `src` to `offset`. A range past either end gives `EINVAL`.
    #[inline]
    pub fn copy_from(&self, offset: usize, src: &Self, src_offset: usize, len: usize) -> Result {
        let dst = self.range(offset, len)?;
        let src = src.range(src_offset, len)?;
        // SAFETY: Both were just found valid for the length.
        unsafe { copy(dst, src, len) };
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: By the type invariant these are the address and size of our allocation.
        unsafe { sys::free_pages_exact(self.as_ptr().cast(), self.len) };
    }
}

/// Copies bytes that something else may be writing. The copy may then be torn, but is stable.
///
/// # Safety
///
/// `src` must be readable and `dst` writable for `len` bytes, and they must not overlap.
#[inline(always)]
unsafe fn copy_disjoint(dst: *mut u8, src: *const u8, len: usize) {
    // SAFETY: By this function's requirements.
    unsafe { sys::memcpy(dst.cast(), src.cast(), len) };
    // The compiler knows `memcpy`, and could serve later reads of `dst` from `src`, after they
    // were checked. It must assume that this changed `dst`.
    //
    // SAFETY: It is only a comment.
    unsafe { core::arch::asm!("/* {0} */", in(reg) dst, options(nostack, preserves_flags)) };
}

/// Like [`copy_disjoint`], but the ranges may overlap.
///
/// # Safety
///
/// `src` must be readable and `dst` writable for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn copy(dst: *mut u8, src: *const u8, len: usize) {
    if dst.addr().abs_diff(src.addr()) >= len {
        // SAFETY: By this function's requirements, and they do not overlap.
        unsafe { copy_disjoint(dst, src, len) };
    } else {
        // SAFETY: By this function's requirements.
        unsafe { sys::memmove(dst.cast(), src.cast(), len) };
    }
}
