// SPDX-License-Identifier: GPL-2.0

//! One RPC, and the memory regions that it lends to the server.

use crate::{
    pool::{Pool, Region, PER_RPC},
    proto::{
        call::Chunk,
        plan::{Pieces, Plan, ReplyForm, Shape},
        reply::Placement,
        terms::INLINE,
        Segment,
    },
};
use base::prelude::*;
use rdma::{Direction, ProtectionDomain, SendQueue};
use sunrpc::{Call, Reply, Side};

/// A call that waits for its reply.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub(crate) xid: u32,
    pub(crate) room: Shape,
    pub(crate) form: ReplyForm,
}

/// The state of one slot.
pub(crate) struct Rpc {
    pub(crate) offer: Option<Offer>,
    /// Where the server may write its reply.
    pub(crate) chunk: Chunk,
    /// Those of the read chunk come first.
    pub(crate) regions: KVec<Region>,
    /// A reply that waits for the regions' invalidation, and its inline part. That cannot be copied
    /// sooner: unmapping a region may overwrite its memory with the adapter's copy.
    pub(crate) reply: Option<(Reply, Result<Placement>)>,
    pub(crate) inline: KVec<u8>,
}

impl Rpc {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            offer: None,
            chunk: Chunk::default(),
            regions: KVec::with_capacity(PER_RPC, GFP_KERNEL)?,
            reply: None,
            inline: KVec::with_capacity(INLINE, GFP_KERNEL)?,
        })
    }

    /// Maps each of the `pieces` of one `side` in a region of its own.
    #[inline(always)]
    pub(crate) fn load(
        &mut self,
        call: &mut Call<'_>,
        side: Side,
        pieces: Pieces,
        pool: &mut Pool,
        domain: &ProtectionDomain,
    ) -> Result {
        let direction = match side {
            Side::Call => Direction::Outgoing,
            Side::Reply => Direction::Incoming,
        };
        for piece in pieces {
            let payload = call.lend(side, piece)?;
            let mut region = pool.take().ok_or(ENOMEM)?;
            if let Err((error, _)) = region.load(domain, payload, direction) {
                pool.put_back(region);
                return Err(error);
            }
            // A call lends no more pieces than there is room for.
            let _ = self.regions.push_within_capacity(region);
        }
        Ok(())
    }

    /// Registers the regions, and describes them in `read` and in its own chunk.
    pub(crate) fn open(
        &mut self,
        queue: &mut SendQueue<'_>,
        plan: &Plan,
        read: &mut Chunk,
    ) -> Result {
        read.clear();
        self.chunk.clear();
        let reads = plan.read.len();
        for (index, region) in self.regions.iter_mut().enumerate() {
            let (remote, chunk) = match index < reads {
                true => (region.share(queue)?, &mut *read),
                false => (region.open(queue)?, &mut self.chunk),
            };
            let segment = Segment {
                key: remote.key,
                len: region.payload_len().ok_or(ENODATA)?.try_into()?,
                address: remote.address,
            };
            chunk.push(segment).ok_or(E2BIG)?;
        }
        Ok(())
    }

    /// Puts each region back that `unload` gets the payload of. Dropping that ends its loan.
    pub(crate) fn release<P>(
        &mut self,
        pool: &mut Pool,
        mut unload: impl FnMut(&mut Region) -> Option<P>,
    ) {
        for index in (0..self.regions.len()).rev() {
            if self.regions.get_mut(index).and_then(&mut unload).is_none() {
                continue;
            }
            if let Ok(region) = self.regions.remove(index) {
                pool.put_back(region);
            }
        }
    }
}
