// SPDX-License-Identifier: GPL-2.0

//! The RTRS server: accepts sessions over RDMA and hands their requests to a [`Service`].
//!
//! Locks are taken in this order:
//!
//! 1. the directory's mutex, or a link's `connections`
//! 2. a link's `control` or `tasks`, a [`Quota`], or a connection's send queue
//! 3. a slot's `state`
//! 4. a gate
//! 5. those inside `Health` and `Bell`
//!
//! [`Service::open_session`] runs under the directory's mutex, a [`SessionHandler`] under no lock.

#![deny(unsafe_code)]

mod accept;
mod admit;
mod chunk;
mod conn;
mod directory;
mod evidence;
mod fence;
mod grant;
mod limits;
mod link;
mod mailbox;
mod outbox;
mod owner;
mod proof;
mod quota;
mod receive;
mod session;
mod setup;
mod slot;
mod sysfs;
mod trace;

pub use accept::Server;
pub use conn::{Request, SessionHandler};
pub use directory::Service;
pub use link::Path;
pub use quota::{Account, Charge, Quota};
pub use rtrs::proto::{address::Address, io::Direction};
pub use rtrs::{Fingerprint, Key, Keys};
pub use session::MAX_LANES;

use base::{prelude::*, sysfs::Class};
use rtrs::proto::heartbeat;
use sysfs::CLASS;

base::module! {
    type: RtrsServer,
    name: "rtrs_server",
    description: "RDMA transport (RTRS) server",
    params: {
        always_invalidate: bool {
            default: true,
            mode: 0o444,
            description: "Keep a client from changing a request's data while it is in use (default: Y)",
        },
        max_chunk_size: u32 {
            default: 128 << 10,
            mode: 0o444,
            description: "Bytes in a request's buffer; a power of two (default: 131072)",
        },
        sess_queue_depth: u32 {
            default: 512,
            mode: 0o444,
            description: "Requests that a session may have in flight (default: 512)",
        },
        heartbeat_timeout_ms: u32 {
            default: heartbeat::DEFAULT_TIMEOUT,
            mode: 0o644,
            description: "How long a path may be silent (default: 35000)",
            check: |timeout| heartbeat::TIMEOUTS.contains(timeout),
        },
        handshake_timeout_ms: u32 {
            default: 30_000,
            mode: 0o644,
            description: "How long a path may take to connect (default: 30000)",
            check: |timeout| heartbeat::TIMEOUTS.contains(timeout),
        },
        max_sessions: u32 {
            default: 1024,
            mode: 0o644,
            description: "Sessions that all clients together may have (default: 1024)",
        },
        max_paths: u32 {
            default: 1024,
            mode: 0o644,
            description: "Paths that all clients together may have (default: 1024)",
        },
        max_connections: u32 {
            default: 256 << 10,
            mode: 0o644,
            description: "Connections that all paths together may have (default: 262144)",
        },
        max_memory_mb: u32 {
            default: 0,
            mode: 0o644,
            description: "MiB that all paths together may take (default: 0, half of the memory)",
        },
        extensions: bool {
            default: true,
            mode: 0o644,
            description: "Agree to the wire extensions on new connections (default: Y)",
        },
    },
}

struct RtrsServer;

impl Module for RtrsServer {
    fn init(module: &'static ThisModule) -> Result<Self> {
        limits::geometry()?;
        let class = Class::new(c"rtrs-server", module)?;
        CLASS.replace(Some(KBox::new(class, GFP_KERNEL)?));
        Ok(Self)
    }
}

impl Drop for RtrsServer {
    fn drop(&mut self) {
        CLASS.replace(None);
    }
}
