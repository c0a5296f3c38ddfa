// SPDX-License-Identifier: GPL-2.0

//! A large buffer that a peer writes to, and that can be freed while its connections live.

use crate::{
    direction::Direction,
    dma_buffer::{DmaBuffer, Span},
    domain::ProtectionDomain,
    limits::REGION_PAGE,
    region::{list_spans, Region, Remote},
    send::SendQueue,
    send_ring::{Position, Tag},
    sys,
};
use base::scatter::{Scatter, MAX_PIECES};
use core::ops::Range;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

/// Zeroed memory with a region over it. It is contiguous only if that can be had.
///
/// The caller numbers the queues on which it uses the buffer, and passes that number with each. A
/// buffer that is dropped, and not [freed](OpenBuffer::free), stays as long as its domain.
///
/// # Invariants
///
/// - `pieces` are of one length, have no clones, and are the pages of `memory` and of `region`.
/// - No span of one leaves this file, or becomes a [`Piece`](crate::Piece).
/// - Every work request that names one of them or the region is at or before a place in `uses`.
pub struct OpenBuffer {
    pieces: KVec<DmaBuffer>,
    memory: Arc<Scatter>,
    region: Region,
    uses: KVVec<Option<Position>>,
}

impl OpenBuffer {
    /// Allocates `len` bytes, a power of two, for use on that many `queues`. It is still closed.
    ///
    /// Sleeps. A failure leaves nothing behind in the domain.
    pub fn new(domain: &ProtectionDomain, len: usize, queues: usize) -> Result<Self> {
        if !len.is_power_of_two() || len < PAGE_SIZE {
            return Err(EINVAL);
        }
        let uses = KVVec::from_elem(None, queues, GFP_KERNEL)?;
        let small = (len / MAX_PIECES).max(PAGE_SIZE);
        Self::in_pieces(domain, len, len)
            .or_else(|_| Self::in_pieces(domain, len, small))
            .map(|this| Self { uses, ..this })
    }

    fn in_pieces(domain: &ProtectionDomain, len: usize, piece_len: usize) -> Result<Self> {
        let count = len / piece_len;
        let mut list = KVec::from_elem(sys::scatterlist::default(), count, GFP_KERNEL)?;
        let mut pieces = KVec::with_capacity(count, GFP_KERNEL)?;
        let mut build = || {
            while pieces.len() < count {
                let piece = DmaBuffer::new(domain, piece_len, Direction::Both)?;
                pieces.push(piece, GFP_KERNEL)?;
            }
            let memory = Scatter::new(pieces.iter().map(|piece| piece.whole().pages().0))?;
            let mut region = Region::new(domain, len / REGION_PAGE)?;
            list_spans(&mut list, pieces.iter().map(DmaBuffer::whole));
            // SAFETY: The domain is live and has the pieces mapped; the region is new.
            let set = unsafe { region.set_pages(&mut list) };
            // SAFETY: No work request names the region, and its handle ends with the error.
            set.inspect_err(|_| unsafe { domain.free_region(region.raw) })?;
            Ok((memory, region))
        };
        match build() {
            Ok((memory, region)) => Ok(Self {
                pieces,
                memory,
                region,
                uses: KVVec::new(),
            }),
            Err(error) => {
                // SAFETY: They are the domain's, have no clones, and no region is left over them.
                (pieces.into_iter()).for_each(|piece| unsafe { piece.free(domain) });
                Err(error)
            }
        }
    }

    /// Its memory, as the CPU reaches it. That stays as long as anybody holds it.
    #[inline]
    pub fn memory(&self) -> &Arc<Scatter> {
        &self.memory
    }

    /// How a peer reaches it since the latest registration.
    #[inline]
    pub fn remote(&self) -> Remote {
        self.region.remote
    }

    /// Like [`Span::sync_for_cpu`].
    #[inline(always)]
    pub fn sync_for_cpu(&self, range: Range<usize>, domain: &ProtectionDomain) -> Result {
        self.each_span(range, |span| span.sync_for_cpu(domain))
    }

    /// Like [`Span::sync_for_device`].
    #[inline(always)]
    pub fn sync_for_device(&self, range: Range<usize>, domain: &ProtectionDomain) -> Result {
        self.each_span(range, |span| span.sync_for_device(domain))
    }

    #[inline(always)]
    fn each_span(&self, range: Range<usize>, mut f: impl FnMut(Span<'_>) -> Result) -> Result {
        match &self.pieces[..] {
            [whole] => f(whole.span(range)?),
            pieces => (self.memory).each_part(range, |_, number, part| {
                f(pieces.get(number).ok_or(ERANGE)?.span(part)?)
            }),
        }
    }

    /// Notes that the next work request of `queue` names the buffer.
    #[inline(always)]
    fn note_use(&mut self, queue: &SendQueue<'_>, number: usize) -> Result {
        let last = self.uses.get_mut(number).ok_or(ERANGE)?;
        if last.is_some_and(|last| !queue.ring.holds(last)) {
            return Err(EXDEV);
        }
        *last = Some(queue.position());
        Ok(())
    }

    /// Opens it under a new key, with one work request. It must be closed.
    #[inline]
    pub fn register(&mut self, queue: &mut SendQueue<'_>, number: usize) -> Result {
        self.note_use(queue, number)?;
        // SAFETY: The region's pages are the pieces, which `free` unmaps only after the region.
        unsafe { queue.register_region(&mut self.region, Direction::Incoming) }.map(drop)
    }

    /// Closes it, with one work request. That has happened once `tag` is reported.
    #[inline]
    pub fn invalidate(&mut self, queue: &mut SendQueue<'_>, number: usize, tag: Tag) -> Result {
        self.note_use(queue, number)?;
        queue.invalidate_region(&self.region, tag).map(drop)
    }

    /// How much of `range` the next [`OpenBuffer::write`] can take.
    #[inline]
    pub fn contiguous(&self, range: Range<usize>) -> usize {
        let piece_len = self.pieces.first().map_or(1, DmaBuffer::size);
        range.len().min(piece_len - (range.start & (piece_len - 1)))
    }

    /// Like [`SendQueue::write`], for a `range` that is [contiguous](OpenBuffer::contiguous).
    #[inline]
    pub fn write(
        &mut self,
        queue: &mut SendQueue<'_>,
        number: usize,
        range: Range<usize>,
        target: Remote,
        immediate: Option<u32>,
    ) -> Result {
        if range.is_empty() || self.contiguous(range.clone()) != range.len() {
            return Err(ERANGE);
        }
        self.note_use(queue, number)?;
        self.each_span(range, |span| {
            queue.write(Some(span), target, immediate, None)
        })
    }

    /// Whether `queue` is done with it. [`SendQueue::mark`] makes sure that this comes to be.
    pub fn is_done_with(&mut self, queue: &SendQueue<'_>, number: usize) -> bool {
        self.uses.get_mut(number).is_none_or(|last| {
            last.take_if(|last| queue.ring.has_passed(*last));
            last.is_none()
        })
    }

    /// Frees it, if [`OpenBuffer::is_done_with`] has said yes for each queue since its last use
    /// there. Sleeps. A peer that still writes to it breaks its connection.
    pub fn free(self, domain: &ProtectionDomain) -> Result<(), Self> {
        if domain.check(self.region.domain).is_err() || self.uses.iter().any(Option::is_some) {
            return Err(self);
        }
        // SAFETY: By the invariant no work request names the region, and its only handle ends here.
        unsafe { domain.free_region(self.region.raw) };
        // SAFETY: The same holds of the pieces, and the region over them is gone.
        (self.pieces.into_iter()).for_each(|piece| unsafe { piece.free(domain) });
        Ok(())
    }
}
