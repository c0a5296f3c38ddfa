// SPDX-License-Identifier: GPL-2.0

//! Parts of an RPC's buffers that are lent out, as payloads.

use crate::sys;
use base::payload::{Lender, PageList, Payload, Segment};
use core::{
    cell::UnsafeCell,
    ops::Range,
    ptr::{self, NonNull},
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full, Relaxed},
};

/// The most loans that one call can make.
pub const MAX_LOANS: usize = 24;

/// In [`Loans::out`]: the RPC's task waits for the last loan.
const AWAITED: u32 = 1 << 31;

/// `len` bytes at `start`: an address if there are no `pages`, or else an offset into them.
#[derive(Clone, Copy)]
struct Record {
    out: *const Atomic<u32>,
    pages: *const *mut sys::page,
    start: *mut u8,
    len: usize,
}

/// The loans of one slot.
///
/// # Invariants
///
/// A record is written only while no loan refers to it.
pub(crate) struct Loans {
    /// How many have not come back.
    out: Atomic<u32>,
    records: [UnsafeCell<Record>; MAX_LOANS],
}

impl Loans {
    pub(crate) fn new() -> Self {
        let unused = Record {
            out: ptr::null(),
            pages: ptr::null(),
            start: ptr::null_mut(),
            len: 0,
        };
        Self {
            out: Atomic::new(0),
            records: core::array::from_fn(|_| UnsafeCell::new(unused)),
        }
    }

    #[inline]
    pub(crate) fn are_back(&self) -> bool {
        self.out.load(Acquire) == 0
    }

    /// Lends `range` of `buffer`, which must lie within its head, its pages or its tail.
    ///
    /// # Safety
    ///
    /// No loan may have used record `index` since all were back. The memory of `buffer`, and
    /// `self`, must stay until [`Loans::recall`] has returned.
    #[inline(always)]
    pub(crate) unsafe fn lend(
        &self,
        index: usize,
        buffer: &sys::xdr_buf,
        range: Range<usize>,
        writable: bool,
    ) -> Result<Payload> {
        let cell = self.records.get(index).ok_or(E2BIG)?;
        let ([head], [tail]) = (&buffer.head, &buffer.tail);
        let pages_end = head.iov_len + buffer.page_len as usize;
        let (pages, base, part) = if range.start < head.iov_len {
            (ptr::null(), head.iov_base, 0..head.iov_len)
        } else if range.start < pages_end {
            let base = ptr::without_provenance_mut(buffer.page_base as usize);
            (buffer.pages.cast_const(), base, head.iov_len..pages_end)
        } else {
            let part = pages_end..pages_end + tail.iov_len;
            (ptr::null(), tail.iov_base, part)
        };
        if range.start >= range.end || range.end > part.end {
            return Err(EINVAL);
        }
        let record = Record {
            out: &self.out,
            pages,
            start: base.cast::<u8>().wrapping_add(range.start - part.start),
            len: range.end - range.start,
        };
        // SAFETY: By the caller's promise nothing refers to it.
        unsafe { cell.get().write(record) };
        self.out.add(1, Relaxed);
        Ok(Payload::new(Loan {
            record: NonNull::from(cell).cast(),
            len: record.len,
            writable,
        }))
    }

    /// Sleeps until all are back, after having `ask` for them. Only for the RPC's task.
    #[inline]
    pub(crate) fn recall(&self, ask: impl FnOnce()) {
        if self.are_back() {
            return;
        }
        self.out.fetch_add(AWAITED, Full);
        ask();
        // SAFETY: The word is live, and the helper reads it atomically.
        unsafe { sys::rpc_wait_for_value(self.out.as_ptr(), AWAITED) };
        self.out.fetch_sub(AWAITED, Full);
    }
}

/// # Invariants
///
/// `record` is counted in its `out`, and describes `len` bytes that stay while it is.
struct Loan {
    record: NonNull<Record>,
    len: usize,
    writable: bool,
}

// SAFETY: The record does not change, and its count is atomic.
unsafe impl Send for Loan {}

// SAFETY: The record is constant until `complete`. Heads and tails are from `kmalloc` or within a
// page, and a 64-bit kernel has every page in its linear map. They are only ever copied by Rust.
unsafe impl Lender for Loan {
    fn into_raw(self) -> NonNull<()> {
        self.record.cast()
    }

    fn len(&self) -> usize {
        self.len
    }

    fn is_writable(&self) -> bool {
        self.writable
    }

    unsafe fn segments(raw: NonNull<()>, f: &mut dyn FnMut(Segment)) {
        // SAFETY: By the type invariant.
        let record = unsafe { raw.cast::<Record>().read() };
        if record.pages.is_null() {
            return f(Segment {
                address: record.start,
                len: record.len,
            });
        }
        let (mut at, end) = (record.start.addr(), record.start.addr() + record.len);
        while at < end {
            // SAFETY: The range is within the buffer's pages, none of which is missing.
            let page = unsafe { sys::rpc_page_address(*record.pages.add(at / PAGE_SIZE)) };
            let len = (PAGE_SIZE - at % PAGE_SIZE).min(end - at);
            let address = page.cast::<u8>().wrapping_add(at % PAGE_SIZE);
            f(Segment { address, len });
            at += len;
        }
    }

    unsafe fn page_list(raw: NonNull<()>) -> Option<PageList> {
        // SAFETY: By the type invariant.
        let Record { pages, start, .. } = unsafe { raw.cast::<Record>().read() };
        (!pages.is_null()).then(|| PageList {
            pages: pages.wrapping_add(start.addr() / PAGE_SIZE),
            offset: start.addr() % PAGE_SIZE,
        })
    }

    unsafe fn complete(raw: NonNull<()>, _result: Result) {
        // SAFETY: By the type invariant.
        let out = unsafe { raw.cast::<Record>().read() }.out;
        // SAFETY: The slot stays at least until this has taken effect.
        if unsafe { &*out }.fetch_sub(1, Full) == AWAITED + 1 {
            // SAFETY: It uses the address only as a key, and the barrier that it needs has passed.
            unsafe { sys::wake_up_var(out.cast_mut().cast()) };
        }
    }
}
