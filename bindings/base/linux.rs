// SPDX-License-Identifier: GPL-2.0

//! What RTRS and RNBD may use of the `kernel` crate.
//!
//! They import it from here, so that `bindings/host` can stand in for it. What is added here must
//! be added to `bindings/host/kernel` too.

pub use kernel::{prelude, Module};

/// Allocation.
pub mod alloc {
    pub use kernel::alloc::AllocError;
}

/// Formatting.
pub mod fmt {
    pub use kernel::fmt::Display;
}

/// Pages.
pub mod page {
    pub use kernel::page::PAGE_SIZE;
}

/// Ordered maps.
pub mod rbtree {
    pub use kernel::rbtree::{RBTree, RBTreeNodeReservation};
}

/// Strings.
pub mod str {
    pub use kernel::str::CString;
}

/// Reference counts, locks, atomics and RCU.
pub mod sync {
    pub use kernel::sync::{
        atomic, new_condvar, new_mutex, new_spinlock_irq, rcu, Arc, ArcBorrow, CondVar, Mutex,
        MutexGuard, SetOnce, SpinLockIrq, SpinLockIrqGuard, UniqueArc,
    };
}

/// Delays.
pub mod time {
    pub use kernel::time::{delay, Delta};
}
