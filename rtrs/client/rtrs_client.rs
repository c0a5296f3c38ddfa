// SPDX-License-Identifier: GPL-2.0

//! The RTRS client: requests and replies over one or more RDMA paths to a server.
//!
//! Open a [`Session`], then hand requests to its [`Transport`]. The session keeps its paths
//! connected, and moves requests off a path that fails.

#![deny(unsafe_code)]

mod address;
mod call;
mod conn;
mod connect;
mod history;
mod link;
mod lost;
mod path;
mod permits;
mod roster;
mod session;
mod settings;
mod slot;
mod stats;
mod sysfs;
mod trace;
mod transport;

pub use address::PathAddress;
pub use rtrs::proto::io::Direction;
pub use session::{Config, Events, Session};
pub use transport::{Epoch, Limits, Queue, Refusal, Transport};

use base::linux::{prelude::*, sync::Arc};
use base::{sync::Rcu, sysfs::Class};
use rtrs::proto::failover;

base::module! {
    type: Client,
    name: "rtrs_client",
    description: "RDMA transport (RTRS) client",
    params: {
        extensions: bool {
            default: true,
            mode: 0o644,
            description: "Offer the wire extensions on new connections (default: Y)",
        },
        failover_delay_ms: u32 {
            default: failover::DEFAULT_DELAY,
            mode: 0o644,
            description: "How long requests wait for a C server to drop a silent path (default: 40000)",
            check: |delay| *delay <= 3_600_000,
        },
    },
}

static CLASS: Rcu<Arc<Class>> = Rcu::new();

struct Client;

impl base::linux::Module for Client {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let class = Class::new(c"rtrs-client", module)?;
        CLASS.replace(Some(KBox::new(class, GFP_KERNEL)?));
        Ok(Self)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        CLASS.replace(None);
    }
}
