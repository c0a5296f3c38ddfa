// SPDX-License-Identifier: GPL-2.0

//! The client's RPC-over-RDMA transport, which carries `mount -t nfs -o proto=rdma`.
//!
//! # Lock order
//!
//! 1. `Shared::commands` or `Shared::exchange`, never both.
//! 2. The locks that the methods of `Xprt` take, or the send queue's.
//! 3. That of `Health`.

#![deny(unsafe_code)]

#[path = "../dial/backoff.rs"]
#[allow(unreachable_pub, reason = "`rtrs/proto` compiles it too")]
mod backoff;
mod counters;
#[path = "../dial/mod.rs"]
#[allow(dead_code, unreachable_pub, reason = "RTRS exports all of it")]
mod dial;
mod exchange;
mod owner;
mod pool;
#[path = "proto/mod.rs"]
#[allow(unreachable_pub, reason = "it is a crate of its own on the host")]
mod proto;
mod ring;
mod rpc;
mod shared;
mod transport;

use kernel::prelude::*;
use sunrpc::Registration;

base::module! {
    type: Module,
    name: "rpcrdma_rust",
    description: "RPC-over-RDMA client transport, for NFS",
    params: {
        slots: u32 {
            default: 128,
            mode: 0o644,
            description: "RPCs that a new transport may have in flight, 4 to 1024 (default: 128)",
            check: |count| (4..=1024).contains(count),
        },
    },
}

struct Module {
    _registration: Registration,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let registration =
            Registration::new::<Self, transport::Rdma>(module).inspect_err(|error| {
                if *error == EEXIST {
                    pr_err!("the C module rpcrdma is loaded, and only one can carry proto=rdma\n");
                }
            })?;
        Ok(Self {
            _registration: registration,
        })
    }
}
