// SPDX-License-Identifier: GPL-2.0

//! Waking a task, and publishing a value to readers that take no lock.

mod bell;
mod rcu;

pub use bell::Bell;
pub use rcu::Rcu;
