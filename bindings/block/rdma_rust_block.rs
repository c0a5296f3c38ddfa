// SPDX-License-Identifier: GPL-2.0

//! The block layer, from both sides: being a disk ([`mq`]), and using one ([`device`], [`bio`]).
//!
//! # Lock order
//!
//! The lock of an [`mq::Backlog`] comes after any lock of a driver, and before blk-mq's
//! `queue_lock`. Only a workqueue's is taken under a [`bio::Submitter`]'s. Nothing is taken under
//! that of a major number's indices, or under a disk's `open_mutex`.

use kernel::prelude::*;

pub mod bio;
pub mod device;
pub mod fs;
mod io;
pub mod mq;
mod submitter;
#[path = "../sys/block.rs"]
mod sys;

pub use io::{Io, Limits, Operation};

#[cfg(CONFIG_HIGHMEM)]
compile_error!("Requests are lent by linear-map address, which CONFIG_HIGHMEM pages do not have.");

base::module! {
    type: Block,
    name: "rdma_rust_block",
    description: "Block layer bindings for the Rust RDMA modules",
}

struct Block;

impl kernel::Module for Block {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        // SAFETY: This runs once, and before any module that uses this one can load.
        unsafe { submitter::init() }?;
        Ok(Self)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        mq::wait_for_nodes();
        // SAFETY: The modules that use this one are gone, and with them their submitters.
        unsafe { submitter::exit() };
    }
}
