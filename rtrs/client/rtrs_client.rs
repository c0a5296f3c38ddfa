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
use base::{reserve::Reserve, sync::Rcu, sysfs::Class};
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
            description: "Longest wait for a C server to drop a silent path (default: 0, no limit)",
            check: |delay| *delay <= 3_600_000,
        },
        reserve_mb: u32 {
            default: 0,
            mode: 0o444,
            description: "MiB set aside for reconnecting when memory is short (default: 0, 8 and 1 per CPU)",
        },
    },
}

static CLASS: Rcu<Arc<Class>> = Rcu::new();
static RESERVE: Rcu<Arc<Reserve>> = Rcu::new();

/// By default, enough for one link, which has a connection for each CPU.
fn reserve_bytes() -> Result<usize> {
    let memory = base::pages::total_bytes();
    let bytes = match u64::from(params::reserve_mb.get()) << 20 {
        0 => ((8 + base::cpu::ids() as u64) << 20).min(memory / 16),
        chosen if chosen <= memory / 4 => chosen,
        _ => {
            pr_err!("reserve_mb may be at most a quarter of the memory\n");
            return Err(EINVAL);
        }
    };
    Ok(bytes.try_into()?)
}

struct Client;

impl base::linux::Module for Client {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let reserve = KBox::new(Reserve::new(reserve_bytes()?)?, GFP_KERNEL)?;
        let class = Class::new(c"rtrs-client", module)?;
        CLASS.replace(Some(KBox::new(class, GFP_KERNEL)?));
        RESERVE.replace(Some(reserve));
        Ok(Self)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        CLASS.replace(None);
        RESERVE.replace(None);
    }
}
