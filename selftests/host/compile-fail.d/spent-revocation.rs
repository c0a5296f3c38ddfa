// SPDX-License-Identifier: GPL-2.0

//! E0382: a peer's invalidation gives a payload back only once

use rdma::{DmaPayload, ProtectionDomain, Revocation};

pub fn case(lent: &mut DmaPayload, domain: &ProtectionDomain, revocation: Revocation<'_>) {
    drop(lent.unload_revoked(domain, revocation));
    // The key comes round again after 256 registrations.
    #[cfg(broken)]
    drop(lent.unload_revoked(domain, revocation));
}
