// SPDX-License-Identifier: GPL-2.0

//! Memory lent for one transfer, by an owner that the transport need not know.

use core::{marker::PhantomData, mem::ManuallyDrop, ops::Range, ptr::NonNull};

use kernel::{prelude::*, sync::Arc};

use crate::pages::{self, Pages};

/// A physically contiguous piece of a [`Payload`].
#[derive(Clone, Copy)]
pub struct Segment {
    /// Its address in the linear map.
    pub address: *mut u8,
    /// Its length in bytes.
    pub len: usize,
}

/// A [`Payload`] as a run of pages, of which it fills all but the first and the last.
#[derive(Clone, Copy)]
pub struct PageList {
    /// An array with as many pages as the payload touches.
    pub pages: *const *mut kernel::bindings::page,
    /// Where the payload begins in the first.
    pub offset: usize,
}

/// An owner of memory, such as a block request, that can become a [`Payload`].
///
/// # Safety
///
/// From [`into_raw`](Self::into_raw) until [`complete`](Self::complete), in any task:
///
/// - [`segments`](Self::segments) must yield the same segments each time, and their lengths must
///   add up to what [`len`](Self::len) returned, unless that was zero.
/// - Each must be in the linear map and readable, and writable too if
///   [`is_writable`](Self::is_writable) said so. No Rust reference may point into it.
/// - A [`page_list`](Self::page_list) must describe the same bytes, and its array must not change.
#[expect(clippy::len_without_is_empty, reason = "only `Payload` calls it")]
pub unsafe trait Lender: Send + 'static {
    /// Gives up ownership until [`Self::complete`].
    fn into_raw(self) -> NonNull<()>;

    /// Returns the number of bytes lent.
    fn len(&self) -> usize;

    /// Returns whether the borrower may write them.
    fn is_writable(&self) -> bool;

    /// Calls `f` with each segment, in order.
    ///
    /// # Safety
    ///
    /// `raw` must be from [`Self::into_raw`] and not yet completed.
    unsafe fn segments(raw: NonNull<()>, f: &mut dyn FnMut(Segment));

    /// Returns the memory's pages, if the owner has them in an array. That is quicker to map.
    ///
    /// # Safety
    ///
    /// As for [`Self::segments`].
    unsafe fn page_list(_raw: NonNull<()>) -> Option<PageList> {
        None
    }

    /// Takes the memory back.
    ///
    /// # Safety
    ///
    /// `raw` must be from [`Self::into_raw`], and must not be used again.
    unsafe fn complete(raw: NonNull<()>, result: Result);
}

/// An owner of [`Pages`] that can become a [`Payload`].
pub trait PagesOwner: Send + Sync + 'static {
    /// Returns the pages to lend, or `None` for a transfer without data. Called once.
    fn pages(&self) -> Option<&Pages>;

    /// Returns how many bytes from their start are lent at most. Called once.
    fn most(&self) -> usize {
        usize::MAX
    }

    /// Takes the outcome, in the context of [`Payload::complete`]. The payload's reference to the
    /// owner is dropped right after, in that same context.
    fn completed(&self, result: Result);
}

/// Yields the segments of a [`Lender`].
type SegmentsFn = unsafe fn(NonNull<()>, &mut dyn FnMut(Segment));

struct Vtable {
    /// `None` for pages, which `Payload::contiguous` describes.
    segments: Option<SegmentsFn>,
    page_list: unsafe fn(NonNull<()>) -> Option<PageList>,
    complete: unsafe fn(NonNull<()>, Result),
    writable: bool,
}

struct Vtables<T>(PhantomData<T>);

impl<L: Lender> Vtables<L> {
    const READ_ONLY: Vtable = Vtable {
        segments: Some(L::segments),
        page_list: L::page_list,
        complete: L::complete,
        writable: false,
    };
    const WRITABLE: Vtable = Vtable {
        writable: true,
        ..Self::READ_ONLY
    };
}

impl<O: PagesOwner> Vtables<O> {
    const PAGES: Vtable = Vtable {
        segments: None,
        page_list: |_| None,
        complete: |raw, result| {
            // SAFETY: `from_pages` leaked this reference, and a payload completes once.
            unsafe { Arc::from_raw(raw.cast::<O>().as_ptr()) }.completed(result)
        },
        writable: true,
    };
}

/// Memory lent for one transfer. Dropping it completes it with `EIO`.
///
/// # Invariants
///
/// `raw` belongs to `vtable` and is not completed. The segments, or else the `len` bytes at
/// `contiguous`, are as [`Lender`] requires.
pub struct Payload {
    raw: NonNull<()>,
    vtable: &'static Vtable,
    len: usize,
    contiguous: *mut u8,
}

// SAFETY: It stands for a `Lender` or an `Arc<impl PagesOwner>`, and both are `Send`.
unsafe impl Send for Payload {}

impl Payload {
    /// Borrows the memory of `lender`.
    #[inline]
    pub fn new<L: Lender>(lender: L) -> Self {
        // INVARIANT: By the requirements of `Lender`.
        Self {
            vtable: if lender.is_writable() {
                &Vtables::<L>::WRITABLE
            } else {
                &Vtables::<L>::READ_ONLY
            },
            len: lender.len(),
            contiguous: core::ptr::null_mut(),
            raw: lender.into_raw(),
        }
    }

    /// Borrows the pages of `owner`, for reading and writing.
    pub fn from_pages<O: PagesOwner>(owner: Arc<O>) -> Self {
        let (contiguous, len) = owner.pages().map_or((core::ptr::null_mut(), 0), |pages| {
            (pages.as_ptr(), pages.len().min(owner.most()))
        });
        // SAFETY: An `Arc` is never null.
        let raw = unsafe { NonNull::new_unchecked(Arc::into_raw(owner).cast_mut()) };
        // INVARIANT: The pages were borrowed from `*owner`, which stays shared and in place for
        // as long as the leaked reference exists, so that borrow could have lasted as long.
        Self {
            raw: raw.cast(),
            vtable: &Vtables::<O>::PAGES,
            len,
            contiguous,
        }
    }

    /// Returns the number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the transfer has no data.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns whether the memory may be written.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.vtable.writable
    }

    /// Returns what [`Lender::into_raw`] gave, so that a lender can recognise its own payload.
    #[inline]
    pub fn raw(&self) -> NonNull<()> {
        self.raw
    }

    /// Calls `f` with each segment, in order. Their lengths add up to [`Self::len`].
    #[inline]
    pub fn segments(&self, f: &mut dyn FnMut(Segment)) {
        match self.vtable.segments {
            _ if self.is_empty() => {}
            // SAFETY: By the type invariant.
            Some(segments) => unsafe { segments(self.raw, f) },
            None => f(Segment {
                address: self.contiguous,
                len: self.len,
            }),
        }
    }

    /// Like [`Self::segments`], for what lies within `part`.
    pub fn segments_in(&self, part: Range<usize>, f: &mut dyn FnMut(Segment)) {
        let mut at = 0;
        self.segments(&mut |Segment { address, len }| {
            let (start, end) = (part.start.max(at), part.end.min(at + len));
            if start < end {
                let (address, len) = (address.wrapping_add(start - at), end - start);
                f(Segment { address, len });
            }
            at += len;
        });
    }

    /// Returns the same bytes as pages, if the lender has them so. The payload keeps the array.
    #[inline]
    pub fn page_list(&self) -> Option<PageList> {
        // SAFETY: By the type invariant.
        unsafe { (self.vtable.page_list)(self.raw) }
    }

    /// Copies the whole payload to `offset` in `dst`. `EINVAL` if it does not fit.
    #[inline]
    pub fn copy_to(&self, dst: &Pages, offset: usize) -> Result {
        let mut next = dst.range(offset, self.len)?;
        self.segments(&mut |segment| {
            // SAFETY: The segments are readable and add up to the range that was checked.
            unsafe { pages::copy(next, segment.address, segment.len) };
            next = next.wrapping_add(segment.len);
        });
        Ok(())
    }

    /// Copies the whole payload across `dst`, filling each in turn. `EINVAL` if it does not fit.
    #[inline]
    pub fn copy_across<'a>(&self, mut dst: impl Iterator<Item = &'a Pages>) -> Result {
        let (mut next, mut room, mut result) = (core::ptr::null_mut(), 0, Ok(()));
        self.segments(&mut |Segment {
                                mut address,
                                mut len,
                            }| {
            while len != 0 {
                if room == 0 {
                    let Some(pages) = dst.next() else {
                        result = Err(EINVAL);
                        return;
                    };
                    (next, room) = (pages.as_ptr(), pages.len());
                }
                let part = len.min(room);
                // SAFETY: That much is left of the segment, which is readable, and of pages that
                // are borrowed for the whole call.
                unsafe { pages::copy(next, address, part) };
                (next, room) = (next.wrapping_add(part), room - part);
                (address, len) = (address.wrapping_add(part), len - part);
            }
        });
        result
    }

    /// Fills the whole payload from `offset` in `src`.
    ///
    /// `EINVAL` if `src` is too short, `EPERM` unless the payload [is writable](Self::is_writable).
    #[inline]
    pub fn copy_from(&mut self, src: &Pages, offset: usize) -> Result {
        if !self.is_writable() {
            return Err(EPERM);
        }
        let mut next = src.range(offset, self.len)?;
        self.segments(&mut |segment| {
            // SAFETY: The segments are writable and add up to the range that was checked.
            unsafe { pages::copy(segment.address, next, segment.len) };
            next = next.wrapping_add(segment.len);
        });
        Ok(())
    }

    /// Like [`Self::copy_to`], for what lies within `part`.
    pub fn copy_part_to(&self, part: Range<usize>, dst: &Pages, offset: usize) -> Result {
        let mut next = dst.range(offset, part.len())?;
        self.segments_in(part, &mut |segment| {
            // SAFETY: The segments are readable, and no longer than the range that was checked.
            unsafe { pages::copy(next, segment.address, segment.len) };
            next = next.wrapping_add(segment.len);
        });
        Ok(())
    }

    /// Like [`Self::copy_from`], for what lies within `part`.
    pub fn copy_part_from(&mut self, part: Range<usize>, src: &Pages, offset: usize) -> Result {
        if !self.is_writable() {
            return Err(EPERM);
        }
        let mut next = src.range(offset, part.len())?;
        self.segments_in(part, &mut |segment| {
            // SAFETY: The segments are writable, and no longer than the range that was checked.
            unsafe { pages::copy(segment.address, next, segment.len) };
            next = next.wrapping_add(segment.len);
        });
        Ok(())
    }

    /// Gives the memory back with the transfer's outcome.
    ///
    /// This runs the owner's code: hold no lock, and do not call it in hard IRQ context.
    #[inline]
    pub fn complete(self, result: Result) {
        let this = ManuallyDrop::new(self);
        // SAFETY: By the type invariant, and `drop` will not complete it again.
        unsafe { (this.vtable.complete)(this.raw, result) }
    }
}

impl Drop for Payload {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the type invariant, and this is the last use.
        unsafe { (self.vtable.complete)(self.raw, Err(EIO)) }
    }
}
