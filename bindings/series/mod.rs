// SPDX-License-Identifier: GPL-2.0

//! What differs between the kernel series that these modules are built for.
//!
//! The build sets `has_NAME` for each probe in `probes.rs` that compiles. Where the `kernel` crate
//! has an item, that is the one in use. `series.h` does the same for C.

#[cfg(not(has_all_errnos))]
mod errno;
#[cfg(not(has_irq_lock))]
mod irq_lock;

/// The part that `base::prelude` has too.
pub mod prelude {
    #[cfg(not(has_all_errnos))]
    pub use super::errno::*;
    #[cfg(not(has_irq_lock))]
    pub use super::irq_lock::{SpinLockIrq, SpinLockIrqGuard};
    pub use crate::new_spinlock_irq;
    #[cfg(has_irq_lock)]
    pub use kernel::sync::{SpinLockIrq, SpinLockIrqGuard};
}

/// How many bytes of its present vector a bio's iterator has passed.
#[inline]
pub fn offset_in_vector(iter: &kernel::bindings::bvec_iter) -> u32 {
    #[cfg(has_bi_offset)]
    return iter.bi_offset;
    #[cfg(not(has_bi_offset))]
    return iter.bi_bvec_done;
}

/// Makes a [`SpinLockIrq`](prelude::SpinLockIrq) with a lock class of its own.
#[macro_export]
macro_rules! new_spinlock_irq {
    ($value:expr) => {
        $crate::series::prelude::SpinLockIrq::new(
            $value,
            ::kernel::optional_name!(),
            ::kernel::static_lock_class!(),
        )
    };
}

/// The `&'static ThisModule` of the module whose root is at that path.
#[cfg(has_this_module)]
#[macro_export]
macro_rules! this_module {
    ($root:tt) => {
        ::kernel::module::this_module::<$root::LocalModule>()
    };
}

/// The `&'static ThisModule` of the module whose root is at that path.
#[cfg(not(has_this_module))]
#[macro_export]
macro_rules! this_module {
    ($root:tt) => {
        &$root::THIS_MODULE
    };
}
