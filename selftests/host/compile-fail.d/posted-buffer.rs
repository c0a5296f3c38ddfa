// SPDX-License-Identifier: GPL-2.0

//! E0382: a buffer cannot be used while it is lent to an adapter

use base::{pages::Pages, payload::Payload};
use kernel::prelude::*;
use rdma::{Direction, DmaPayload, ProtectionDomain};

pub fn case(
    lent: &mut DmaPayload,
    domain: &ProtectionDomain,
    mut payload: Payload,
    new: &Pages,
) -> Result {
    #[cfg(not(broken))]
    payload.copy_from(new, 0)?;
    let loaded = lent.load(domain, payload, Direction::Outgoing);
    #[cfg(broken)]
    payload.copy_from(new, 0)?;
    loaded.map_err(|(error, _)| error)
}
