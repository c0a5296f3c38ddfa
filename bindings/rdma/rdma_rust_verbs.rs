// SPDX-License-Identifier: GPL-2.0

//! Safe RDMA verbs and connection management.
//!
//! Three rules make the API sound:
//!
//! - A [`ProtectionDomain`] owns every DMA mapping and memory region made in it, and outlives its
//!   queue pairs. Handles such as [`DmaBuffer`] are plain data: they may be dropped in any context,
//!   and no work request can name memory that is gone.
//! - Memory that an adapter may write is reached only by copying. The one exception is a receive
//!   buffer, which is lent to [`Handler::received`] between its completion and its reposting.
//! - Pages that belong to someone else travel in a [`DmaPayload`], which gives them back only
//!   against proof that the adapter has let go: a [`Completion`], a [`Revocation`] of their
//!   key, or a [`Quiet`] domain.
//!
//! A [`Connection`] has one owner, which drops it in process context. Everybody else shares its
//! [`QueuePair`], which refuses work once the connection is closed.
//!
//! # Lock order
//!
//! 1. rdma_cm's lock of an id, which it holds during [`Watcher::event`] and [`Acceptor::request`].
//! 2. A [`ProtectionDomain`]'s mutex, under which only the adapter's driver runs.
//! 3. A [`QueuePair`]'s send queue, a spinlock with interrupts off. The closure of
//!    [`QueuePair::with`] runs under it, and no [`Handler`] does.

/// What other bindings need to build their own kind of queue pair. Drivers have no use for it.
pub mod raw {
    pub use crate::{address::Storage, cm::RawId, connection::Queues, receive::BATCH};
}

#[doc(hidden)]
#[path = "../sys/rdma.rs"]
pub mod sys;

mod adapter;
mod address;
mod cm;
mod connection;
mod direction;
mod dma_buffer;
mod dma_payload;
mod domain;
mod drain;
mod drivers;
mod edges;
mod limits;
mod listener;
mod open_buffer;
mod queue_pair;
mod receive;
mod region;
mod send;
mod send_ring;
mod soft_poller;
#[cfg_attr(not(selftests), path = "strict_absent.rs")]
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

use kernel::prelude::*;

#[cfg(not(selftests))]
base::module! {
    type: Verbs,
    name: "rdma_rust_verbs",
    description: "Safe Rust RDMA verbs and connection manager",
}

#[cfg(selftests)]
base::module! {
    type: Verbs,
    name: "rdma_rust_verbs",
    description: "Safe Rust RDMA verbs and connection manager",
    params: {
        bounce: bool {
            default: cfg!(debug_assertions),
            mode: 0o644,
            description: "Gives adapters a copy of each new buffer, which only syncs update",
        },
        max_queue_entries: u32 {
            default: u32::MAX,
            mode: 0o644,
            description: "Lowers every adapter's limit on work requests in a queue",
        },
        max_send_segments: u32 {
            default: u32::MAX,
            mode: 0o644,
            description: "Lowers every adapter's limit on pieces in a work request",
            check: |segments| *segments != 0,
        },
        max_region_pages: u32 {
            default: u32::MAX,
            mode: 0o644,
            description: "Lowers every adapter's limit on pages in a memory region",
        },
    },
}

struct Verbs;

impl kernel::Module for Verbs {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

/// The text of one of ib_core's messages.
///
/// # Safety
///
/// `message` must point to a C string that lives as long as ib_core and rdma_cm.
unsafe fn message(message: *const c_char) -> &'static str {
    // SAFETY: The caller vouches for the string, and this module keeps both modules loaded.
    let message = unsafe { CStr::from_char_ptr(message) };
    message.to_str().unwrap_or("unknown")
}
