// SPDX-License-Identifier: GPL-2.0

//! The events of `rtrs_clt.h`.

#![allow(unsafe_code)]

#[path = "event.rs"]
mod event;

pub(crate) use event::sys::{
    RTRS_CLT_CLOSED as CLOSED, RTRS_CLT_CLOSING as CLOSING, RTRS_CLT_CONNECTED as CONNECTED,
    RTRS_CLT_CONNECTING as CONNECTING, RTRS_CLT_DEAD as DEAD,
    RTRS_CLT_RECONNECTING as RECONNECTING,
};

event::events! {
    rtrs_rdma_error_recovery[session, sessname](
        state: u32, attempts: i32, max_attempts: i32, fail_cnt: i32, success_cnt: i32,
    );
    rtrs_clt_reconnect_work[session, sessname](
        state: u32, attempts: i32, max_attempts: i32, fail_cnt: i32, success_cnt: i32,
    );
    rtrs_clt_close_conns[session, sessname](
        state: u32, attempts: i32, max_attempts: i32, fail_cnt: i32, success_cnt: i32,
    );
    rtrs_clt_submit[session, sessname](
        msg_id: u32, cid: u32, write: bool, datalen: u32, usrlen: u32, resent: bool,
    );
    rtrs_clt_complete[session, sessname](msg_id: u32, errno: i32);
}
