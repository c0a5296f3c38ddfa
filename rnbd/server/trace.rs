// SPDX-License-Identifier: GPL-2.0

//! What goes into the `rnbd_srv` trace events.

#[path = "../../bindings/trace/rnbd_srv.rs"]
mod events;

use base::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rtrs_server::{Direction, Request};

use crate::proto::{
    io::Io,
    message::{Open, VERSION},
    name::Name,
};

/// Traces one session, and keeps what only its events need.
pub(crate) struct Tracer {
    queue_depth: u32,
    version: AtomicU8,
}

impl Tracer {
    pub(crate) fn new(queue_depth: usize) -> Self {
        Self {
            queue_depth: queue_depth as u32,
            version: AtomicU8::new(0),
        }
    }

    pub(crate) fn created(&self, session: &Name) {
        events::create_sess(|emit| emit(session, self.queue_depth));
    }

    pub(crate) fn destroyed(&self, session: &Name) {
        events::destroy_sess(|emit| emit(session, self.queue_depth));
    }

    /// The client has `offered` a protocol version, and gets the `agreed` one.
    pub(crate) fn greeted(&self, session: &Name, offered: u8, agreed: u8) {
        self.version.store(agreed, Relaxed);
        events::process_msg_sess_info(|emit| emit(session, agreed, offered, VERSION));
    }

    pub(crate) fn open(&self, session: &Name, open: &Open) {
        events::process_msg_open(|emit| emit(session, &open.name, open.mode as u8));
    }

    pub(crate) fn close(&self, session: &Name, device: u32) {
        events::process_msg_close(|emit| emit(session, device));
    }

    /// An I/O message has arrived, and has not been checked yet.
    #[inline(always)]
    pub(crate) fn io(&self, session: &Name, request: &Request, message: &[u8]) {
        events::process_rdma(|emit| {
            if let Ok(io) = Io::decode(message) {
                emit(
                    session,
                    request.id() as u32,
                    request.direction() == Direction::Write,
                    self.version.load(Relaxed),
                    io.device,
                    io.sector,
                    io.bytes,
                    io.operation as u32 | io.flags,
                    io.priority,
                    request.data_len() as u32,
                    message.len() as u32,
                );
            }
        });
    }
}
