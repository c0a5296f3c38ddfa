// SPDX-License-Identifier: GPL-2.0

//! An RPC as its transport sees it: a call to send, and a reply to fill in.

use crate::{locked::Locked, slot::Slot, sys};
use base::{pages::Pages, payload::Payload};
use core::{mem::ManuallyDrop, ops::Range, ptr::NonNull};
use kernel::prelude::*;

/// The three parts of a message's buffer, in bytes. Offsets count through them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// Contiguous memory.
    pub head: usize,
    /// Pages with no gap between them.
    pub pages: usize,
    /// Contiguous memory. It begins with what pads the pages to a multiple of four bytes.
    pub tail: usize,
    /// The pages are one item, such as file data, that may travel apart from the rest.
    pub separable: bool,
}

impl Layout {
    fn of(buffer: &sys::xdr_buf, flag: u32) -> Self {
        Self {
            head: buffer.head[0].iov_len,
            pages: buffer.page_len as usize,
            tail: buffer.tail[0].iov_len,
            separable: buffer.flags & flag != 0,
        }
    }
}

/// The address of `len` bytes at `offset`, if they are all in the head, as in most messages.
#[inline]
fn in_head(buffer: &sys::xdr_buf, offset: usize, len: usize) -> Option<*mut c_void> {
    let [head] = &buffer.head;
    (offset.checked_add(len)? <= head.iov_len).then(|| head.iov_base.wrapping_byte_add(offset))
}

/// One of an RPC's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The call, which may only be read.
    Call,
    /// The room for the reply.
    Reply,
}

/// A message to send.
///
/// # Invariants
///
/// The memory that `buffer` describes is there, and SUNRPC does not change either.
pub struct Outgoing<'a> {
    xid: u32,
    buffer: &'a sys::xdr_buf,
}

impl<'a> Outgoing<'a> {
    /// # Safety
    ///
    /// `request` must be in `send_request` for `'a`.
    #[inline]
    pub(crate) unsafe fn new(request: *mut sys::rpc_rqst) -> Self {
        // SAFETY: The request is pinned, so its task cannot encode it again or end.
        let (xid, buffer) = unsafe { ((*request).rq_xid, &(*request).rq_snd_buf) };
        let xid = u32::from_be(xid);
        Self { xid, buffer }
    }

    /// The transaction id.
    #[inline]
    pub fn xid(&self) -> u32 {
        self.xid
    }

    /// Where its bytes are.
    #[inline]
    pub fn layout(&self) -> Layout {
        Layout::of(self.buffer, sys::XDRBUF_WRITE)
    }

    /// Copies `range` of it to `offset` in `to`. A range past either end gives `EINVAL`.
    #[inline(always)]
    pub fn copy_to(&self, range: Range<usize>, to: &Pages, offset: usize) -> Result {
        if offset
            .checked_add(range.len())
            .is_none_or(|end| end > to.len())
        {
            return Err(EINVAL);
        }
        let to = to.as_ptr().wrapping_add(offset).cast();
        if let Some(from) = in_head(self.buffer, range.start, range.len()) {
            // SAFETY: Both have that many bytes, and `to` is never referred to or a buffer's head.
            unsafe { sys::memcpy(to, from, range.len()) };
            return Ok(());
        }
        let (start, len) = (range.start.try_into()?, range.len().try_into()?);
        // SAFETY: `to` has room, and is never referred to. The call checks the range.
        match unsafe { sys::read_bytes_from_xdr_buf(self.buffer, start, to, len) } {
            0 => Ok(()),
            _ => Err(EINVAL),
        }
    }
}

/// An RPC that is being sent. Its reply cannot be claimed until this is dropped.
///
/// # Invariants
///
/// The slot's request is in `send_request`, and we hold the slot. Its only loans are the first
/// `lent`.
pub struct Call<'a> {
    slot: &'a Slot,
    message: Outgoing<'a>,
    lent: usize,
}

impl<'a> Call<'a> {
    /// Fails if the last transmission is not over.
    ///
    /// # Safety
    ///
    /// The slot's request must be in `send_request` for `'a`.
    #[inline]
    pub(crate) unsafe fn new(slot: &'a Slot) -> Option<Self> {
        (slot.loans.are_back() && slot.hold()).then(|| Self {
            slot,
            // SAFETY: By the caller's promise.
            message: unsafe { Outgoing::new(slot.request()) },
            lent: 0,
        })
    }

    /// A number below the transport's slots, which no other RPC has meanwhile.
    #[inline]
    pub fn slot(&self) -> usize {
        self.slot.number
    }

    /// The call itself.
    #[inline]
    pub fn message(&self) -> &Outgoing<'_> {
        &self.message
    }

    /// The room for the reply.
    #[inline]
    pub fn reply_layout(&self) -> Layout {
        Layout::of(self.buffer(Side::Reply), sys::XDRBUF_READ)
    }

    /// Whether both messages are signed or encrypted as a whole, so that nothing is separable.
    #[inline]
    pub fn is_sealed(&self) -> bool {
        // SAFETY: An encoded request has a credential, which holds on to its flavour.
        unsafe { sys::rpc_is_sealed(self.slot.request()) }
    }

    /// Lends `range`, which must lie within one part of that `side`.
    ///
    /// The payload may be completed in any context and under any lock, and its result is ignored.
    #[inline(always)]
    pub fn lend(&mut self, side: Side, range: Range<usize>) -> Result<Payload> {
        let (buffer, writable) = (self.buffer(side), side == Side::Reply);
        // SAFETY: The record is unused, by the type invariant. The RPC's task recalls the loans
        // before it lets go of the buffers or of the slot.
        let payload = unsafe { self.slot.loans.lend(self.lent, buffer, range, writable) }?;
        self.lent += 1;
        Ok(payload)
    }

    #[inline]
    fn buffer(&self, side: Side) -> &sys::xdr_buf {
        match side {
            Side::Call => self.message.buffer,
            // SAFETY: The request is pinned, and no `Reply` exists that could change this.
            Side::Reply => unsafe { &(*self.slot.request()).rq_private_buf },
        }
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        self.slot.let_go();
    }
}

/// An RPC whose reply has come. Its task waits for this, even if it is killed.
///
/// Dropping it leaves the RPC waiting for a reply, or to be sent again.
///
/// # Invariants
///
/// We have pinned the request, which is in the receive queue, and hold its slot.
pub struct Reply(NonNull<sys::rpc_rqst>);

// SAFETY: Any task may fill and unpin a request.
unsafe impl Send for Reply {}

impl Reply {
    /// # Safety
    ///
    /// The caller must have established the type's invariants.
    #[inline]
    pub(crate) unsafe fn new(request: NonNull<sys::rpc_rqst>) -> Self {
        Self(request)
    }

    #[inline]
    fn own_slot(&self) -> &Slot {
        // SAFETY: Only slots are queued. The pin keeps the task, and that the transport.
        unsafe { Slot::of(self.0.as_ptr()) }
    }

    /// As for the call.
    #[inline]
    pub fn slot(&self) -> usize {
        self.own_slot().number
    }

    /// The room for the reply.
    #[inline]
    pub fn layout(&self) -> Layout {
        // SAFETY: By the type invariant only we change this.
        Layout::of(
            unsafe { &(*self.0.as_ptr()).rq_private_buf },
            sys::XDRBUF_READ,
        )
    }

    /// Makes the pages follow `len` bytes of head, if the head is longer.
    #[inline]
    pub fn shorten_head(&mut self, len: usize) {
        if len >= self.layout().head {
            return;
        }
        let request = self.0.as_ptr();
        // SAFETY: By the type invariant. SUNRPC wants the two to be equal.
        for buffer in unsafe { [&mut (*request).rq_rcv_buf, &mut (*request).rq_private_buf] } {
            let excess = buffer.head[0].iov_len.saturating_sub(len);
            buffer.head[0].iov_len -= excess;
            buffer.buflen -= excess as u32;
        }
    }

    /// Copies `bytes` to `offset`. A range past the end gives `EINVAL`.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result {
        // SAFETY: By the type invariant only we change this.
        let buffer = unsafe { &(*self.0.as_ptr()).rq_private_buf };
        let from = bytes.as_ptr().cast_mut().cast();
        if let Some(to) = in_head(buffer, offset, bytes.len()) {
            // SAFETY: By the type invariant the head is there. No reference points into it.
            unsafe { sys::memcpy(to, from, bytes.len()) };
            return Ok(());
        }
        let (offset, len) = (offset.try_into()?, bytes.len().try_into()?);
        // SAFETY: By the type invariant the buffer is there, and `prepare_request` has filled any
        // gaps in its pages. The call checks the range, and only reads `bytes`.
        match unsafe { sys::write_bytes_to_xdr_buf(buffer, offset, from, len) } {
            0 => Ok(()),
            _ => Err(EINVAL),
        }
    }

    /// Ends the RPC: with a reply of that many bytes, or with an error.
    ///
    /// The error is `EIO` if the length is impossible, or if a loan is not back.
    #[inline]
    pub fn complete(self, result: Result<usize>) {
        let room = self.layout();
        let room = (room.head + room.pages + room.tail).min(c_int::MAX as usize);
        // SAFETY: The request is pinned.
        let task = unsafe { (*self.0.as_ptr()).rq_task };
        let len = match result {
            Ok(len) if (1..=room).contains(&len) && self.own_slot().loans.are_back() => len,
            Ok(_) | Err(_) => {
                // SAFETY: The task is live. It exits with this before its next step.
                unsafe { sys::rpc_set_error(task, result.err().unwrap_or(EIO).to_errno()) };
                0
            }
        };
        // SAFETY: `drop` will not run.
        unsafe { ManuallyDrop::new(self).release(Some(len as c_int)) };
    }

    /// Unpins the request, after completing it if there is a length.
    ///
    /// # Safety
    ///
    /// This must be the last use of `self`.
    #[inline]
    unsafe fn release(&mut self, len: Option<c_int>) {
        let request = self.0.as_ptr();
        // SAFETY: The pin keeps the request and its transport.
        let lock = unsafe { &raw mut (*(*request).rq_xprt).queue_lock };
        // SAFETY: As above. The transport's memory is freed by RCU, so it outlasts the lock.
        let _locked = unsafe { Locked::new(lock) };
        if let Some(len) = len {
            // SAFETY: We hold the lock. The request is still queued, since only a `Reply` takes a
            // pinned one off.
            unsafe { sys::xprt_complete_rqst((*request).rq_task, len) };
        }
        self.own_slot().let_go();
        // SAFETY: The pin is ours, and we hold the lock.
        unsafe { sys::xprt_unpin_rqst(request) };
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        // SAFETY: This is the last use.
        unsafe { self.release(None) };
    }
}
