// SPDX-License-Identifier: GPL-2.0

//! Memory that stays mapped for an adapter.

use crate::{direction::Direction, domain::ProtectionDomain, strict::Bounce, sys};
use base::pages::Pages;
use core::ops::Range;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

/// Buffers begin this far apart, so that no two share a cache line.
const ALIGNMENT: usize = 128;

/// Zeroed, contiguous memory that is mapped for as long as its [`ProtectionDomain`] lives.
///
/// The adapter may be using it at any time, so it is read and written only by copying.
///
/// # Invariants
///
/// `offset + len` is within `pages`, and the domain maps the byte at `offset` to `address`: that
/// of the copy in `bounce`, which is as long, if there is one.
#[derive(Clone)]
pub struct DmaBuffer {
    domain: u64,
    pages: Arc<Pages>,
    /// In tests, what the adapter gets in place of `pages`.
    bounce: Option<Bounce>,
    offset: usize,
    len: usize,
    address: u64,
    pub(crate) direction: Direction,
}

/// A part of a [`DmaBuffer`].
///
/// # Invariants
///
/// `start + len` is within the buffer.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(crate) buffer: &'a DmaBuffer,
    start: usize,
    pub(crate) len: usize,
}

impl DmaBuffer {
    /// A buffer that has its pages to itself. Sleeps.
    pub fn new(domain: &ProtectionDomain, len: usize, direction: Direction) -> Result<Self> {
        if len == 0 || u32::try_from(len).is_err() {
            return Err(EINVAL);
        }
        let pages = Pages::new(len)?;
        let bounce = Bounce::new(len)?;
        let address = match &bounce {
            None => domain.map(&pages, direction)?,
            Some(bounce) => {
                // An inline send points to the original, so the domain must keep that too.
                domain.map(&pages, Direction::Outgoing)?;
                domain.map(bounce.copy(), direction)?
            }
        };
        Ok(Self {
            domain: domain.serial,
            address,
            pages,
            bounce,
            offset: 0,
            len,
            direction,
        })
    }

    /// `count` buffers of `len` bytes each; small ones share pages. Sleeps.
    pub fn many(
        domain: &ProtectionDomain,
        count: usize,
        len: usize,
        direction: Direction,
    ) -> Result<KVVec<Self>> {
        let stride = len.checked_next_multiple_of(ALIGNMENT).ok_or(EINVAL)?;
        let per_block = PAGE_SIZE.checked_div(stride).ok_or(EINVAL)?.max(1);
        let mut buffers = KVVec::with_capacity(count, GFP_KERNEL)?;
        while buffers.len() < count {
            let block = Self::new(domain, per_block * stride, direction)?;
            for offset in (0..per_block.min(count - buffers.len())).map(|n| n * stride) {
                let buffer = Self {
                    offset,
                    len,
                    address: block.address + offset as u64,
                    ..block.clone()
                };
                buffers.push(buffer, GFP_KERNEL)?;
            }
        }
        Ok(buffers)
    }

    /// Unmaps a buffer that has its pages to itself.
    ///
    /// # Safety
    ///
    /// It must be `domain`'s, and have no clone. No region or work request may name it any more.
    pub(crate) unsafe fn free(self, domain: &ProtectionDomain) {
        for pages in [Some(&self.pages), self.bounce.as_ref().map(Bounce::copy)]
            .into_iter()
            .flatten()
        {
            // SAFETY: By the caller's promise.
            unsafe { domain.unmap(pages) };
        }
    }

    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Fails with `EXDEV` unless it was made in `domain`.
    #[inline(always)]
    pub fn check_domain(&self, domain: &ProtectionDomain) -> Result {
        domain.check(self.domain)
    }

    /// All of it.
    #[inline]
    pub fn whole(&self) -> Span<'_> {
        Span {
            buffer: self,
            start: 0,
            len: self.len,
        }
    }

    /// The bytes in `range`.
    #[inline]
    pub fn span(&self, range: Range<usize>) -> Result<Span<'_>> {
        if range.start > range.end || range.end > self.len {
            return Err(ERANGE);
        }
        Ok(Span {
            buffer: self,
            start: range.start,
            len: range.end - range.start,
        })
    }

    /// `len` bytes from `start` on.
    #[inline]
    pub fn at(&self, start: usize, len: usize) -> Result<Span<'_>> {
        self.span(start..start.saturating_add(len))
    }
}

impl<'a> Span<'a> {
    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The pages that it lies in, and its offset there.
    #[inline]
    pub fn pages(&self) -> (&'a Arc<Pages>, usize) {
        (&self.buffer.pages, self.buffer.offset + self.start)
    }

    /// Copies from its start. What an adapter wrote shows only after [`Span::sync_for_cpu`].
    #[inline(always)]
    pub fn read(&self, bytes: &mut [u8]) -> Result {
        let (pages, offset) = self.pages();
        match bytes.len() <= self.len {
            true => pages.read(offset, bytes),
            false => Err(ERANGE),
        }
    }

    /// Copies to its start. Posting a span makes it visible to the adapter.
    #[inline(always)]
    pub fn write(&self, bytes: &[u8]) -> Result {
        let (pages, offset) = self.pages();
        match bytes.len() <= self.len {
            true => pages.write(offset, bytes),
            false => Err(ERANGE),
        }
    }

    /// Copies all of `source` to its start.
    #[inline]
    pub fn copy_from(&self, source: Span<'_>) -> Result {
        let ((pages, offset), (from, at)) = (self.pages(), source.pages());
        match source.len <= self.len {
            true => pages.copy_from(offset, from, at, source.len),
            false => Err(ERANGE),
        }
    }

    /// Makes what the adapter has written here visible to the CPU. Any context.
    ///
    /// The adapter must not write here again before [`Span::sync_for_device`].
    #[inline(always)]
    pub fn sync_for_cpu(&self, domain: &ProtectionDomain) -> Result {
        self.buffer.check_domain(domain)?;
        let direction = self.buffer.direction.raw();
        // SAFETY: By the invariants the range is within a mapping of `domain`, made that way.
        unsafe {
            sys::ib_dma_sync_single_for_cpu(domain.device(), self.address(), self.len, direction)
        };
        if let Some(bounce) = &self.buffer.bounce {
            let (pages, at) = self.pages();
            bounce.to_cpu(pages, at..at + self.len, self.buffer.direction)?;
        }
        Ok(())
    }

    /// Hands it back to the adapter after the CPU has used it. Any context.
    #[inline(always)]
    pub fn sync_for_device(&self, domain: &ProtectionDomain) -> Result {
        self.buffer.check_domain(domain)?;
        if let Some(bounce) = &self.buffer.bounce {
            let (pages, at) = self.pages();
            bounce.to_adapter(pages, at..at + self.len, self.buffer.direction)?;
        }
        let direction = self.buffer.direction.raw();
        // SAFETY: By the invariants the range is within a mapping of `domain`, made that way.
        unsafe {
            sys::ib_dma_sync_single_for_device(domain.device(), self.address(), self.len, direction)
        };
        Ok(())
    }

    /// Where the adapter finds it.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.buffer.address + self.start as u64
    }

    /// Where the CPU finds it.
    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        let (pages, offset) = self.pages();
        pages.as_ptr().wrapping_add(offset)
    }
}
