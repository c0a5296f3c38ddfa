// SPDX-License-Identifier: GPL-2.0

//! Waking a task, and publishing a value to readers that take no lock.

#[path = "bell.rs"]
mod bell;
#[path = "../../base/sync/promise.rs"]
mod promise;
#[path = "../../base/sync/raise.rs"]
mod raise;
#[path = "../../base/sync/rcu.rs"]
mod rcu;

pub use bell::{Bell, Condition};
pub use promise::Promise;
pub use raise::raise;
pub use rcu::{await_readers, Rcu};

#[macro_export]
macro_rules! shared_spinlock_irq {
    ($value:expr, $name:literal) => {
        $crate::prelude::SpinLockIrq::new($value)
    };
}
