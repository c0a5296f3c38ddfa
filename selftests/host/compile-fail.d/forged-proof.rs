// SPDX-License-Identifier: GPL-2.0

//! E0423: a lent buffer cannot be taken back while a queue pair may run

use base::payload::Payload;
use rdma::{Carrier, Domain, Quiet};

pub fn case(carrier: &mut Carrier, domain: &Domain) -> Option<Payload> {
    #[cfg(not(broken))]
    let quiet: Quiet<'_> = domain.quiesce().ok()?;
    #[cfg(broken)]
    let quiet = Quiet(domain);
    carrier.reclaim(&quiet)
}
