// SPDX-License-Identifier: GPL-2.0

//! Unreliable datagrams, multicast, and management datagrams.
//!
//! Everything starts from a [`Port`], and keeps it open. A [`Socket`] owns a queue pair there,
//! which others share as a [`Sender`]. A [`Buffer`] moves into the queue pair, and comes back
//! exactly once.
//!
//! A device's removal waits until its ports have been dropped: see [`PortEvent::Removed`].
//!
//! # Lock order
//!
//! A socket's only lock is its send queue's, in [`rdma`]. The lock of an answer that is awaited
//! comes after those of ib_core and rdma_cm, and nothing is taken under it.

mod buffer;
mod destination;
mod group;
pub mod mad;
mod path;
mod port;
mod sender;
mod socket;
mod source;
mod waiter;

pub use buffer::{Buffer, Refused};
pub use destination::{AddressHandle, Destination};
pub use group::{Group, Role};
pub use port::{Port, PortEvent, PortStatus, PortWatcher};
pub use sender::{Batch, Datagram, Handler, Sender};
pub use socket::{Config, Socket, State};
pub use source::Source;

use kernel::prelude::*;

base::module! {
    type: Datagrams,
    name: "rdma_rust_datagram",
    description: "Safe Rust RDMA datagrams, multicast and management datagrams",
}

struct Datagrams;

impl kernel::Module for Datagrams {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

/// The queue key that the connection manager gives to queue pairs and groups.
pub const DEFAULT_KEY: u32 = 0x0123_4567;

/// The bytes in the largest datagram of any port. Adapters accept that much whatever their MTU.
pub const MAX_MTU: usize = 4096;
