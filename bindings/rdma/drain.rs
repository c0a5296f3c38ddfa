// SPDX-License-Identifier: GPL-2.0

//! Learning that a queue pair in the error state has flushed its queues.
//!
//! `ib_drain_qp` sleeps for each queue in turn: for 20 ms on irdma, and for 100 ms if the queue is
//! polled. A path has hundreds of queues, so here they all get their markers first.

use crate::sys;
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::atomic::{Acquire, Atomic, Relaxed, Release},
    time::{delay::fsleep, Delta},
};

const FIRST_PAUSE_US: i64 = 50;
const LONGEST_PAUSE_US: i64 = 10_000;

/// The last work request of a queue. Its `wr_cqe` points to this.
#[repr(C)]
struct Marker {
    cqe: sys::ib_cqe,
    queued: Atomic<bool>,
}

impl Marker {
    fn new() -> Self {
        Self {
            cqe: sys::ib_cqe {
                done: Some(Self::done),
            },
            queued: Atomic::new(false),
        }
    }

    /// Returns the `wr_cqe` for its work request.
    fn queue(&self) -> *mut sys::ib_cqe {
        self.queued.store(true, Relaxed);
        ptr::from_ref(self).cast_mut().cast()
    }

    /// # Safety
    ///
    /// Only ib_core may call this, for a work request of [`Markers::post`].
    unsafe extern "C" fn done(_: *mut sys::ib_cq, wc: *mut sys::ib_wc) {
        // SAFETY: The completion is valid during the call. Its `ib_cqe` begins a marker, which
        // outlives the completion queue.
        let marker = unsafe { &*sys::completed_cqe(&*wc).cast::<Self>() };
        marker.queued.store(false, Release);
    }
}

/// The markers of one queue pair.
pub(crate) struct Markers {
    receive: Marker,
    send: Marker,
}

impl Markers {
    pub(crate) fn new() -> Self {
        Self {
            receive: Marker::new(),
            send: Marker::new(),
        }
    }

    /// Marks the end of the receive queue, and if `qp` is `reliable` that of the send queue. That
    /// takes an RDMA write, which datagrams do not have.
    ///
    /// # Safety
    ///
    /// `qp` must be live and in the error state, and get no other post from now on. The markers
    /// must stay in place until its completion queue has been freed.
    pub(crate) unsafe fn post(&self, qp: *mut sys::ib_qp, reliable: bool) -> Result {
        let mut receive = sys::ib_recv_wr::default();
        sys::set_recv_cqe(&mut receive, self.receive.queue());
        // SAFETY: By the caller's promises. The request names no memory, and outlives the call.
        to_result(unsafe { sys::ib_post_recv(qp, &receive, ptr::null_mut()) })?;
        if !reliable {
            return Ok(());
        }
        let mut write = sys::ib_rdma_wr::default();
        write.wr.opcode = sys::ib_wr_opcode_IB_WR_RDMA_WRITE;
        sys::set_send_cqe(&mut write.wr, self.send.queue());
        // SAFETY: As above, and an `ib_rdma_wr` begins with its `ib_send_wr`.
        to_result(unsafe { sys::ib_post_send(qp, ptr::from_ref(&write).cast(), ptr::null_mut()) })
    }

    /// Whether those that were posted have completed, and so has all that came before them.
    pub(crate) fn have_passed(&self) -> bool {
        !self.receive.queued.load(Acquire) && !self.send.queued.load(Acquire)
    }
}

/// Sleeps until `is_done` says so. Nothing announces a completion on a queue that is polled.
pub(crate) fn poll_until(mut is_done: impl FnMut() -> bool) {
    let mut pause = FIRST_PAUSE_US;
    while !is_done() {
        fsleep(Delta::from_micros(pause));
        pause = (pause + pause / 2).min(LONGEST_PAUSE_US);
    }
}
