// SPDX-License-Identifier: GPL-2.0

//! The backchannel: calls that the server makes over its client's connection.

use crate::{slot::Buffer, sys, xprt::Xprt};
use base::thread::without_io;
use core::{mem::offset_of, ptr};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
    types::Opaque,
};

/// How many callbacks a server is told that it may have in flight.
pub const CALLBACK_SLOTS: u32 = 16;
/// A callback is freed some time after its answer has left, so more than that can exist.
const MOST_CALLBACKS: u32 = 2 * CALLBACK_SLOTS;

/// SUNRPC knows it by its first field.
#[repr(C)]
struct Callback {
    request: Opaque<sys::rpc_rqst>,
    work: Opaque<sys::work_struct>,
    call: Buffer,
    /// SUNRPC takes it for granted that this is a page long.
    answer: Buffer,
    xprt: Arc<Xprt>,
}

impl Drop for Callback {
    fn drop(&mut self) {
        self.xprt.callbacks.fetch_sub(1, Relaxed);
    }
}

impl Xprt {
    /// Has NFS serve the call in `message`. Its answer comes to
    /// [`Transport::answer`](crate::Transport::answer), unless nobody takes callbacks. Sleeps.
    ///
    /// `EMSGSIZE` means that it is longer than a page, and `EBUSY` that the server has exceeded
    /// its slots.
    pub fn callback(this: &Arc<Self>, xid: u32, message: &[u8]) -> Result {
        // Reclaim could make an RPC, whose reply our caller would have to deliver.
        without_io(|| Self::start_callback(this, xid, message))
    }

    fn start_callback(this: &Arc<Self>, xid: u32, message: &[u8]) -> Result {
        if message.len() > PAGE_SIZE {
            return Err(EMSGSIZE);
        }
        let (call, answer) = (Buffer::new(PAGE_SIZE)?, Buffer::new(PAGE_SIZE)?);
        let others = this.callbacks.fetch_add(1, Relaxed);
        let callback = Callback {
            request: Opaque::zeroed(),
            work: Opaque::zeroed(),
            call,
            answer,
            xprt: this.clone(),
        };
        if others >= MOST_CALLBACKS {
            return Err(EBUSY);
        }
        let callback = KBox::new(callback, GFP_KERNEL)?;

        let (start, len) = (callback.call.as_ptr(), message.len());
        // SAFETY: The buffer is new, and has room.
        unsafe { ptr::copy_nonoverlapping(message.as_ptr(), start.cast(), len) };
        // SAFETY: Nobody else sees the request, and zeros are valid for all of its fields.
        let request = unsafe { &mut *callback.request.get() };
        // SAFETY: The buffer has that length, and lives as long as the request.
        unsafe { sys::rpc_buf_init(&mut request.rq_rcv_buf, start, len) };
        // SAFETY: Likewise.
        unsafe { sys::rpc_buf_init(&mut request.rq_snd_buf, callback.answer.as_ptr(), PAGE_SIZE) };
        (request.rq_rcv_buf.len, request.rq_private_buf.len) = (len as u32, len as u32);
        (request.rq_xprt, request.rq_xid) = (this.raw, xid.to_be());
        request.rq_bc_pa_state = 1 << sys::RPC_BC_PA_IN_USE;

        // SAFETY: Its memory is live. This fails once SUNRPC has begun to destroy it.
        if !this.has_started() || unsafe { sys::xprt_get(this.raw) }.is_null() {
            return Ok(());
        }
        // Dropping that reference can wait for a connect, which can wait for our caller.
        let work = KBox::into_raw(callback).wrapping_byte_add(offset_of!(Callback, work));
        // SAFETY: The item is in a leaked box, which `enqueue` takes over along with the reference.
        unsafe { sys::rpc_init_work(work.cast(), Some(enqueue)) };
        // SAFETY: As above. The reference keeps the transport's module, and so this one.
        unsafe { sys::rpc_schedule_work(work.cast()) };
        Ok(())
    }
}

/// # Safety
///
/// Only for the work item of a leaked `Callback`, which brings a reference to its transport.
unsafe extern "C" fn enqueue(work: *mut sys::work_struct) {
    let request = work.wrapping_byte_sub(offset_of!(Callback, work));
    let request = request.cast::<sys::rpc_rqst>();
    // SAFETY: The request is the callback's first field, and still ours.
    let xprt = unsafe { (*request).rq_xprt };
    // SAFETY: The request is set up, and its transport live. This takes a reference of its own,
    // and ends in `free`. A work item may be freed while it runs.
    unsafe { sys::xprt_enqueue_bc_request(request) };
    // SAFETY: This is the reference that came with the item.
    unsafe { sys::xprt_put(xprt) };
}

/// # Safety
///
/// Only SUNRPC may call this, as `bc_free_rqst`.
pub(crate) unsafe extern "C" fn free(request: *mut sys::rpc_rqst) {
    // SAFETY: Every callback's request begins a leaked box, and SUNRPC is done with it.
    let xprt = unsafe { KBox::<Callback>::from_raw(request.cast()) }
        .xprt
        .raw;
    // SAFETY: This is the reference that enqueueing took.
    unsafe { sys::xprt_put(xprt) };
}
