// SPDX-License-Identifier: GPL-2.0

//! What goes into the `rnbd_srv` trace events.

#[path = "../../bindings/trace/rnbd_srv.rs"]
mod events;

use crate::proto::{
    io::Io,
    message::{Open, VERSION},
    name::Name,
};
use base::prelude::*;
use rtrs_server::{Direction, Request};

pub(crate) fn created(session: &Name, queue_depth: usize) {
    events::create_sess(|emit| emit(session, queue_depth as u32));
}

pub(crate) fn destroyed(session: &Name, queue_depth: usize) {
    events::destroy_sess(|emit| emit(session, queue_depth as u32));
}

/// The client has `offered` a protocol version, and gets the `agreed` one.
pub(crate) fn greeted(session: &Name, offered: u8, agreed: u8) {
    events::process_msg_sess_info(|emit| emit(session, agreed, offered, VERSION));
}

pub(crate) fn open(session: &Name, open: &Open) {
    events::process_msg_open(|emit| emit(session, &open.name, open.mode as u8));
}

pub(crate) fn close(session: &Name, device: u32) {
    events::process_msg_close(|emit| emit(session, device));
}

/// An I/O message has arrived, and has not been checked yet.
#[inline(always)]
pub(crate) fn io(session: &Name, version: &Atomic<u32>, request: &Request, message: &[u8]) {
    events::process_rdma(|emit| {
        if let Ok(io) = Io::decode(message) {
            emit(
                session,
                request.id() as u32,
                request.direction() == Direction::Write,
                version.load(Relaxed) as u8,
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
