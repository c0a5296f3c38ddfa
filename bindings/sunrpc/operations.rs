// SPDX-License-Identifier: GPL-2.0

//! The operations that SUNRPC calls.
//!
//! Each function here is only for SUNRPC to call, through [`Operations::TABLE`]. That is its whole
//! safety requirement: its arguments are then live, its transport is a `T`, and its request is one
//! of that transport's slots or callbacks.

use crate::{
    address,
    callback::{self, CALLBACK_SLOTS},
    locked::Locked,
    message::{Call, Outgoing},
    own::{destroy, Own},
    slot::Slot,
    sys,
    xprt::Connecting,
    Transport,
};
use base::{prelude::*, time::now_ns};
use core::marker::PhantomData;
use kernel::{error::from_result, seq_file::SeqFile};

pub(crate) struct Operations<T>(PhantomData<T>);

impl<T: Transport> Operations<T> {
    pub(crate) const TABLE: &'static sys::rpc_xprt_ops = &sys::rpc_xprt_ops {
        reserve_xprt: Some(sys::xprt_reserve_xprt_cong),
        release_xprt: Some(sys::xprt_release_xprt_cong),
        release_request: Some(sys::xprt_release_rqst_cong),
        alloc_slot: Some(sys::xprt_alloc_slot),
        free_slot: Some(sys::xprt_free_slot),
        wait_for_reply_request: Some(sys::xprt_wait_for_reply_request_def),
        rpcbind: Some(sys::rpcb_getport_async),
        inject_disconnect: Some(sys::xprt_force_disconnect),
        set_port: Some(Self::set_port),
        connect: Some(Self::connect),
        set_connect_timeout: Some(Self::set_connect_timeout),
        buf_alloc: Some(Self::buf_alloc),
        buf_free: Some(Self::buf_free),
        prepare_request: Some(Self::prepare_request),
        send_request: Some(Self::send_request),
        timer: Some(Self::timer),
        close: Some(Self::close),
        destroy: Some(destroy::<T>),
        print_stats: Some(Self::print_stats),
        enable_swap: Some(Self::enable_swap),
        disable_swap: Some(Self::disable_swap),
        bc_maxpayload: Some(Self::bc_maxpayload),
        bc_num_slots: Some(Self::bc_num_slots),
        bc_free_rqst: Some(callback::free),
        bc_setup: Some(Self::bc_setup),
        bc_destroy: None,
        abort_send_request: None,
        get_srcaddr: None,
        get_srcport: None,
        set_buffer_size: None,
    };

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn set_port(xprt: *mut sys::rpc_xprt, port: u16) {
        // SAFETY: One task at a time binds. Only the strings can fail, and they are only shown.
        let _ = unsafe { address::set_port(xprt, port) };
    }

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn connect(xprt: *mut sys::rpc_xprt, task: *mut sys::rpc_task) {
        // SAFETY: The transport is a `T`.
        let own = unsafe { Own::<T>::of(xprt) };
        // SAFETY: We are that operation.
        match unsafe { Connecting::new(&own.xprt, task) } {
            Some(connecting) => own.transport.connect(connecting),
            // SAFETY: The transport is live. The task's timeout leads to another attempt.
            None => unsafe { sys::xprt_clear_connecting(xprt) },
        }
    }

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn set_connect_timeout(xprt: *mut sys::rpc_xprt, _: usize, pause: usize) {
        // SAFETY: The transport is live.
        let _locked = unsafe { Locked::new(&raw mut (*xprt).transport_lock) };
        // SAFETY: We hold the field's lock, and its reader takes any value.
        unsafe {
            let most = &raw mut (*xprt).max_reconnect_timeout;
            most.write_volatile(pause.min(*most));
        }
    }

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn buf_alloc(task: *mut sys::rpc_task) -> c_int {
        from_result(|| {
            // SAFETY: Only a task with a slot asks for buffers.
            let (slot, own) = unsafe { Self::parts((*task).tk_rqstp) };
            // SAFETY: We run as that task, whose request has none.
            let grown = unsafe { slot.equip() }?;
            if grown != 0 {
                own.xprt.regrown_bytes.add(grown as u64, Relaxed);
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn buf_free(task: *mut sys::rpc_task) {
        // SAFETY: Only a task with a slot has buffers.
        let (slot, own) = unsafe { Self::parts((*task).tk_rqstp) };
        (slot.loans).recall(|| own.transport.recall(slot.number));
    }

    /// Stands in for the function that frees an encrypted call, which may be lent.
    ///
    /// # Safety
    ///
    /// Only the task of a slot's request may call this, as its `rq_release_snd_buf`.
    unsafe extern "C" fn release_call(request: *mut sys::rpc_rqst) {
        // SAFETY: By the caller's promise.
        let (slot, own) = unsafe { Self::parts(request) };
        (slot.loans).recall(|| own.transport.recall(slot.number));
        // SAFETY: The request is in no queue, so only its task sees it.
        unsafe { (*request).rq_release_snd_buf = None };
        if let Some(release) = slot.release.take() {
            // SAFETY: This is the call that our caller meant to make.
            unsafe { release(request) };
        }
    }

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn prepare_request(
        _: *mut sys::rpc_rqst,
        buffer: *mut sys::xdr_buf,
    ) -> c_int {
        // SAFETY: The request is not queued for this buffer yet, so only its task changes it.
        let buffer = unsafe { &*buffer };
        match buffer.flags & sys::XDRBUF_SPARSE_PAGES {
            0 => 0,
            // SAFETY: As above.
            _ => unsafe { Self::fill_pages(buffer) },
        }
    }

    /// Allocates the pages that a reply's buffer leaves to its transport.
    ///
    /// # Safety
    ///
    /// The caller must be the task of the buffer's request, and nobody else use the buffer.
    #[cold]
    #[inline(never)]
    unsafe fn fill_pages(buffer: &sys::xdr_buf) -> c_int {
        let start = buffer.page_base as usize;
        for index in start / PAGE_SIZE..(start + buffer.page_len as usize).div_ceil(PAGE_SIZE) {
            // SAFETY: The array has an entry for each page of the buffer, and is the task's.
            let page = unsafe { &mut *buffer.pages.add(index) };
            if page.is_null() {
                // SAFETY: It has no requirements. The RPC's caller frees the page.
                *page = unsafe { sys::rpc_alloc_page() };
            }
            if page.is_null() {
                return ENOMEM.to_errno();
            }
        }
        0
    }

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn send_request(request: *mut sys::rpc_rqst) -> c_int {
        // SAFETY: The request is pinned.
        let (xprt, is_answer) = unsafe { ((*request).rq_xprt, (*request).rq_buffer.is_null()) };
        // SAFETY: The transport is a `T`.
        let own = unsafe { Own::<T>::of(xprt) };
        // SAFETY: The transport is live.
        if !unsafe { sys::xprt_connected(xprt) } {
            return ENOTCONN.to_errno();
        }
        let sent = match is_answer {
            // SAFETY: We are in `send_request`.
            true => own.transport.answer(unsafe { Outgoing::new(request) }),
            // SAFETY: As above, and a request with buffers is a slot's.
            false => unsafe { Self::send_call(Slot::of(request), own) },
        };
        if sent == Err(ENOTCONN) {
            own.xprt.disconnect();
        }
        from_result(|| sent.map(|()| 0))
    }

    /// # Safety
    ///
    /// The slot's request must be in `send_request`, on the transport `own`.
    #[inline]
    unsafe fn send_call(slot: &Slot, own: &Own<T>) -> Result {
        let (request, xprt) = (slot.request(), own.xprt.raw);
        // SAFETY: Both are live, and the write lock keeps the cookies still.
        if unsafe { (*request).rq_connect_cookie == (*xprt).connect_cookie } {
            // The server may yet answer the first copy, which holds a credit and perhaps keys.
            return Err(ENOTCONN);
        }
        // SAFETY: Both are live.
        if !unsafe { sys::xprt_request_get_cong(xprt, request) } {
            return Err(EBADSLT);
        }
        // SAFETY: The request is pinned, so its task does not use this field.
        let release = unsafe { &mut (*request).rq_release_snd_buf };
        if release.is_some() && slot.release.get().is_none() {
            slot.release.set(release.replace(Self::release_call));
        }
        // The reply, which can come before the send has returned, is timed from this.
        // SAFETY: The request is pinned, and only its sender changes this field.
        unsafe { (&raw mut (*request).rq_xtime).write_volatile(now_ns() as sys::ktime_t) };
        // SAFETY: By the caller's promise.
        let call = unsafe { Call::new(slot) }.ok_or(ENOTCONN)?;
        let call_layout = call.message().layout();
        own.transport.send(call)?;
        let len = call_layout.head + call_layout.pages + call_layout.tail;
        // SAFETY: The request is still pinned, and only its sender changes this count.
        unsafe { (*request).rq_xmit_bytes_sent += len };
        // SAFETY: The pin keeps the task.
        if !unsafe { sys::rpc_expects_reply((*request).rq_task) } {
            // Only a reply or a new connection returns the credit.
            own.xprt.disconnect();
        }
        Ok(())
    }

    /// A reply is overdue. Nothing else would notice a connection whose server has died.
    ///
    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn timer(xprt: *mut sys::rpc_xprt, _: *mut sys::rpc_task) {
        // SAFETY: The transport is a `T`.
        let own = unsafe { Own::<T>::of(xprt) };
        // The task is about to encode its call again, and must not get the old one's reply.
        own.transport.close();
        own.xprt.disconnect();
    }

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn close(xprt: *mut sys::rpc_xprt) {
        // SAFETY: The transport is a `T`.
        unsafe { Own::<T>::of(xprt) }.transport.close();
        // SAFETY: The transport is live, and our caller has moved its cookie on.
        unsafe { sys::xprt_disconnect_done(xprt) };
    }

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn print_stats(xprt: *mut sys::rpc_xprt, file: *mut sys::seq_file) {
        // SAFETY: The transport is a `T`, and the file is ours during the call.
        let (own, file) = unsafe { (Own::<T>::of(xprt), SeqFile::from_raw(file)) };
        own.transport.show(&own.xprt.statistics(), file);
    }

    /// Connecting allocates memory, and nothing is set aside for that.
    extern "C" fn enable_swap(_: *mut sys::rpc_xprt) -> c_int {
        EOPNOTSUPP.to_errno()
    }

    extern "C" fn disable_swap(_: *mut sys::rpc_xprt) {}

    /// # Safety
    ///
    /// See the module.
    unsafe extern "C" fn bc_maxpayload(xprt: *mut sys::rpc_xprt) -> usize {
        // SAFETY: The transport is a `T`.
        let own = unsafe { Own::<T>::of(xprt) };
        own.transport.callback_limit().min(PAGE_SIZE)
    }

    /// NFS takes its absence to mean that there is no backchannel. Callbacks allocate as they come.
    extern "C" fn bc_setup(_: *mut sys::rpc_xprt, _: c_uint) -> c_int {
        0
    }

    extern "C" fn bc_num_slots(_: *mut sys::rpc_xprt) -> c_uint {
        CALLBACK_SLOTS
    }

    /// # Safety
    ///
    /// `request` must be a slot's, of a transport that is a `T`, and belong to a task for `'a`.
    #[inline]
    unsafe fn parts<'a>(request: *mut sys::rpc_rqst) -> (&'a Slot, &'a Own<T>) {
        // SAFETY: By the caller's promise; the task holds the transport.
        unsafe { (Slot::of(request), Own::of((*request).rq_xprt)) }
    }
}
