// SPDX-License-Identifier: GPL-2.0

//! The buffers that messages are sent from.
//!
//! A message is copied, so its RPC need not wait for the send to complete. Sends are not signalled:
//! a buffer is free again once a later completion has retired its work request.

use crate::proto::{
    call::{Header, MAX_HEADER},
    terms::INLINE,
};
use core::ops::Range;
use kernel::prelude::*;
use rdma::{Direction, DmaBuffer, ProtectionDomain, SendQueue};
use sunrpc::Outgoing;

/// What is sent while a completion is on its way.
const SLACK: usize = 32;

struct Context {
    buffer: DmaBuffer,
    /// It is in use until that many work requests have been retired.
    busy_until: u64,
}

pub(crate) struct Ring {
    contexts: KVVec<Context>,
    next: usize,
    header: KBox<[u8; MAX_HEADER]>,
}

impl Ring {
    /// For a send queue of that `depth`. A quarter of that brings a completion, so a ring that is
    /// empty is sure to get one.
    pub(crate) fn new(domain: &ProtectionDomain, depth: usize) -> Result<Self> {
        let count = depth / 4 + SLACK;
        let mut contexts = KVVec::with_capacity(count, GFP_KERNEL)?;
        for buffer in DmaBuffer::many(domain, count, INLINE, Direction::Outgoing)? {
            let busy_until = 0;
            contexts.push(Context { buffer, busy_until }, GFP_KERNEL)?;
        }
        Ok(Self {
            contexts,
            next: 0,
            header: KBox::new([0; MAX_HEADER], GFP_KERNEL)?,
        })
    }

    /// Whether no buffer is free when that many work requests have been `retired`.
    pub(crate) fn is_empty(&self, retired: u64) -> bool {
        (self.contexts.get(self.next)).is_none_or(|context| context.busy_until > retired)
    }

    /// Sends `header` and then those `parts` of `message`, with one work request. Returns the size
    /// of the parts.
    pub(crate) fn send(
        &mut self,
        queue: &mut SendQueue<'_>,
        header: &Header<'_>,
        message: &Outgoing<'_>,
        parts: &[Range<usize>],
    ) -> Result<usize> {
        if self.is_empty(queue.retired()) {
            return Err(ENOSPC);
        }
        let context = self.contexts.get(self.next).ok_or(ENOSPC)?;
        let header = header.encode(&mut self.header);
        context.buffer.whole().write(header)?;
        let mut len = header.len();
        for part in parts.iter().filter(|part| !Range::is_empty(part)) {
            let (pages, offset) = context.buffer.at(len, part.len())?.pages();
            message.copy_to(part.clone(), pages, offset)?;
            len += part.len();
        }
        let size = len - header.len();
        self.send_next(queue, len).map(|()| size)
    }

    /// Sends `bytes` as they are, with one work request.
    pub(crate) fn send_bytes(&mut self, queue: &mut SendQueue<'_>, bytes: &[u8]) -> Result {
        if self.is_empty(queue.retired()) {
            return Err(ENOSPC);
        }
        let context = self.contexts.get(self.next).ok_or(ENOSPC)?;
        context.buffer.whole().write(bytes)?;
        self.send_next(queue, bytes.len())
    }

    /// Sends the first `len` bytes of the next buffer, and moves on.
    #[inline(always)]
    fn send_next(&mut self, queue: &mut SendQueue<'_>, len: usize) -> Result {
        let context = self.contexts.get_mut(self.next).ok_or(ENOSPC)?;
        queue.send(context.buffer.at(0, len)?, None)?;
        context.busy_until = queue.added();
        self.next += 1;
        if self.next == self.contexts.len() {
            self.next = 0;
        }
        Ok(())
    }
}
