// SPDX-License-Identifier: GPL-2.0

//! How the owner of RDMA connections makes them, and learns that they have failed.
//!
//! This is policy, so it is not in the bindings. RTRS and NFS each compile it, so that neither
//! needs the other's modules. `backoff.rs` stands apart, because `rtrs/proto` has no bindings.

mod cause;
mod dialer;
mod health;

pub use cause::Cause;
pub use dialer::Dialer;
pub use health::Health;
