// SPDX-License-Identifier: GPL-2.0

//! The RNBD server: block devices for remote clients.

#![deny(unsafe_code)]

use base::sysfs::{Class, Dir};
use kernel::{prelude::*, sync::Arc};

mod export;
mod io;
mod policy;
#[allow(dead_code, unreachable_pub, reason = "shared with the client")]
#[path = "../proto/mod.rs"]
mod proto;
mod quota;
mod server;
mod session;
mod shares;
mod sysfs;
mod table;
mod trace;

use server::{Server, Service};

base::display!(proto::name::Name);
base::display!(proto::allow::Clients);
base::display!(proto::allow::Rule);

base::module! {
    type: RnbdServer,
    name: "rnbd_server",
    description: "RDMA network block device server",
    params: {
        port_nr: u16 {
            default: 1234,
            mode: 0o444,
            description: "The port to listen on",
        },
        dev_search_path: base::param::Text {
            default: "/",
            mode: 0o444,
            description: "The directory that holds the devices; may end in %SESSNAME%",
        },
        access_control: bool {
            default: false,
            mode: 0o444,
            description: "Admit no client until the allow-list has a rule for it",
        },
        max_devices: u32 {
            default: 64 << 10,
            mode: 0o644,
            description: "Devices that all sessions together may have open",
        },
        extensions: bool {
            default: true,
            mode: 0o644,
            description: "Tell clients which disk and which boot they are talking to",
        },
    },
}

struct RnbdServer {
    listener: Option<rtrs_server::Server>,
    server: Arc<Server>,
    _ctl: Dir,
}

impl kernel::Module for RnbdServer {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let server = Server::new()?;
        let ctl =
            Class::new(c"rnbd-server", module)?.device(b"ctl", server.clone(), &sysfs::CTL)?;
        server.shares.set_dir(Some(ctl.empty_child(b"devices")?));
        let mut this = Self {
            listener: None,
            server: server.clone(),
            _ctl: ctl,
        };
        let service = Arc::new(Service(server), GFP_KERNEL)?;
        let port = params::port_nr.get();
        this.listener = Some(rtrs_server::Server::listen(port, service)?);
        Ok(this)
    }
}

impl Drop for RnbdServer {
    fn drop(&mut self) {
        self.listener = None;
        self.server.shares.set_dir(None);
        // The last bio may have ended in a task that is still in our code.
        base::thread::wait_for_preempted();
    }
}
