// SPDX-License-Identifier: GPL-2.0

//! What clients may make the server hold.
//!
//! A rejection carries only an errno, so each limit has one of its own.

use crate::{
    params,
    quota::{Account, Charge, Quota},
};
use base::prelude::*;
use rtrs::{
    proto::{connect::Accept, imm::Geometry, mailbox, Millis},
    Cause,
};

// Only the adapter's driver knows the size of its queues and regions, so these are estimates.
/// A path's threads, directories and protection domain.
const PATH_BYTES: u64 = 128 << 10;
/// A connection's send queue.
const CONNECTION_BYTES: u64 = 128 << 10;
/// A request id's share of one connection's receive and completion queues.
const RECEIVE_BYTES: u64 = 512;
/// A request id's slot and region, and its state in the session.
const ID_BYTES: u64 = 3 << 10;

/// Links that await their proof may hold this part of the memory limit, on top of it. With all of
/// it, strangers could by default take every page that the server has.
const LOBBY_PARTS: u64 = 4;

/// The most memory that a link spends on [`read_buffers`].
const READ_BUFFER_BYTES: usize = 2 << 20;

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

/// The same, with chunks no larger than an adapter can open with one region of `pages`.
pub(crate) fn geometry_for(pages: usize) -> Result<Geometry> {
    let wanted = geometry()?;
    let most = pages.saturating_mul(4096).max(2 * PAGE_SIZE);
    let size = wanted.chunk_size().min(1 << most.ilog2().min(31));
    Geometry::new(wanted.queue_depth().into(), size).map_err(|_| EINVAL)
}

/// The chunks that a link gets in its handshake.
pub(crate) fn first_chunks(terms: &Accept) -> usize {
    let depth = terms.geometry.queue_depth().into();
    match terms.features.mailbox {
        true => mailbox::FIRST_CHUNKS.min(depth),
        false => depth,
    }
}

/// How many of a link's private buffers are as large as a chunk, to spare reads its invalidation.
pub(crate) fn read_buffers(terms: &Accept) -> usize {
    let (depth, size) = (terms.geometry.queue_depth(), terms.geometry.chunk_size());
    let fitting = READ_BUFFER_BYTES.checked_div(size as usize).unwrap_or(0);
    match terms.new_keys {
        true => mailbox::FIRST_CHUNKS.min(depth.into()).min(fitting),
        false => 0,
    }
}

/// The memory of a link's private buffers.
fn private_bytes(terms: &Accept) -> u64 {
    let (depth, large) = (terms.geometry.queue_depth(), read_buffers(terms) as u64);
    let small = u64::from(terms.new_keys || terms.features.mailbox) * (u64::from(depth) - large);
    large * u64::from(terms.geometry.chunk_size()) + small * mailbox::MAX_DATA as u64
}

/// What a link holds from its start: itself, its connections, and bytes of memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage([u64; 3]);

impl Usage {
    /// Before its proof, it has only its connections.
    pub(crate) fn of_unproved(terms: &Accept, connections: u16) -> Self {
        let connections = u64::from(connections);
        let receives = u64::from(terms.geometry.queue_depth()) * RECEIVE_BYTES;
        Self([
            1,
            connections,
            PATH_BYTES + connections * (CONNECTION_BYTES + receives),
        ])
    }

    pub(crate) fn of_link(terms: &Accept, connections: u16) -> Self {
        let Self([_, connections, mut bytes]) = Self::of_unproved(terms, connections);
        let depth = u64::from(terms.geometry.queue_depth());
        bytes += depth * ID_BYTES
            + private_bytes(terms)
            + first_chunks(terms) as u64 * u64::from(terms.geometry.chunk_size());
        if terms.features.mailbox {
            // Each has the server's ring, and a mirror of the client's.
            let mailboxes = connections.saturating_sub(1) as usize;
            let rings = mailbox::our_size(mailboxes, depth as usize) + mailbox::size_for(mailboxes);
            bytes += (mailboxes * rings) as u64;
        }
        Self([1, connections, bytes])
    }
}

fn memory_limit() -> u64 {
    match params::max_memory_mb.get() {
        0 => base::pages::total_bytes() / 2,
        mib => u64::from(mib) << 20,
    }
}

/// The limits of one server.
pub(crate) struct Quotas {
    sessions: Arc<Quota>,
    /// In the order of [`Usage`].
    links: [Arc<Quota>; 3],
    memory_limit: fn() -> u64,
}

impl Quotas {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            sessions: Quota::new()?,
            links: [Quota::new()?, Quota::new()?, Quota::new()?],
            memory_limit,
        })
    }

    pub(crate) fn of_lobby() -> Result<Self> {
        Ok(Self {
            memory_limit: || memory_limit() / LOBBY_PARTS,
            ..Self::new()?
        })
    }

    pub(crate) fn session(&self, client: Account) -> Result<Charge, Cause> {
        const FULL: &str = "the server has reached max_sessions, or this client its share";

        let mut charge = self.sessions.account(client);
        let added = charge.add(1, 0, params::max_sessions.get().into())?;
        added.then_some(charge).ok_or(Cause::new(EDQUOT, FULL))
    }

    /// Charges a link that takes the place of one with the usage `replaced`.
    pub(crate) fn link(
        &self,
        client: Account,
        usage: Usage,
        replaced: Usage,
    ) -> Result<LinkCharges, Cause> {
        const FULL: [(Error, &str); 3] = [
            (
                EUSERS,
                "the server has reached max_paths, or this client its share",
            ),
            (
                EMLINK,
                "the server has reached max_connections, or this client its share",
            ),
            (
                ENOBUFS,
                "the server has reached max_memory_mb, or this client its share",
            ),
        ];

        let (paths, connections) = (params::max_paths.get(), params::max_connections.get());
        let limits = [paths.into(), connections.into(), (self.memory_limit)()];
        let mut charges = self.links.each_ref().map(|quota| quota.account(client));
        for (n, charge) in charges.iter_mut().enumerate() {
            if !charge.add(usage.0[n], replaced.0[n], limits[n])? {
                return Err(Cause::new(FULL[n].0, FULL[n].1));
            }
        }
        Ok(LinkCharges(charges))
    }
}

/// Counts a link against the limits until it is dropped.
pub(crate) struct LinkCharges([Charge; 3]);

impl LinkCharges {
    /// Adds a chunk of that many `bytes`, unless that takes too much memory.
    ///
    /// The last quarter is kept for paths that are new or come back, which cannot do with less.
    pub(crate) fn grow(&mut self, bytes: u64) -> Result<bool> {
        let [.., memory] = &mut self.0;
        memory.add(bytes, 0, memory_limit() / 4 * 3)
    }

    /// What is left to a link that has closed, while so many `requests` are still on a device.
    pub(crate) fn linger(self, terms: &Accept, requests: u64) -> Charge {
        let (Self([.., mut memory]), geometry) = (self, terms.geometry);
        let slots = u64::from(geometry.queue_depth()) * ID_BYTES + private_bytes(terms);
        memory.keep(requests.min(1) * slots + requests * u64::from(geometry.chunk_size()));
        memory
    }

    pub(crate) fn shrink(&mut self, bytes: u64) {
        let [.., memory] = &mut self.0;
        memory.subtract(bytes);
    }
}
