// SPDX-License-Identifier: GPL-2.0

//! The RTRS client: requests and replies over one or more RDMA paths to a server.
//!
//! Open a [`Session`], then hand requests to its [`Transport`]. The session keeps its paths
//! connected, and moves requests off a path that fails.
//!
//! # Lock order
//!
//! 1. `PathSet::members`, which no path's thread takes.
//! 2. One of `Path::control`, `Multipath::inner`, `Fencer::turn`, `Shared::permits`,
//!    `SessionKeys::keys`, `Permits::sleeper` and `PathSelector::loaded`.
//!    [`Events::connectivity_changed`] runs under the second.
//! 3. `LostLinks::list`, or a [`Dialer`](rtrs::Dialer)'s.
//! 4. A connection's send queue. From here on they are spinlocks, with interrupts off.
//! 5. A `Slot`.
//! 6. That of [`Health`](rtrs::Health).
//!
//! A request is completed with no spinlock held.

#![deny(unsafe_code)]

mod abandoned;
mod address;
mod by_chunk;
mod by_mail;
mod call;
mod conn;
mod connect;
mod events;
mod fence;
mod handshake;
mod history;
mod keys;
mod link;
mod link_state;
mod lost;
mod multipath;
mod outbox;
mod owner;
mod path;
mod path_set;
mod permits;
mod proof;
mod request;
mod selector;
mod session;
mod settings;
mod shared;
mod slot;
mod stats;
mod supervise;
mod sysfs;
mod trace;
mod transport;

pub use address::PathAddress;
pub use events::Events;
pub use request::{Epoch, Limits, Queue, Refusal, Share};
pub use rtrs::proto::io::Direction;
pub use session::{Config, Session};
pub use transport::Transport;

use base::{prelude::*, reserve::Reserve, sysfs::Class};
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

impl Module for Client {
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
