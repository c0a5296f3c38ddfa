// SPDX-License-Identifier: GPL-2.0

//! Reference counts, locks, atomics and RCU. Tasks may switch at each use of a lock or an atomic.

mod arc;
pub mod atomic;
mod lock;

pub use crate::{new_mutex, new_spinlock_irq};
pub use arc::{live_objects, Arc, ArcBorrow, UniqueArc};
pub use atomic::SetOnce;
pub use lock::{Mutex, MutexGuard, SpinLockIrq, SpinLockIrqGuard};

pub mod rcu {
    use crate::sched::{self, Atomically};

    pub struct Guard {
        _section: Atomically,
    }

    pub fn read_lock() -> Guard {
        sched::point();
        let _section = Atomically::begin();
        Guard { _section }
    }
}
