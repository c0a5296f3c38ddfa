// SPDX-License-Identifier: GPL-2.0

//! E0423: a lent buffer cannot be taken back while a queue pair may run

use base::payload::Payload;
use rdma::{DmaPayload, ProtectionDomain, Quiet};

pub fn case(carrier: &mut DmaPayload, domain: &ProtectionDomain) -> Option<Payload> {
    #[cfg(not(broken))]
    let quiet: Quiet<'_> = domain.quiesce().ok()?;
    #[cfg(broken)]
    let quiet = Quiet(domain);
    carrier.reclaim(&quiet)
}
