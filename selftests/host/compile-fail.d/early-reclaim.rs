// SPDX-License-Identifier: GPL-2.0

//! E0308: a lent buffer cannot be taken back while a queue pair may run

use base::payload::Payload;
use rdma::{DmaPayload, ProtectionDomain};

pub fn case(lent: &mut DmaPayload, domain: &ProtectionDomain) -> Option<Payload> {
    // This fails while a connection is open.
    let quiet = domain.quiesce();
    #[cfg(not(broken))]
    let quiet = quiet.ok()?;
    lent.reclaim(&quiet)
}
