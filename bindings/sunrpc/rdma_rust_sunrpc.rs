// SPDX-License-Identifier: GPL-2.0

//! Client transports for SUNRPC, the RPC layer beneath NFS.
//!
//! SUNRPC keeps the queues, credits, timeouts and retransmissions. A [`Transport`] moves bytes.
//! Three rules make the API sound:
//!
//! - An RPC's buffers are reached only through a [`Call`] or a [`Reply`]. At most one of the two
//!   exists for an RPC, and SUNRPC leaves its buffers alone meanwhile.
//! - What [`Call::lend`] has lent must be back before a reply is decoded, and the RPC does not end
//!   until it is.
//! - An [`Xprt`] may outlive its transport, and then does nothing.
//!
//! SUNRPC's locks leave interrupts on, so everything here is for process context.
//!
//! # Lock order
//!
//! This crate has no lock of its own. It takes SUNRPC's `queue_lock` and `transport_lock`, never
//! both at once, and calls no [`Transport`] under either.

#[path = "../sys/sunrpc.rs"]
mod sys;

mod address;
mod callback;
mod class;
mod loan;
mod locked;
mod message;
mod operations;
mod own;
mod slot;
mod xprt;

pub use callback::CALLBACK_SLOTS;
pub use class::Registration;
pub use loan::MAX_LOANS;
pub use message::{Call, Layout, Outgoing, Reply, Side};
pub use xprt::{Connecting, Statistics, Xprt};

use kernel::{prelude::*, seq_file::SeqFile, sync::Arc};

base::module! {
    type: Sunrpc,
    name: "rdma_rust_sunrpc",
    description: "Safe Rust client transports for SUNRPC",
}

struct Sunrpc;

impl kernel::Module for Sunrpc {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

/// Carries the RPCs of one client to one server, over one connection at a time.
///
/// It is dropped, in a context that may sleep, once its last RPC has ended. Swapping through it is
/// refused.
pub trait Transport: Send + Sync + Sized + 'static {
    /// The number by which SUNRPC knows this kind of transport.
    const IDENT: i32;
    /// Its names for IPv4 and for IPv6, as in `proto=`.
    const NETIDS: [&'static CStr; 2];
    /// The most data in one call or reply.
    const MAX_PAYLOAD: usize;

    /// How many RPCs a new transport may have at once.
    fn slots() -> usize;

    /// Makes a transport that is not connected. Sleeps.
    fn new(xprt: Arc<Xprt>) -> Result<Self>;

    /// Starts to connect. Must not wait for that.
    fn connect(&self, connecting: Connecting);

    /// Stops delivering replies, and starts to close the connection if there is one.
    fn close(&self);

    /// Sends a call, for which there is a credit. One send runs at a time.
    ///
    /// `ENOTCONN` closes the connection, `EAGAIN` follows [`Xprt::wait_for_room`], `ENOBUFS` has
    /// it tried again later, and `EIO` or `EMSGSIZE` are final. SUNRPC gives those to the RPC that
    /// is working its queue off, which need not be this one.
    fn send(&self, call: Call<'_>) -> Result;

    /// Like [`Transport::send`], for the answer to a [callback](Xprt::callback).
    fn answer(&self, answer: Outgoing<'_>) -> Result;

    /// The RPC in `slot` is ending without a reply, and waits for what it has lent.
    fn recall(&self, slot: usize);

    /// The size of the longest callback, and of the longest answer. Must not sleep.
    fn callback_limit(&self) -> usize;

    /// Prints the transport's line of `/proc/self/mountstats`. Must not sleep.
    fn show(&self, statistics: &Statistics, file: &SeqFile);
}
