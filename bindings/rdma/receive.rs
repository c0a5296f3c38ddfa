// SPDX-License-Identifier: GPL-2.0

//! The receive queue: a ring of buffers that reposts itself in batches.

use crate::{
    direction::Direction,
    dma_buffer::{DmaBuffer, Span},
    domain::ProtectionDomain,
    drivers::Invalidation,
    sys,
};
use core::{marker::PhantomData, ptr, slice};
use kernel::{
    error::to_result,
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// Buffers are reposted this many at a time, so up to this many less one are off the queue.
pub const BATCH: usize = 16;

/// How many of a connection's first messages can have a length of their own.
pub(crate) const MAX_FIRST: usize = 2;

/// Proof that a message has invalidated a key, for
/// [`DmaPayload::unload_revoked`](crate::DmaPayload::unload_revoked).
///
/// Keys repeat, so it can be used only once, and only while its message is being handled.
pub struct Revocation<'a> {
    /// The serial number of the key's domain.
    pub(crate) domain: u64,
    pub(crate) key: u32,
    message: PhantomData<&'a ()>,
}

/// A message, or the announcement of an RDMA write.
#[non_exhaustive]
pub struct Received<'a> {
    /// What a send brought; empty for an RDMA write.
    pub data: &'a [u8],
    /// The immediate data, in host byte order.
    pub immediate: Option<u32>,
    /// The sender has had one of our keys invalidated.
    pub revocation: Option<Revocation<'a>>,
    completion: &'a sys::ib_wc,
}

// SAFETY: The completion is only read, and nothing follows its pointers through a `Received`.
unsafe impl Send for Received<'_> {}
// SAFETY: As above.
unsafe impl Sync for Received<'_> {}

impl Received<'_> {
    /// The C structure of its completion. A field is initialised only if its flag says so.
    #[inline]
    pub fn as_raw(&self) -> *const sys::ib_wc {
        self.completion
    }
}

/// The buffers of one receive queue.
///
/// A queue pair completes receives in the order of their posting, so counting them tells which
/// buffer each has filled.
pub(crate) struct ReceiveRing {
    cqe: sys::ib_cqe,
    /// The buffers of the very first messages, which are not posted again.
    first: KVec<DmaBuffer>,
    /// `count` buffers of `len` bytes, unless that is none. A block is a page or a single buffer,
    /// since a reconnect may find memory fragmented.
    blocks: KVVec<DmaBuffer>,
    /// A block has two to the power of this many.
    block_order: u32,
    /// A multiple of [`BATCH`].
    count: usize,
    len: usize,
    /// The messages so far. Only the completion handler uses it.
    received: Atomic<usize>,
}

impl ReceiveRing {
    /// `done` must pass successful completions to `deliver`.
    pub(crate) fn new(
        domain: &ProtectionDomain,
        done: sys::ib_cqe,
        first_lens: [usize; MAX_FIRST],
        count: usize,
        len: usize,
    ) -> Result<Self> {
        let buffer = |len| DmaBuffer::new(domain, len, Direction::Incoming);
        let block_order = PAGE_SIZE.checked_div(len).unwrap_or(1).max(1).ilog2();
        let mut blocks = KVVec::new();
        while len != 0 && blocks.len() << block_order < count {
            blocks.push(buffer(len << block_order)?, GFP_KERNEL)?;
        }
        let mut first = KVec::new();
        for len in first_lens.into_iter().filter(|len| *len != 0) {
            first.push(buffer(len)?, GFP_KERNEL)?;
        }
        Ok(Self {
            cqe: done,
            first,
            blocks,
            block_order,
            count,
            len,
            received: Atomic::new(0),
        })
    }

    /// A ring of `buffers`, whose number must be a multiple of [`BATCH`]. `done` is as for `new`.
    ///
    /// # Safety
    ///
    /// Nothing else may use the buffers' memory until the ring's queue pair has been drained.
    pub(crate) unsafe fn over(done: sys::ib_cqe, buffers: KVVec<DmaBuffer>) -> Self {
        Self {
            cqe: done,
            first: KVec::new(),
            block_order: 0,
            count: buffers.len(),
            len: buffers.iter().map(DmaBuffer::size).min().unwrap_or(0),
            blocks: buffers,
            received: Atomic::new(0),
        }
    }

    #[inline(always)]
    fn buffer(&self, index: usize) -> Option<Span<'_>> {
        let block = self.blocks.get(index >> self.block_order)?;
        let place = index & !(usize::MAX << self.block_order);
        block.at(place * self.len, self.len).ok()
    }

    /// Posts every buffer.
    ///
    /// # Safety
    ///
    /// As for `post`. This must be the queue's first post, and a completion that comes before it
    /// has ended must not repost.
    pub(crate) unsafe fn fill(&self, qp: *mut sys::ib_qp, domain: &ProtectionDomain) -> Result {
        for first in &self.first {
            // SAFETY: By the caller's promise.
            unsafe { self.post(qp, domain, 1, |_| Some(first.whole())) }?;
        }
        (0..self.count)
            .step_by(BATCH)
            // SAFETY: By the caller's promise.
            .try_for_each(|start| unsafe { self.repost(qp, domain, start) })
    }

    /// Posts the batch of buffers that begins with number `start`.
    ///
    /// # Safety
    ///
    /// As for `post`. It must be this batch's turn in the ring.
    pub(crate) unsafe fn repost(
        &self,
        qp: *mut sys::ib_qp,
        domain: &ProtectionDomain,
        start: usize,
    ) -> Result {
        // SAFETY: By the caller's promise.
        unsafe { self.post(qp, domain, BATCH, |n| self.buffer(start + n)) }
    }

    /// # Safety
    ///
    /// `qp` must be live, not draining, in `domain`, and be drained before the ring is moved or
    /// dropped. Nothing may refer to the buffers.
    #[inline(never)]
    unsafe fn post<'a>(
        &'a self,
        qp: *mut sys::ib_qp,
        domain: &ProtectionDomain,
        count: usize,
        buffer: impl Fn(usize) -> Option<Span<'a>>,
    ) -> Result {
        let mut segments = [sys::ib_sge::default(); BATCH];
        let mut requests = [sys::ib_recv_wr::default(); BATCH];
        let mut head = ptr::null_mut();
        for n in (0..count.min(BATCH)).rev() {
            let (request, segment) = (&mut requests[n], &mut segments[n]);
            if let Some(span) = buffer(n) {
                span.sync_for_device(domain)?;
                *segment = sys::ib_sge {
                    addr: span.address(),
                    length: span.len as u32,
                    lkey: domain.local_key,
                };
                (request.sg_list, request.num_sge) = (segment, 1);
            }
            sys::set_recv_cqe(request, ptr::from_ref(&self.cqe).cast_mut());
            request.next = head;
            head = request;
        }
        // SAFETY: The caller vouches for `qp`. The chain outlives the call, and the driver keeps
        // none of it. The `ib_cqe` and the buffers outlive the completions.
        to_result(unsafe { sys::ib_post_recv(qp, head, ptr::null_mut()) })
    }

    /// Lends a completed receive to `handler`. Returns the start of a batch that is due for
    /// reposting.
    ///
    /// # Safety
    ///
    /// Each successful receive completion of the queue must be passed here, in order and one at a
    /// time, along with the ring's domain.
    #[inline]
    pub(crate) unsafe fn deliver(
        &self,
        completion: &sys::ib_wc,
        domain: &ProtectionDomain,
        handler: impl FnOnce(Received<'_>),
    ) -> Option<usize> {
        let number = self.received.load(Relaxed);
        self.received.store(number + 1, Relaxed);
        let index = (number.checked_sub(self.first.len())).and_then(|n| n.checked_rem(self.count));

        let mut data = &[][..];
        if completion.opcode == sys::ib_wc_opcode_IB_WC_RECV {
            let buffer = match index {
                Some(index) => self.buffer(index),
                None => self.first.get(number).map(DmaBuffer::whole),
            };
            if let Some(span) = buffer.filter(|span| span.sync_for_cpu(domain).is_ok()) {
                let len = span.len.min(completion.byte_len as usize);
                // SAFETY: The bytes are initialised. The buffer has completed and is not posted
                // until `handler` has returned, and no key or other handle leads to it.
                data = unsafe { slice::from_raw_parts(span.as_ptr(), len) };
            }
        }
        handler(Received {
            data,
            immediate: sys::immediate(completion),
            revocation: sys::invalidated_key(completion)
                .filter(|_| domain.adapter.invalidation == Invalidation::LocalAndRemote)
                .map(|key| Revocation {
                    domain: domain.serial,
                    key,
                    message: PhantomData,
                }),
            completion,
        });
        index
            .filter(|n| n % BATCH == BATCH - 1)
            .map(|n| n + 1 - BATCH)
    }
}
