// SPDX-License-Identifier: GPL-2.0

//! RPC-over-RDMA version 1, for a client: RFC 8166, with RFC 8167 and RFC 8797.
//!
//! Nothing here does I/O, allocates, locks or reads a clock. The kernel build and cargo compile
//! the same files.

pub mod call;
pub mod plan;
pub mod reply;
pub mod terms;

/// The size of a header without chunks.
pub const PLAIN_HEADER: usize = 28;

/// The most segments that a chunk of ours has.
pub const MAX_SEGMENTS: usize = 12;

const VERSION: u32 = 1;
const RDMA_MSG: u32 = 0;
const RDMA_NOMSG: u32 = 1;
const RDMA_ERROR: u32 = 4;
const ERR_VERS: u32 = 1;
const ERR_CHUNK: u32 = 2;

/// Memory of ours that the server may read or write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The key that opens it.
    pub key: u32,
    /// Its size in bytes.
    pub len: u32,
    /// Its first byte's address.
    pub address: u64,
}

/// Why a message is of no use. The text is for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

fn ensure(holds: bool, otherwise: &'static str) -> Result<(), Violation> {
    holds.then_some(()).ok_or(Violation(otherwise))
}
