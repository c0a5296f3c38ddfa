// SPDX-License-Identifier: GPL-2.0

//! What the RTRS client and server share.
//!
//! This crate serves those two alone, and its items change with them.
//!
//! Its only locks are those inside [`Health`], which come after all of its users' locks.

#![deny(unsafe_code)]

#[path = "../proto/mod.rs"]
pub mod proto;

#[path = "../../dial/mod.rs"]
mod dial;
mod ends;
mod fifo;
mod key;
mod mailbox;
mod signals;
mod stats;

pub use dial::{Cause, Dialer, Health};
pub use ends::Ends;
pub use fifo::Fifo;
pub use key::{Fingerprint, Key, Keys};
pub use mailbox::{Inbox, Mailbox, MAIL_SEGMENTS, MAIL_TAG};
pub use signals::Signals;
pub use stats::{expect_one, Traffic};

use base::prelude::*;
use proto::{address::Address, io::Descriptor};
use rdma::Remote;

base::module! {
    type: Common,
    name: "rtrs_rust",
    description: "RDMA transport (RTRS), parts common to client and server",
}

base::display!(Address);

impl From<proto::Violation> for Cause {
    fn from(violation: proto::Violation) -> Self {
        Self::violation(violation.0)
    }
}

struct Common;

impl Module for Common {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

/// The size of the largest send queues. What does not fit waits its turn.
pub const SEND_DEPTH: usize = 256;

/// The tag of a work request that is only there for its completion. It is above every id.
pub const MARK_TAG: rdma::Tag = MAIL_TAG + 1;

/// Where to write to reach what a peer has described.
#[inline]
pub fn target(descriptor: &Descriptor) -> Remote {
    Remote {
        address: descriptor.address,
        key: descriptor.key,
    }
}

/// Describes `len` bytes of ours to a peer.
#[inline]
pub fn describe(remote: Remote, len: usize) -> Descriptor {
    Descriptor {
        address: remote.address,
        key: remote.key,
        len: len as u32,
    }
}
