// SPDX-License-Identifier: GPL-2.0

//! A connection's memory regions that no RPC is using.
//!
//! Allocating one sleeps. So a sender only says that the pool is low, and the connection's owner
//! fills it up.

use crate::proto::MAX_SEGMENTS;
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma::{DmaPayload, ProtectionDomain};

pub(crate) type Region = KBox<DmaPayload>;

/// NFS takes its headers off this, and rounds down to a power of two.
pub(crate) const MAX_PAYLOAD: usize = (1 << 20) + PAGE_SIZE;
/// The most that one RPC uses: a chunk each way.
pub(crate) const PER_RPC: usize = 2 * MAX_SEGMENTS;
static_assert!(PER_RPC <= sunrpc::MAX_LOANS);

/// The owner keeps this many at hand.
const SPARE: usize = 8;
const PAGE: usize = 4096;

/// The longest piece of a message that one region takes on that device.
///
/// One region for a whole payload lets the server invalidate it.
pub(crate) fn region_len(domain: &ProtectionDomain) -> Option<usize> {
    // A piece that begins inside a page ends in one more.
    let len = (domain.limits().region_pages.saturating_sub(1) * PAGE).min(MAX_PAYLOAD);
    // A chunk also has a head and a tail.
    (len * (MAX_SEGMENTS - 2) >= MAX_PAYLOAD).then_some(len)
}

pub(crate) fn new_region(domain: &ProtectionDomain, len: usize) -> Result<Region> {
    Ok(KBox::new(DmaPayload::new(domain, len)?, GFP_KERNEL)?)
}

pub(crate) struct Pool {
    /// It has room for every region that there may be.
    free: KVec<Region>,
    /// How many more may be allocated.
    allowance: usize,
    /// What the RPC that is waiting for regions needs.
    needed: usize,
}

impl Pool {
    /// An empty pool that can grow to `most` regions.
    pub(crate) fn new(most: usize) -> Result<Self> {
        Ok(Self {
            free: KVec::with_capacity(most, GFP_KERNEL)?,
            allowance: most,
            needed: 0,
        })
    }

    /// Whether `count` regions can be taken. If not, the pool is low until they can.
    pub(crate) fn has(&mut self, count: usize) -> bool {
        self.needed = if count <= self.free.len() { 0 } else { count };
        self.needed == 0
    }

    pub(crate) fn take(&mut self) -> Option<Region> {
        self.free.pop()
    }

    pub(crate) fn put_back(&mut self, region: Region) {
        // There is room.
        let _ = self.free.push_within_capacity(region);
    }

    pub(crate) fn is_low(&self) -> bool {
        self.allowance != 0 && self.free.len() < self.needed.max(SPARE)
    }

    /// Adds a new region to a pool that was low.
    pub(crate) fn add(&mut self, region: Region) {
        self.allowance = self.allowance.saturating_sub(1);
        self.put_back(region);
    }
}
