// SPDX-License-Identifier: GPL-2.0

//! What connections and datagrams have in common: a queue pair, and posting to it.

use crate::{check, sys, Id, ProtectionDomain};
use std::{io, ops::Range, ptr, rc::Rc};

const QUEUE_DEPTH: u32 = 63;

/// # Invariants
///
/// `qp` is the live queue pair of `id`, made in `domain`, and only this destroys it.
pub(crate) struct QueuePair {
    qp: *mut sys::ibv_qp,
    pub(crate) id: Rc<Id>,
    pub(crate) domain: Rc<ProtectionDomain>,
}

impl QueuePair {
    pub(crate) fn new(
        id: Rc<Id>,
        domain: &Rc<ProtectionDomain>,
        qp_type: sys::ibv_qp_type,
    ) -> io::Result<Self> {
        // SAFETY: The id is live.
        let queue_pair = || unsafe { (*id.raw).qp };
        if id.device()? != domain.id.device()? || !queue_pair().is_null() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut attributes = sys::ibv_qp_init_attr {
            send_cq: domain.cq,
            recv_cq: domain.cq,
            cap: sys::ibv_qp_cap {
                max_send_wr: QUEUE_DEPTH,
                max_recv_wr: QUEUE_DEPTH,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type,
            sq_sig_all: 1,
            ..Default::default()
        };
        // SAFETY: All are live and of one device, and the queue pair is destroyed before them.
        check(unsafe { sys::rdma_create_qp(id.raw, domain.pd, &mut attributes) })?;
        Ok(Self {
            qp: queue_pair(),
            id,
            domain: domain.clone(),
        })
    }

    /// Posts `buffer` for a message.
    pub(crate) fn receive(&self, tag: u64, buffer: Range<usize>) -> io::Result<()> {
        let post = (self.domain.driver().post_recv).ok_or(io::ErrorKind::Unsupported)?;
        let mut segment = self.domain.segment(buffer);
        let mut request = sys::ibv_recv_wr {
            wr_id: tag,
            next: ptr::null_mut(),
            sg_list: &mut segment,
            num_sge: 1,
        };
        // SAFETY: The queue pair is live and this driver's, which keeps none of the pointers. The
        // buffer outlives the queue pair.
        check(unsafe { post(self.qp, &mut request, &mut ptr::null_mut()) })
    }

    /// Posts `request`, with `bytes` as its data.
    ///
    /// # Safety
    ///
    /// `request` must suit the queue pair's type, and what it points to outlive the queue pair.
    pub(crate) unsafe fn send(
        &self,
        mut request: sys::ibv_send_wr,
        bytes: Range<usize>,
    ) -> io::Result<()> {
        let post = (self.domain.driver().post_send).ok_or(io::ErrorKind::Unsupported)?;
        let mut segment = self.domain.segment(bytes);
        request.num_sge = (segment.length != 0).into();
        request.sg_list = &mut segment;
        // SAFETY: As for `receive`, and by the caller's promise.
        check(unsafe { post(self.qp, &mut request, &mut ptr::null_mut()) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: The id is live, and its queue pair is ours.
        unsafe { sys::rdma_destroy_qp(self.id.raw) };
    }
}
