// SPDX-License-Identifier: GPL-2.0

//! What the RDMA and block bindings and their drivers need, and the `kernel` crate lacks.
//!
//! # Lock order
//!
//! A sysfs listing's lock is held while its owner's `show` runs, so it comes before the owner's
//! locks. The others come after any lock of a caller, and none is held while another is taken: that
//! of sysfs entries, a class's names, and a reserve's. The exception is reclaim, which may take a
//! reserve's lock under any of the rest.

use kernel::prelude::*;

pub mod cpu;
#[doc(hidden)]
pub mod log;
#[doc(hidden)]
pub mod modinfo;
pub mod net;
pub mod pages;
pub mod param;
pub mod payload;
pub mod pin;
pub mod prelude;
pub mod random;
pub mod reserve;
pub mod scatter;
pub mod secret;
#[path = "../series/mod.rs"]
pub mod series;
pub mod sync;
#[path = "../sys/base.rs"]
mod sys;
pub mod sysfs;
pub mod text;
pub mod thread;
pub mod time;
pub mod work;

crate::module! {
    type: Base,
    name: "rdma_rust_base",
    description: "Kernel services for the Rust RDMA modules",
}

struct Base {
    _keyring: secret::Key,
}

impl kernel::Module for Base {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        // SAFETY: This runs once, and before any module that uses this one can load.
        unsafe { sysfs::init() };
        // SAFETY: Likewise, and those modules are gone before this one.
        let _keyring = unsafe { secret::Key::keyring() }?;
        Ok(Self { _keyring })
    }
}

impl Drop for Base {
    fn drop(&mut self) {
        // A detached sysfs store drops its module reference a few instructions before it leaves
        // this module's text, and may be preempted in between.
        thread::wait_for_preempted();
    }
}

/// Makes an error from a positive errno, such as one that a peer sent.
///
/// Anything else gives `EIO`, and nothing is logged. That includes the kernel's internal codes
/// from 512 up, some of which must never be the result of a system call.
#[inline]
pub fn errno(n: i32) -> Error {
    if (1..512).contains(&n) {
        Error::from_errno(-n)
    } else {
        EIO
    }
}
