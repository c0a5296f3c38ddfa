// SPDX-License-Identifier: GPL-2.0

//! `bindings/rdma`, compiled from its own files over a [`fabric`] in memory.

#![allow(
    dead_code,
    private_interfaces,
    unreachable_pub,
    reason = "the files have parts that only `bindings/datagram` uses"
)]

pub mod fabric;
mod sys;

#[path = "../../rdma/adapter.rs"]
mod adapter;
#[path = "../../rdma/address.rs"]
mod address;
#[path = "../../rdma/cm.rs"]
mod cm;
#[path = "../../rdma/connection.rs"]
mod connection;
#[path = "../../rdma/direction.rs"]
mod direction;
#[path = "../../rdma/dma_buffer.rs"]
mod dma_buffer;
#[path = "../../rdma/dma_payload.rs"]
mod dma_payload;
#[path = "../../rdma/domain.rs"]
mod domain;
#[path = "../../rdma/drain.rs"]
mod drain;
#[path = "../../rdma/drivers.rs"]
mod drivers;
#[path = "../../rdma/edges.rs"]
mod edges;
#[path = "../../rdma/limits.rs"]
mod limits;
#[path = "../../rdma/listener.rs"]
mod listener;
#[path = "../../rdma/open_buffer.rs"]
mod open_buffer;
#[path = "../../rdma/queue_pair.rs"]
mod queue_pair;
#[path = "../../rdma/receive.rs"]
mod receive;
#[path = "../../rdma/region.rs"]
mod region;
#[path = "../../rdma/send.rs"]
mod send;
#[path = "../../rdma/send_ring.rs"]
mod send_ring;
#[path = "../../rdma/soft_poller.rs"]
mod soft_poller;
#[path = "../../rdma/strict.rs"]
mod strict;

pub use address::SocketAddress;
pub use cm::{Event, Id, Rejection, Watcher};
pub use connection::{Config, Connection, Polling};
pub use direction::Direction;
pub use dma_buffer::{DmaBuffer, Span};
pub use dma_payload::DmaPayload;
pub use domain::{ProtectionDomain, Quiet};
pub use drivers::Unfit;
pub use limits::Limits;
pub use listener::{Acceptor, ConnectRequest, Listener};
pub use open_buffer::OpenBuffer;
pub use queue_pair::{Completion, Failure, Handler, QueuePair};
pub use receive::{Received, Revocation};
pub use region::{MemoryRegion, Remote};
pub use send::{Piece, SendQueue};
pub use send_ring::Tag;

/// The parameters of `rdma_rust_verbs`, which all hosts share.
#[allow(non_upper_case_globals)]
pub mod params {
    use base::param::Param;

    pub static bounce: Param<bool> = Param::<bool>::new(false);
    pub static max_queue_entries: Param<u32> = Param::<u32>::new(u32::MAX);
    pub static max_send_segments: Param<u32> = Param::<u32>::new(u32::MAX);
    pub static max_region_pages: Param<u32> = Param::<u32>::new(u32::MAX);
}

/// The messages of [`sys`] are Rust's strings already.
unsafe fn message(message: &'static str) -> &'static str {
    message
}
