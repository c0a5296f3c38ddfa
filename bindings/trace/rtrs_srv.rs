// SPDX-License-Identifier: GPL-2.0

//! The events of `rtrs_srv.h`.

#![allow(unsafe_code)]

#[path = "event.rs"]
mod event;

pub(crate) use event::sys::{RTRS_SRV_CLOSING as CLOSING, RTRS_SRV_CONNECTED as CONNECTED};

event::events! {
    send_io_resp_imm[session, sessname](
        state: u32, msg_id: u32, write: bool, always_invalidate: bool, errno: i32,
    );
}
