// SPDX-License-Identifier: GPL-2.0

//! Work queues. Each piece of work is a task.

use crate::sync::Bell;
use kernel::{
    prelude::*,
    sched::{self, TaskId},
    sync::{Arc, Mutex},
};

pub enum Next {
    Wait(Option<u64>),
    Done,
}

pub struct WorkQueue {
    name: &'static str,
    tasks: Mutex<Vec<TaskId>>,
}

impl WorkQueue {
    pub fn new(name: &'static CStr, _many: u16) -> Result<Self> {
        kernel::alloc::attempt()?;
        let (name, tasks) = (name.to_str().expect("a name"), Mutex::new(Vec::new()));
        Ok(Self { name, tasks })
    }

    pub fn for_reclaim(name: &'static CStr) -> Result<Self> {
        Self::new(name, 0)
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        argument: T,
        f: impl FnOnce(T) + Send + 'static,
    ) -> Result<(), T> {
        if kernel::alloc::attempt().is_err() {
            return Err(argument);
        }
        let mut tasks = self.tasks.lock();
        tasks.push(sched::spawn(sched::host(), self.name, || f(argument)));
        Ok(())
    }

    pub fn serve(&self, bell: Arc<Bell>, mut f: impl FnMut() -> Next + Send + 'static) -> Result {
        let run = move |()| {
            while let Next::Wait(timeout) = f() {
                bell.wait(timeout);
            }
        };
        self.spawn((), run).map_err(|()| ENOMEM)
    }
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        let tasks = core::mem::take(&mut *self.tasks.lock());
        tasks.into_iter().for_each(sched::join);
    }
}
