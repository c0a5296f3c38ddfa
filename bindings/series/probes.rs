// SPDX-License-Identifier: GPL-2.0

//! Kbuild compiles this once for each `probe`, to see what the `kernel` crate has.

#[cfg(probe = "all_errnos")]
pub use kernel::error::code::EKEYREJECTED;
#[cfg(probe = "this_module")]
pub use kernel::module::this_module;
#[cfg(probe = "irq_lock")]
pub use kernel::sync::SpinLockIrq;

#[cfg(probe = "bi_offset")]
const _: usize = core::mem::offset_of!(kernel::bindings::bvec_iter, bi_offset);
