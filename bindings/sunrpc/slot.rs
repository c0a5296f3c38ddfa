// SPDX-License-Identifier: GPL-2.0

//! What one RPC needs: SUNRPC's request, and the buffers that it is encoded and decoded in.

use crate::{loan::Loans, sys};
use core::{
    cell::{Cell, UnsafeCell},
    ptr::NonNull,
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Acquire, Atomic, Release},
    types::Opaque,
};

/// Zeroed memory that is fit for DMA. C code and adapters write to it, so it is never lent.
///
/// # Invariants
///
/// `start` is from `kzalloc(len)`.
pub(crate) struct Buffer {
    start: NonNull<c_void>,
    len: usize,
}

impl Buffer {
    /// Sleeps, unless an RPC's task may not.
    pub(crate) fn new(len: usize) -> Result<Self> {
        // SAFETY: It takes any size.
        let start = NonNull::new(unsafe { sys::rpc_alloc_buffer(len) }).ok_or(ENOMEM)?;
        Ok(Self { start, len })
    }

    pub(crate) fn as_ptr(&self) -> *mut c_void {
        self.start.as_ptr()
    }

    /// Makes room for `len` bytes, and returns how many that allocated.
    #[inline]
    fn fit(&mut self, len: usize) -> Result<usize> {
        match len <= self.len {
            true => Ok(0),
            false => self.replace(len),
        }
    }

    #[cold]
    fn replace(&mut self, len: usize) -> Result<usize> {
        *self = Self::new(len)?;
        Ok(len)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { sys::kfree(self.as_ptr()) };
    }
}

pub(crate) type ReleaseFn = Option<unsafe extern "C" fn(*mut sys::rpc_rqst)>;

/// Room for one RPC at a time. SUNRPC hands it out, by its first field.
#[repr(C)]
pub(crate) struct Slot {
    request: Opaque<sys::rpc_rqst>,
    pub(crate) number: usize,
    /// A `Call` or a `Reply` exists.
    held: Atomic<bool>,
    pub(crate) loans: Loans,
    /// Frees the pages that the call was encrypted into. Only the request's sender and its task
    /// use this, and SUNRPC never runs both.
    pub(crate) release: Cell<ReleaseFn>,
    /// For the call and for the reply. Only the request's task uses the cell.
    buffers: UnsafeCell<[Buffer; 2]>,
}

// SAFETY: SUNRPC's locks and task states order the uses of the cells, as each field says.
unsafe impl Send for Slot {}
// SAFETY: As above.
unsafe impl Sync for Slot {}

impl Slot {
    pub(crate) fn new(number: usize) -> Result<KBox<Self>> {
        let buffers = [Buffer::new(PAGE_SIZE)?, Buffer::new(PAGE_SIZE)?];
        let slot = Self {
            request: Opaque::zeroed(),
            number,
            held: Atomic::new(false),
            loans: Loans::new(),
            release: Cell::new(None),
            buffers: UnsafeCell::new(buffers),
        };
        Ok(KBox::new(slot, GFP_KERNEL)?)
    }

    /// # Safety
    ///
    /// `request` must be from [`Slot::request`], and its slot must live for `'a`.
    #[inline]
    pub(crate) unsafe fn of<'a>(request: *mut sys::rpc_rqst) -> &'a Self {
        // SAFETY: It is the first field.
        unsafe { &*request.cast() }
    }

    #[inline]
    pub(crate) fn request(&self) -> *mut sys::rpc_rqst {
        core::ptr::from_ref(self).cast_mut().cast()
    }

    /// Takes the right to use the request's buffers, unless somebody has it.
    #[inline]
    pub(crate) fn hold(&self) -> bool {
        !self.held.xchg(true, Acquire)
    }

    #[inline]
    pub(crate) fn let_go(&self) {
        self.held.store(false, Release);
    }

    /// Gives the request its buffers, and returns how many bytes that allocated. Almost every RPC
    /// fits those that the slot began with, and larger ones stay.
    ///
    /// # Safety
    ///
    /// The caller must be the request's task, and the request must have no buffers.
    #[inline]
    pub(crate) unsafe fn equip(&self) -> Result<usize> {
        // SAFETY: Only we use the cell. The last RPC has waited for its loans.
        let [call, reply] = unsafe { &mut *self.buffers.get() };
        // SAFETY: The request is in no queue, so only its task sees it.
        let request = unsafe { &mut *self.request() };
        let grown = call.fit(request.rq_callsize)? + reply.fit(request.rq_rcvsize)?;
        (request.rq_buffer, request.rq_rbuffer) = (call.as_ptr(), reply.as_ptr());
        Ok(grown)
    }
}
