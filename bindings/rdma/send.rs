// SPDX-License-Identifier: GPL-2.0

//! The send queue: chains of work requests, their accounting, and selective signalling.

use crate::{
    direction::Direction,
    dma_buffer::Span,
    domain::ProtectionDomain,
    region::{MemoryRegion, Region, Remote},
    send_ring::{Position, SendRing, Tag},
    sys,
};
use core::ptr;
use kernel::{error::to_result, prelude::*};

/// The most work requests, and gather entries, in one call to the driver.
const CHAIN: usize = 32;
const CHAIN_SEGMENTS: usize = 96;
/// The most gather entries in one work request.
pub(crate) const MAX_SEGMENTS: usize = 32;

/// Room for any kind of work request. Each begins with an `ib_send_wr`.
#[repr(C)]
#[derive(Clone, Copy)]
union WorkRequest {
    plain: sys::ib_send_wr,
    write: sys::ib_rdma_wr,
    register: sys::ib_reg_wr,
    datagram: sys::ib_ud_wr,
}

/// The part of a send queue that is behind its lock.
pub(crate) struct Chain {
    /// The number of the next work request.
    next: u64,
    unsignalled: usize,
    max_segments: usize,
    max_inline: usize,
    /// Built and not yet posted. Neither vector ever grows.
    requests: KVec<WorkRequest>,
    segments: KVec<sys::ib_sge>,
    /// Why a post failed. Nothing is posted after that, so the numbers never get ahead of a gap.
    broken: Option<Error>,
}

// SAFETY: The pointers in the work requests lead to what the queue pair and its domain own.
unsafe impl Send for Chain {}

impl Chain {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            next: 0,
            unsignalled: 0,
            max_segments: 1,
            max_inline: 0,
            requests: KVec::with_capacity(CHAIN, GFP_KERNEL)?,
            segments: KVec::with_capacity(CHAIN_SEGMENTS, GFP_KERNEL)?,
            broken: None,
        })
    }

    pub(crate) fn set_limits(&mut self, max_segments: usize, max_inline: usize) {
        self.max_segments = max_segments.clamp(1, MAX_SEGMENTS);
        self.max_inline = max_inline;
    }

    /// Posts what has been built, with one call.
    ///
    /// What the driver refuses is never retired: it stays lent until the connection is closed.
    ///
    /// # Safety
    ///
    /// `qp` must be the live queue pair that the chain was built for, and not be draining.
    #[inline]
    pub(crate) unsafe fn post(&mut self, qp: *mut sys::ib_qp) -> Result {
        if !self.requests.is_empty() && self.broken.is_none() {
            let first = self.requests.as_mut_ptr();
            for n in 1..self.requests.len() {
                // SAFETY: Both are within the vector, and each kind begins with `plain`.
                unsafe { (*first.add(n - 1)).plain.next = first.add(n).cast() };
            }
            // SAFETY: The caller vouches for `qp`. The chain and its entries outlive the call and
            // the driver keeps neither. Marks, regions and memory outlive the completions.
            let posted = unsafe { sys::ib_post_send(qp, first.cast(), ptr::null_mut()) };
            self.broken = to_result(posted).err();
        }
        self.requests.clear();
        self.segments.clear();
        self.broken.map_or(Ok(()), Err)
    }
}

/// A [`Span`] that has been handed to the adapter, for [`SendQueue::write_pieces`].
///
/// # Invariants
///
/// The range is mapped for as long as the domain whose serial number is `domain` lives.
#[derive(Clone, Copy)]
pub struct Piece {
    domain: u64,
    address: u64,
    len: u32,
}

/// A locked send queue. What is added to it is posted in one chain when the lock is released.
///
/// Nothing here sleeps. A call fails with `ENOSPC` if [`SendQueue::room`] is too small for it.
/// Room returns with [`Handler::sent`](crate::Handler::sent), which is sure to be called when less
/// than three quarters of the queue are free.
///
/// # Invariants
///
/// `qp` is live and not draining, and the other fields belong to it.
pub struct SendQueue<'a> {
    pub(crate) qp: *mut sys::ib_qp,
    pub(crate) domain: &'a ProtectionDomain,
    pub(crate) ring: &'a SendRing,
    pub(crate) chain: &'a mut Chain,
}

impl<'a> SendQueue<'a> {
    /// The queue pair's domain.
    #[inline]
    pub fn domain(&self) -> &'a ProtectionDomain {
        self.domain
    }

    /// How many more work requests fit.
    #[inline(always)]
    pub fn room(&self) -> usize {
        let used = self.chain.next - self.ring.retired();
        self.ring.depth() - used as usize
    }

    /// How many work requests have been added so far.
    #[inline]
    pub fn added(&self) -> u64 {
        self.chain.next
    }

    /// How many of those are known to have completed, so that their memory can be used again.
    #[inline]
    pub fn retired(&self) -> u64 {
        self.ring.retired()
    }

    /// Sends `message`, with one work request.
    #[inline(always)]
    pub fn send(&mut self, message: Span<'_>, immediate: Option<u32>) -> Result {
        let opcode = send_opcode(immediate);
        self.transmit(opcode, Some(message), Remote::default(), immediate, None)
    }

    /// Writes `source` to `target`, with one work request. With an `immediate` the peer is told,
    /// and there may be nothing to write.
    #[inline]
    pub fn write(
        &mut self,
        source: Option<Span<'_>>,
        target: Remote,
        immediate: Option<u32>,
        tag: Option<Tag>,
    ) -> Result {
        self.transmit(write_opcode(immediate), source, target, immediate, tag)
    }

    /// Hands `span`, which must not be empty, to the adapter as it is now.
    #[inline(always)]
    pub fn piece(&self, span: Span<'_>) -> Result<Piece> {
        // Some adapters read a length of zero as 2 GiB.
        if span.len == 0 {
            return Err(EINVAL);
        }
        let (domain, (address, len)) = (self.domain.serial, self.source(span)?);
        // INVARIANT: `source` has checked the domain. That keeps every buffer but the pieces of an
        // `OpenBuffer`, whose spans never get here.
        Ok(Piece {
            domain,
            address,
            len,
        })
    }

    /// Like [`SendQueue::write`], for one to [`SendQueue::max_segments`] `pieces`.
    pub fn write_pieces(
        &mut self,
        pieces: &[Piece],
        target: Remote,
        immediate: Option<u32>,
        tag: Option<Tag>,
    ) -> Result {
        self.need_room()?;
        // irdma would send the first entry of a list that is empty.
        if pieces.len().wrapping_sub(1) >= self.chain.max_segments {
            return Err(EINVAL);
        }
        (pieces.iter()).try_for_each(|piece| self.domain.check(piece.domain))?;
        let mut request = self.start(write_opcode(immediate), pieces.len());
        self.attach(&mut request, pieces.iter().map(|it| (it.address, it.len)));
        self.finish_write(request, target, immediate, tag);
        Ok(())
    }

    /// Opens a closed region under a new key, with one work request.
    pub fn register(&mut self, region: &mut MemoryRegion) -> Result {
        // SAFETY: Its pages are a DMA buffer's, which the domain keeps as long as the region.
        unsafe { self.register_region(&mut region.0, Direction::Incoming) }.map(drop)
    }

    /// Closes a region, with one work request. That has happened once `tag` is reported.
    pub fn invalidate(&mut self, region: &MemoryRegion, tag: Tag) -> Result {
        self.invalidate_region(&region.0, tag).map(drop)
    }

    /// Adds a work request that the peer does not notice. Once `tag` is reported, it and all
    /// before it have arrived.
    pub fn mark(&mut self, tag: Tag) -> Result {
        self.write(None, Remote::default(), None, Some(tag))
    }

    /// Where the next work request will be.
    #[inline]
    pub(crate) fn position(&self) -> Position {
        self.ring.position(self.chain.next)
    }

    /// The most pieces that one work request gathers.
    #[inline]
    pub fn max_segments(&self) -> usize {
        self.chain.max_segments
    }

    /// Hands `span` to the adapter, and returns its address and length.
    #[inline(always)]
    pub(crate) fn source(&self, span: Span<'_>) -> Result<(u64, u32)> {
        if span.buffer.direction == Direction::Incoming {
            return Err(EACCES);
        }
        span.sync_for_device(self.domain)?;
        Ok((span.address(), span.len as u32))
    }

    /// Writes `pieces` and then `trailer` to `target`, with as few work requests as will do.
    ///
    /// # Safety
    ///
    /// There must be room. The memory must be mapped in this domain until the returned position
    /// has passed or the queue pair is closed.
    pub(crate) unsafe fn gather(
        &mut self,
        pieces: impl ExactSizeIterator<Item = (u64, u32)>,
        trailer: (u64, u32),
        mut target: Remote,
        immediate: u32,
        tag: Tag,
    ) -> Position {
        // Some adapters read a length of zero as 2 GiB.
        let trailer = (trailer.1 != 0).then_some(trailer);
        let mut left = pieces.len() + usize::from(trailer.is_some());
        let mut pieces = pieces.chain(trailer);
        loop {
            let count = left.min(self.chain.max_segments);
            left -= count;
            let (immediate, tag) = (left == 0).then_some((immediate, tag)).unzip();
            let mut request = self.start(write_opcode(immediate), count);
            let len = self.attach(&mut request, pieces.by_ref().take(count));
            let position = self.finish_write(request, target, immediate, tag);
            if left == 0 {
                return position;
            }
            target.address = target.address.wrapping_add(len);
        }
    }

    /// Opens `region` to the peer: for reading if its data is outgoing, and else for writing.
    ///
    /// # Safety
    ///
    /// The region's pages must allow that, and stay until its key is invalidated or its domain is
    /// quiet.
    #[inline(always)]
    pub(crate) unsafe fn register_region(
        &mut self,
        region: &mut Region,
        direction: Direction,
    ) -> Result<Position> {
        self.need_room()?;
        region.next_key(self.domain)?;
        let mut wr = self.start(sys::ib_wr_opcode_IB_WR_REG_MR, 0);
        let position = self.number(&mut wr, None);
        let access = match direction {
            Direction::Outgoing => sys::ib_access_flags_IB_ACCESS_REMOTE_READ,
            Direction::Incoming | Direction::Both => {
                sys::ib_access_flags_IB_ACCESS_LOCAL_WRITE
                    | sys::ib_access_flags_IB_ACCESS_REMOTE_WRITE
            }
        };
        let register = sys::ib_reg_wr {
            wr,
            mr: region.raw,
            key: region.remote.key,
            access: access as c_int,
        };
        self.push(WorkRequest { register });
        Ok(position)
    }

    pub(crate) fn invalidate_region(&mut self, region: &Region, tag: Tag) -> Result<Position> {
        self.need_room()?;
        self.domain.check(region.domain)?;
        let mut plain = self.start(sys::ib_wr_opcode_IB_WR_LOCAL_INV, 0);
        plain.ex.invalidate_rkey = region.remote.key;
        let position = self.number(&mut plain, Some(tag));
        self.push(WorkRequest { plain });
        Ok(position)
    }

    /// Sends `message` to queue pair `number`, whose key is `key`, at the port behind `handle`.
    ///
    /// # Safety
    ///
    /// This must be a datagram queue pair. `handle` must be in its domain, and live until `tag` has
    /// been reported or the queue pair is closed.
    #[inline]
    pub unsafe fn send_datagram(
        &mut self,
        message: Span<'_>,
        handle: *mut sys::ib_ah,
        (number, key): (u32, u32),
        immediate: Option<u32>,
        tag: Tag,
    ) -> Result {
        let mut wr = self.start_with(send_opcode(immediate), Some(message))?;
        wr.ex.imm_data = immediate.unwrap_or(0).to_be();
        self.number(&mut wr, Some(tag));
        let datagram = sys::ib_ud_wr {
            wr,
            ah: handle,
            remote_qpn: number,
            remote_qkey: key,
            ..Default::default()
        };
        self.push(WorkRequest { datagram });
        Ok(())
    }

    #[inline(always)]
    fn transmit(
        &mut self,
        opcode: sys::ib_wr_opcode,
        source: Option<Span<'_>>,
        target: Remote,
        immediate: Option<u32>,
        tag: Option<Tag>,
    ) -> Result {
        let request = self.start_with(opcode, source)?;
        self.finish_write(request, target, immediate, tag);
        Ok(())
    }

    /// Checks that there is room, and begins a work request that carries `source`.
    #[inline(always)]
    fn start_with(
        &mut self,
        opcode: sys::ib_wr_opcode,
        source: Option<Span<'_>>,
    ) -> Result<sys::ib_send_wr> {
        self.need_room()?;
        let mut request = self.start(opcode, 1);
        match source {
            // The driver copies these bytes during the post. The domain keeps them until then.
            Some(span) if (1..=self.chain.max_inline).contains(&span.len) => {
                span.buffer.check_domain(self.domain)?;
                request.send_flags = sys::ib_send_flags_IB_SEND_INLINE as c_int;
                self.attach(&mut request, [(span.as_ptr() as u64, span.len as u32)]);
            }
            Some(span) if span.len != 0 => {
                let piece = self.source(span)?;
                self.attach(&mut request, [piece]);
            }
            Some(_) | None => (),
        }
        Ok(request)
    }

    #[inline(always)]
    fn need_room(&self) -> Result {
        match self.room() {
            0 => Err(ENOSPC),
            _ => Ok(()),
        }
    }

    /// Makes space in the chain for a work request with that many `segments`.
    #[inline(always)]
    fn start(&mut self, opcode: sys::ib_wr_opcode, segments: usize) -> sys::ib_send_wr {
        let chain = &mut *self.chain;
        if chain.requests.len() == CHAIN || chain.segments.len() + segments > CHAIN_SEGMENTS {
            // SAFETY: By the type invariant. A failure is remembered, and reported on unlock.
            let _ = unsafe { chain.post(self.qp) };
        }
        sys::ib_send_wr {
            opcode,
            ..Default::default()
        }
    }

    /// Gives `request` its gather list, and returns the total length.
    #[inline(always)]
    fn attach(
        &mut self,
        request: &mut sys::ib_send_wr,
        pieces: impl IntoIterator<Item = (u64, u32)>,
    ) -> u64 {
        let segments = &mut self.chain.segments;
        let (lkey, mut total) = (self.domain.local_key, 0);
        request.sg_list = segments.as_mut_ptr().wrapping_add(segments.len());
        for (addr, length) in pieces {
            let pushed = segments.push_within_capacity(sys::ib_sge { addr, length, lkey });
            request.num_sge += c_int::from(pushed.is_ok());
            total += u64::from(length);
        }
        total
    }

    #[inline(always)]
    fn finish_write(
        &mut self,
        mut wr: sys::ib_send_wr,
        target: Remote,
        immediate: Option<u32>,
        tag: Option<Tag>,
    ) -> Position {
        wr.ex.imm_data = immediate.unwrap_or(0).to_be();
        let position = self.number(&mut wr, tag);
        let write = sys::ib_rdma_wr {
            wr,
            remote_addr: target.address,
            rkey: target.key,
        };
        self.push(WorkRequest { write });
        position
    }

    /// Charges the queue one slot, which the caller has checked is free.
    #[inline(always)]
    fn number(&mut self, request: &mut sys::ib_send_wr, tag: Option<Tag>) -> Position {
        debug_assert!(self.room() != 0, "the send queue overflows");
        // SAFETY: We hold the lock, and there is room for the next work request.
        let position = unsafe { self.ring.mark(request, self.chain.next, tag) };
        self.chain.next += 1;
        self.chain.unsignalled += 1;
        if tag.is_some() || self.chain.unsignalled >= self.ring.depth() / 4 {
            request.send_flags |= sys::ib_send_flags_IB_SEND_SIGNALED as c_int;
            self.chain.unsignalled = 0;
        }
        position
    }

    #[inline(always)]
    fn push(&mut self, request: WorkRequest) {
        // `start` has made space.
        if self.chain.requests.push_within_capacity(request).is_err() {
            self.chain.broken = Some(ENOSPC);
        }
    }
}

#[inline]
fn send_opcode(immediate: Option<u32>) -> sys::ib_wr_opcode {
    match immediate {
        Some(_) => sys::ib_wr_opcode_IB_WR_SEND_WITH_IMM,
        None => sys::ib_wr_opcode_IB_WR_SEND,
    }
}

#[inline]
fn write_opcode(immediate: Option<u32>) -> sys::ib_wr_opcode {
    match immediate {
        Some(_) => sys::ib_wr_opcode_IB_WR_RDMA_WRITE_WITH_IMM,
        None => sys::ib_wr_opcode_IB_WR_RDMA_WRITE,
    }
}
