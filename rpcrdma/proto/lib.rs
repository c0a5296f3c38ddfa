// SPDX-License-Identifier: GPL-2.0

//! RPC-over-RDMA wire formats and decisions, built for the host.

#![no_std]
#![deny(unsafe_code, missing_docs)]

#[path = "mod.rs"]
mod proto;

pub use proto::*;
