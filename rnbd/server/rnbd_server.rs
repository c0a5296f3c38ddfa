// SPDX-License-Identifier: GPL-2.0

//! The RNBD server: block devices for remote clients.
//!
//! Locks are taken in this order: `Server::staged`, a session's `ids`, the claims or the endings, a
//! session's `paths`, `Exporter::acl`. Nothing is taken under `Server::sessions`, a quota's lock,
//! `Exporter`'s `hosts`, `catalog` and `write_through`, or the lock of `DeviceDirs`. `Server::listener`
//! comes before all of these. I/O takes none of them, and none is held while waiting for an export.

#![deny(unsafe_code)]

use base::{
    prelude::*,
    sysfs::{Class, Dir},
};

mod acl;
mod backing;
mod catalog;
mod claims;
mod claims_file;
mod dirs;
mod discovery;
mod ending;
mod endings;
mod export;
mod exporter;
mod handler;
mod hosts;
mod ids;
mod io;
mod open;
mod paths;
#[allow(dead_code, unreachable_pub, reason = "shared with the client")]
#[path = "../proto/mod.rs"]
mod proto;
mod refused;
mod server;
mod session;
mod store;
mod sysfs;
mod table;
mod trace;
mod watch;

use dirs::DeviceDirs;
use endings::Closer;
use handler::Service;
use server::Server;
use watch::Watch;

base::display!(proto::name::Name);
base::display!(proto::clients::Clients);
base::display!(proto::host::Host);
base::display!(proto::allow::Rule);

base::module! {
    type: RnbdServer,
    name: "rnbd_server",
    description: "RDMA network block device server",
    params: {
        port_nr: u16 {
            default: 1234,
            mode: 0o444,
            description: "The port to listen on at first",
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

/// The fields are in the order of their removal.
struct RnbdServer {
    _listening: Listening,
    _watch: Watch,
    _closer: Closer,
    _ctl: Ctl,
}

/// Dropping it closes every session.
struct Listening(Arc<Server>);

impl Drop for Listening {
    fn drop(&mut self) {
        let listener = self.0.listener.lock().take();
        drop(listener);
    }
}

/// From when `ctl` exists, devices may be held.
struct Ctl {
    server: Arc<Server>,
    dir: Dir,
}

impl Module for RnbdServer {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let server = Server::new()?;
        let class = Class::new(c"rnbd-server", module)?;
        let mut ctl = Ctl {
            server: server.clone(),
            dir: class.device(b"ctl", Arc::new(server.clone(), GFP_KERNEL)?, &sysfs::CTL)?,
        };
        sysfs::add_listings(&mut ctl.dir, &server)?;
        let dirs = DeviceDirs::new(ctl.dir.empty_child(b"devices")?)?;
        // The devices that are there are held again by the time that the load returns.
        server.rescan()?;
        let closer = Closer::start(server.endings.clone())?;
        let watch = Watch::start(server.clone())?;
        let service = Arc::new(
            Service {
                server: server.clone(),
                dirs,
            },
            GFP_KERNEL,
        )?;
        let port = params::port_nr.get();
        let listener = rtrs_server::Server::listen(port, service)?;
        *server.listener.lock() = Some((port, listener));
        Ok(Self {
            _listening: Listening(server),
            _watch: watch,
            _closer: closer,
            _ctl: ctl,
        })
    }
}

impl Drop for Ctl {
    fn drop(&mut self) {
        self.server.exporter.claims.close();
        // The last bio may have ended in a task that is still in our code.
        base::thread::wait_for_preempted();
    }
}
