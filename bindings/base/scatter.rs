// SPDX-License-Identifier: GPL-2.0

//! A buffer that need not be contiguous.

use core::ops::Range;

use kernel::{prelude::*, sync::Arc};

use crate::pages::Pages;

/// The most pieces in a [`Scatter`].
pub const MAX_PIECES: usize = 32;

/// [`Pages`] of one length, taken as one buffer. It can be dropped in any context.
pub struct Scatter {
    pieces: KVec<Arc<Pages>>,
    piece_len: usize,
    size: usize,
}

impl Scatter {
    /// Joins `pieces`. `EINVAL` unless there are 1 to [`MAX_PIECES`], all of one length. Sleeps.
    pub fn new<'a>(pieces: impl Iterator<Item = &'a Arc<Pages>>) -> Result<Arc<Self>> {
        let mut all = KVec::new();
        for piece in pieces {
            all.push(piece.clone(), GFP_KERNEL)?;
        }
        let piece_len = all.first().ok_or(EINVAL)?.len();
        if all.len() > MAX_PIECES || all.iter().any(|piece| piece.len() != piece_len) {
            return Err(EINVAL);
        }
        let this = Self {
            size: all.len() * piece_len,
            pieces: all,
            piece_len,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Calls `f` for each part of `range`, with its piece, that piece's number, and its place
    /// there. A range past the end gives `EINVAL` before any call.
    #[inline(always)]
    pub fn each_part(
        &self,
        range: Range<usize>,
        mut f: impl FnMut(&Pages, usize, Range<usize>) -> Result,
    ) -> Result {
        if let Some(first) = self.pieces.first() {
            if range.start < range.end && range.end <= self.piece_len {
                return f(first, 0, range);
            }
        }
        if range.start > range.end || range.end > self.size() {
            return Err(EINVAL);
        }
        let (mut skip, mut left) = (range.start, range.len());
        for (number, piece) in self.pieces.iter().enumerate() {
            let start = skip.min(self.piece_len);
            let len = left.min(self.piece_len - start);
            (skip, left) = (skip - start, left - len);
            if len != 0 {
                f(piece, number, start..start + len)?;
            }
            if left == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Fills `bytes` from `offset`. A range past the end gives `EINVAL`.
    #[inline]
    pub fn read(&self, offset: usize, mut bytes: &mut [u8]) -> Result {
        let range = offset..offset.saturating_add(bytes.len());
        self.each_part(range, |piece, _, part| {
            let all = core::mem::take(&mut bytes);
            let (own, rest) = all.split_at_mut_checked(part.len()).ok_or(EINVAL)?;
            bytes = rest;
            piece.read(part.start, own)
        })
    }

    /// Copies `bytes` to `offset`. A range past the end gives `EINVAL`.
    pub fn write(&self, offset: usize, mut bytes: &[u8]) -> Result {
        let range = offset..offset.saturating_add(bytes.len());
        self.each_part(range, |piece, _, part| {
            let (own, rest) = bytes.split_at_checked(part.len()).ok_or(EINVAL)?;
            bytes = rest;
            piece.write(part.start, own)
        })
    }

    /// Copies its first `len` bytes to `offset` of `pages`.
    #[inline]
    pub fn copy_to(&self, pages: &Pages, mut offset: usize, len: usize) -> Result {
        self.each_part(0..len, |piece, _, part| {
            let at = offset;
            offset += part.len();
            pages.copy_from(at, piece, part.start, part.len())
        })
    }
}
