// SPDX-License-Identifier: GPL-2.0

//! What clients may make the server hold.
//!
//! A rejection carries only an errno, so each limit has one of its own.

use crate::params;
use base::prelude::*;
use rtrs::{
    proto::{connect::Accept, imm::Geometry, mailbox, Millis},
    Cause,
};

/// The chunks that a client gets at first if it can ask for more.
const FIRST_CHUNKS: usize = 16;

// Only the adapter's driver knows the size of its queues and regions, so these are estimates.
/// A path's threads, directories and protection domain.
const PATH_BYTES: u64 = 128 << 10;
/// A connection's send queue.
const CONNECTION_BYTES: u64 = 128 << 10;
/// A request id's share of one connection's receive and completion queues.
const RECEIVE_BYTES: u64 = 512;
/// A request id's slot and region, and its state in the session.
const ID_BYTES: u64 = 2 << 10;

/// How long the client may take to get to the handshake, and each step of it.
pub(crate) fn handshake_timeout() -> Millis {
    params::handshake_timeout_ms.get().into()
}

/// The chunks that the parameters ask for.
pub(crate) fn geometry() -> Result<Geometry> {
    let chunk_size = params::max_chunk_size.get();
    if !chunk_size.is_power_of_two() || (chunk_size as usize) < 2 * PAGE_SIZE {
        pr_err!(
            "max_chunk_size must be a power of two, at least {}\n",
            2 * PAGE_SIZE
        );
        return Err(EINVAL);
    }
    Geometry::new(params::sess_queue_depth.get(), chunk_size).map_err(|violation| {
        pr_err!("bad sess_queue_depth or max_chunk_size: {}\n", violation.0);
        EINVAL
    })
}

/// The chunks that a link gets in its handshake.
pub(crate) fn first_chunks(terms: &Accept) -> usize {
    let depth = terms.geometry.queue_depth().into();
    match terms.features.mailbox {
        true => FIRST_CHUNKS.min(depth),
        false => depth,
    }
}

/// What some links hold together.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    paths: u64,
    connections: u64,
    bytes: u64,
}

impl Usage {
    /// One link with that many `connections` and `chunks`.
    pub(crate) fn of_link(terms: &Accept, connections: u16, chunks: usize) -> Self {
        let connections = u64::from(connections);
        let depth = u64::from(terms.geometry.queue_depth());
        let mut bytes = PATH_BYTES
            + connections * (CONNECTION_BYTES + depth * RECEIVE_BYTES)
            + depth * ID_BYTES
            + chunks as u64 * u64::from(terms.geometry.chunk_size());
        if terms.new_keys || terms.features.mailbox {
            bytes += depth * mailbox::MAX_DATA as u64;
        }
        if terms.features.mailbox {
            // Each has the server's ring, and a mirror of the client's.
            let mailboxes = connections.saturating_sub(1);
            bytes += 2 * mailboxes * mailbox::size_for(mailboxes as usize) as u64;
        }
        Self {
            paths: 1,
            connections,
            bytes,
        }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            paths: self.paths.saturating_add(other.paths),
            connections: self.connections.saturating_add(other.connections),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }

    /// Fails with the first limit that this exceeds.
    pub(crate) fn check(&self) -> Result<(), Cause> {
        if self.paths > params::max_paths.get().into() {
            return Err(Cause::new(EUSERS, "the server has reached max_paths"));
        }
        if self.connections > params::max_connections.get().into() {
            return Err(Cause::new(EMLINK, "the server has reached max_connections"));
        }
        self.check_memory()
    }

    pub(crate) fn check_memory(&self) -> Result<(), Cause> {
        let limit = match params::max_memory_mb.get() {
            0 => base::pages::total_bytes() / 2,
            mib => u64::from(mib) << 20,
        };
        match self.bytes <= limit {
            true => Ok(()),
            false => Err(Cause::new(ENOBUFS, "the server has reached max_memory_mb")),
        }
    }
}

/// Checks that there may be one session more than the `open` ones.
pub(crate) fn check_sessions(open: usize) -> Result<(), Cause> {
    match open < params::max_sessions.get() as usize {
        true => Ok(()),
        false => Err(Cause::new(EDQUOT, "the server has reached max_sessions")),
    }
}
