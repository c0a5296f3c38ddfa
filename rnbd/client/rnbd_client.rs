// SPDX-License-Identifier: GPL-2.0

//! The RNBD client: remote block devices as `/dev/rnbdN`.
//!
//! Locks nest in two chains. One is `Client::sessions`, `Session::devices`, `AdminQueue::queue`. In
//! the other, `Device::state` comes before `Client::links`, `LazyPool::making` and
//! `ServerCache::gate`. Only the last is taken for I/O, and only while that is held or stopped. None
//! is held while waiting for the server. `Session::scans` and `Client::discovered` are taken alone.

#![deny(unsafe_code)]

use base::{
    prelude::*,
    sysfs::{Class, Dir},
};

mod admin;
mod admin_queue;
mod cache;
mod channel;
mod client;
mod copies;
mod device;
mod discover;
mod errors;
mod histogram;
mod in_flight;
mod keeper;
mod map;
mod own_io;
mod pool;
mod protection;
#[allow(dead_code, unreachable_pub, reason = "shared with the server")]
#[path = "../proto/mod.rs"]
mod proto;
mod session;
mod sysfs;
mod wakeups;
mod workers;

use client::Client;

base::display!(proto::name::Name);
base::display!(proto::clients::Clients);
base::display!(proto::status::Cause);
base::display!(proto::options::BadOption<'_>);

base::module! {
    type: RnbdClient,
    name: "rnbd_client",
    description: "RDMA network block device client",
    params: {
        copy_pool_kb: u32 {
            default: 64 << 10,
            mode: 0o444,
            description: "Memory for copies of writes that a server has not flushed, in KiB",
        },
    },
}

struct RnbdClient {
    client: Arc<Client>,
    _ctl: Dir,
}

impl Module for RnbdClient {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::new(module)?;
        let class = Class::new(c"rnbd-client", module)?;
        // A udev rule may write to `map_device` as soon as it exists, and then waits here.
        let mut links = client.links.lock();
        let mut ctl = class.device(b"ctl", Arc::new(client.clone(), GFP_KERNEL)?, &map::CTL)?;
        let of_list = client.clone();
        let created = (ctl.add_listing(c"discovered", move |lines| {
            lines.append(&of_list.discovered.lock())
        }))
        .and_then(|()| ctl.empty_child(b"devices").map(|dir| *links = Some(dir)));
        // Removing `ctl` would wait for that write.
        drop(links);
        created?;
        Ok(Self { client, _ctl: ctl })
    }
}

impl Drop for RnbdClient {
    fn drop(&mut self) {
        self.client.shut_down();
        // The last request may have ended in a task that is still in our code.
        base::thread::wait_for_preempted();
    }
}
