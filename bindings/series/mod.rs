// SPDX-License-Identifier: GPL-2.0

//! What differs between the kernel series that these modules are built for.
//!
//! The build sets `has_NAME` for each probe in `probes.rs` that compiles. Where the `kernel` crate
//! has an item, that is the one in use. `series.h` does the same for C.

#[cfg(not(has_all_errnos))]
mod errno;
#[cfg(not(has_irq_lock))]
mod irq_lock;

#[cfg(not(has_all_errnos))]
pub use errno::*;
#[cfg(not(has_irq_lock))]
pub use irq_lock::{SpinLockIrq, SpinLockIrqGuard};
#[cfg(has_irq_lock)]
pub use kernel::sync::{SpinLockIrq, SpinLockIrqGuard};

/// Makes a [`SpinLockIrq`] with a lock class of its own.
#[macro_export]
macro_rules! new_spinlock_irq {
    ($value:expr) => {
        $crate::series::SpinLockIrq::new(
            $value,
            ::kernel::optional_name!(),
            ::kernel::static_lock_class!(),
        )
    };
}
pub use new_spinlock_irq;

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
