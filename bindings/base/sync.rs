// SPDX-License-Identifier: GPL-2.0

//! Waking a task, and publishing a value to readers that take no lock.

pub(crate) mod bell;
mod condition;
mod promise;
mod raise;
mod rcu;

pub use bell::Bell;
pub use condition::Condition;
pub use promise::Promise;
pub use raise::raise;
pub use rcu::{await_readers, Rcu};

/// Like `new_spinlock_irq!`, for generic or inlined code that several modules may compile.
///
/// They share the lock's class. lockdep wants one address for its name too, and each module would
/// have its own copy of a literal.
#[macro_export]
macro_rules! shared_spinlock_irq {
    ($value:expr, $name:literal) => {{
        static NAME: [u8; $name.len() + 1] = $crate::modinfo::entry($name);
        let name = ::core::ffi::CStr::from_bytes_until_nul(&NAME).unwrap_or_default();
        $crate::prelude::SpinLockIrq::new($value, name, ::kernel::static_lock_class!())
    }};
}
