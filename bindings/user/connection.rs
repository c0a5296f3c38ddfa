// SPDX-License-Identifier: GPL-2.0

//! A reliable connection and its work requests.

use crate::{
    check,
    cm::{private_len, Id},
    domain::{ProtectionDomain, Remote},
    queue_pair::QueuePair,
    sys,
};
use std::{io, ops::Range, rc::Rc};

/// The retry count that stands for no limit.
const FOR_EVER: u8 = 7;

/// An id with a queue pair. Ranges are in the memory of its [`ProtectionDomain`].
pub struct Connection(QueuePair);

impl Connection {
    /// Gives a queue pair to `id`, which has a route or has come with a request.
    pub fn new(id: Rc<Id>, domain: &Rc<ProtectionDomain>) -> io::Result<Self> {
        QueuePair::new(id, domain, sys::IBV_QPT_RC).map(Self)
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
        check(unsafe { sys::rdma_connect(self.0.id.raw, &mut parameters) })
    }

    /// Accepts the peer's request, with private `data`.
    pub fn accept(&self, data: &[u8]) -> io::Result<()> {
        let mut parameters = Self::parameters(data)?;
        // SAFETY: As for `connect`.
        check(unsafe { sys::rdma_accept(self.0.id.raw, &mut parameters) })
    }

    /// Closes the connection, or confirms that the peer has. Does nothing if it never came up.
    pub fn disconnect(&self) {
        // SAFETY: The id is live.
        unsafe { sys::rdma_disconnect(self.0.id.raw) };
    }

    /// Posts `buffer` for a message.
    pub fn receive(&self, tag: u64, buffer: Range<usize>) -> io::Result<()> {
        self.0.receive(tag, buffer)
    }

    /// Sends `bytes`: as an RDMA write if there is a `target`, or else as a message.
    pub fn send(
        &self,
        tag: u64,
        bytes: Range<usize>,
        target: Option<Remote>,
        immediate: Option<u32>,
    ) -> io::Result<()> {
        let mut request = sys::ibv_send_wr {
            wr_id: tag,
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
        // SAFETY: It is a request for a reliable connection, and points to nothing.
        unsafe { self.0.send(request, bytes) }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
    }
}
