// SPDX-License-Identifier: GPL-2.0

//! A reliable connection and its work requests.

use crate::{check, cm::private_len, sys, Domain, Id};
use std::{io, ops::Range, ptr, rc::Rc};

const QUEUE_DEPTH: u32 = 63;
/// The retry count that stands for no limit.
const FOR_EVER: u8 = 7;

/// Memory that can be the target of an RDMA write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// Its first byte's address.
    pub address: u64,
    /// The key that opens it.
    pub key: u32,
}

/// An id with a queue pair. Ranges are in the memory of its [`Domain`].
///
/// # Invariants
///
/// `qp` is the live queue pair of `id`, made in `domain`, and only this destroys it.
pub struct Connection {
    qp: *mut sys::ibv_qp,
    id: Rc<Id>,
    domain: Rc<Domain>,
}

impl Connection {
    /// Gives a queue pair to `id`, which has a route or has come with a request.
    pub fn new(id: Rc<Id>, domain: &Rc<Domain>) -> io::Result<Self> {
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
            qp_type: sys::IBV_QPT_RC,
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

    fn parameters(data: &[u8]) -> io::Result<sys::rdma_conn_param> {
        Ok(sys::rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: private_len(data)?,
            retry_count: FOR_EVER,
            rnr_retry_count: FOR_EVER,
            ..Default::default()
        })
    }

    /// Asks the peer to connect, with private `data`.
    pub fn connect(&self, data: &[u8]) -> io::Result<()> {
        let mut parameters = Self::parameters(data)?;
        // SAFETY: The id is live, and the call copies the data, which fits its buffer.
        check(unsafe { sys::rdma_connect(self.id.raw, &mut parameters) })
    }

    /// Accepts the peer's request, with private `data`.
    pub fn accept(&self, data: &[u8]) -> io::Result<()> {
        let mut parameters = Self::parameters(data)?;
        // SAFETY: As for `connect`.
        check(unsafe { sys::rdma_accept(self.id.raw, &mut parameters) })
    }

    /// Closes the connection, or confirms that the peer has. Does nothing if it never came up.
    pub fn disconnect(&self) {
        // SAFETY: The id is live.
        unsafe { sys::rdma_disconnect(self.id.raw) };
    }

    /// Posts `buffer` for a message.
    pub fn receive(&self, tag: u64, buffer: Range<usize>) -> io::Result<()> {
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

    /// Sends `bytes`: as an RDMA write if there is a `target`, or else as a message.
    pub fn send(
        &self,
        tag: u64,
        bytes: Range<usize>,
        target: Option<Remote>,
        immediate: Option<u32>,
    ) -> io::Result<()> {
        let post = (self.domain.driver().post_send).ok_or(io::ErrorKind::Unsupported)?;
        let mut segment = self.domain.segment(bytes);
        let mut request = sys::ibv_send_wr {
            wr_id: tag,
            num_sge: (segment.length != 0).into(),
            sg_list: &mut segment,
            opcode: match (target, immediate) {
                (None, None) => sys::IBV_WR_SEND,
                (None, Some(_)) => sys::IBV_WR_SEND_WITH_IMM,
                (Some(_), None) => sys::IBV_WR_RDMA_WRITE,
                (Some(_), Some(_)) => sys::IBV_WR_RDMA_WRITE_WITH_IMM,
            },
            ..Default::default()
        };
        request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
        let target = target.unwrap_or_default();
        request.wr.rdma.remote_addr = target.address;
        request.wr.rdma.rkey = target.key;
        // SAFETY: As for `receive`.
        check(unsafe { post(self.qp, &mut request, &mut ptr::null_mut()) })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
        // SAFETY: The id is live, and its queue pair is ours.
        unsafe { sys::rdma_destroy_qp(self.id.raw) };
    }
}
