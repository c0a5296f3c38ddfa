// SPDX-License-Identifier: GPL-2.0

//! The events of `rnbd_srv.h`.

#![allow(unsafe_code)]

#[path = "event.rs"]
mod event;

event::events! {
    create_sess[sessname](qdepth: u32);
    destroy_sess[sessname](qdepth: u32);
    process_msg_sess_info[sessname](proto_ver: u8, clt_ver: u8, srv_ver: u8);
    process_msg_open[sessname, dev_name](access_mode: u8);
    process_msg_close[sessname](device_id: u32);
    process_rdma[sessname](
        msg_id: u32, write: bool, ver: u8, device_id: u32, sector: u64, bi_size: u32, flags: u32,
        ioprio: u16, datalen: u32, usrlen: u32,
    );
}
