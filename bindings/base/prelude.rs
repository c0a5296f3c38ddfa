// SPDX-License-Identifier: GPL-2.0

//! What RTRS and RNBD may use of the `kernel` crate, and the few items that nearly every file needs.
//!
//! They import it from here, so that `bindings/host` can stand in for it. What is added here must
//! be added to `bindings/host/kernel` too.

pub use crate::{
    series::prelude::*,
    sync::{Bell, Condition, Rcu},
    text::Escaped,
    time::now_ms,
};
pub use kernel::{
    alloc::AllocError,
    page::PAGE_SIZE,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    str::CString,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed, Release},
        new_mutex, rcu, Arc, ArcBorrow, Mutex, MutexGuard, SetOnce,
    },
    time::{delay::fsleep, Delta},
    Module,
};
