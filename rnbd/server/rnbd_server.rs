// SPDX-License-Identifier: GPL-2.0

//! The RNBD server: block devices for remote clients.

#![deny(unsafe_code)]

use base::linux::{prelude::*, sync::Arc};
use base::sysfs::{Class, Dir};

mod claims;
mod claims_file;
mod export;
mod handler;
mod ids;
mod io;
mod label;
mod paths;
mod policy;
#[allow(dead_code, unreachable_pub, reason = "shared with the client")]
#[path = "../proto/mod.rs"]
mod proto;
mod quota;
mod refused;
mod register;
mod server;
mod session;
mod shares;
mod sysfs;
mod table;
mod trace;
mod watch;

use handler::Service;
use server::Server;
use watch::Watch;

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
            default: true,
            mode: 0o444,
            description: "Admit no client until the allow-list has a rule for it",
        },
        claims_file: base::param::Text {
            default: "/etc/rnbd/claims",
            mode: 0o444,
            description: "Where the record of each device's writers is kept",
        },
        exclusive: bool {
            default: true,
            mode: 0o644,
            description: "Keep this host's own users off a device that a client maps for writing",
        },
        max_devices: u32 {
            default: 64 << 10,
            mode: 0o644,
            description: "Devices that all sessions together may have open",
        },
        extensions: bool {
            default: true,
            mode: 0o644,
            description: "Tell Rust clients what each device is, and what becomes of it",
        },
    },
}

struct RnbdServer {
    listener: Option<rtrs_server::Server>,
    watch: Option<Watch>,
    server: Arc<Server>,
    ctl: Dir,
}

impl base::linux::Module for RnbdServer {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let server = Server::new()?;
        let class = Class::new(c"rnbd-server", module)?;
        let mut this = Self {
            listener: None,
            watch: None,
            server: server.clone(),
            ctl: class.device(b"ctl", Arc::new(server.clone(), GFP_KERNEL)?, &sysfs::CTL)?,
        };
        sysfs::add_listings(&mut this.ctl, &server)?;
        (server.shares).set_dir(Some(this.ctl.empty_child(b"devices")?));
        // The devices that are there are held again by the time that the load returns.
        server.tend()?;
        this.watch = Some(Watch::start(server.clone())?);
        let service = Arc::new(Service(server), GFP_KERNEL)?;
        let port = params::port_nr.get();
        this.listener = Some(rtrs_server::Server::listen(port, service)?);
        Ok(this)
    }
}

impl Drop for RnbdServer {
    fn drop(&mut self) {
        self.listener = None;
        self.watch = None;
        self.server.claims.close();
        self.server.shares.set_dir(None);
        // The last bio may have ended in a task that is still in our code.
        base::thread::wait_for_preempted();
    }
}
