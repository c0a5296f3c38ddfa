// SPDX-License-Identifier: GPL-2.0

//! Kernel threads.

use core::fmt;
use kernel::{
    prelude::*,
    sched::{self, TaskId},
};

/// Dropping it waits until the thread has ended.
pub struct Thread(TaskId);

impl Thread {
    pub fn spawn(name: fmt::Arguments<'_>, f: impl FnOnce() + Send + 'static) -> Result<Self> {
        kernel::alloc::attempt()?;
        let task = sched::spawn(sched::host(), &name.to_string(), f);
        sched::point();
        Ok(Self(task))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        sched::join(self.0);
    }
}

pub struct Caller(Option<u64>);

impl Caller {
    pub fn current() -> Self {
        Self(sched::signal_at())
    }

    pub fn is_killed(&self) -> bool {
        self.0.is_some_and(|at| at <= sched::now())
    }
}

/// No allocation starts I/O here.
pub fn without_io<R>(f: impl FnOnce() -> R) -> R {
    f()
}

pub use sched::grace_period as wait_for_preempted;
