// SPDX-License-Identifier: GPL-2.0

//! The client's RPC-over-RDMA transport, which carries `mount -t nfs -o proto=rdma`.

#![deny(unsafe_code)]

mod counters;
mod exchange;
mod owner;
mod pool;
#[path = "proto/mod.rs"]
#[allow(unreachable_pub, reason = "it is a crate of its own on the host")]
mod proto;
mod ring;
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
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let registration = Registration::new::<Self, transport::Rdma>().inspect_err(|error| {
            if *error == EEXIST {
                pr_err!("the C module rpcrdma is loaded, and only one can carry proto=rdma\n");
            }
        })?;
        Ok(Self {
            _registration: registration,
        })
    }
}
