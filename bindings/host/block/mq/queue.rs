// SPDX-License-Identifier: GPL-2.0

//! What a disk and its users share.

use super::{
    request::{Fate, Request, Slot},
    Driver, HwQueue,
};
use crate::Limits;
use core::cell::{Cell, RefCell};
use kernel::{
    sched::{self, Host, Key},
    sync::Arc,
};
use std::{collections::BTreeMap, rc::Rc};

/// A [`Driver`] without its type.
pub(super) trait Operations {
    fn queue(&self, slot: &Rc<Slot>, queue: HwQueue, more: bool) -> Fate;
    fn commit(&self, queue: HwQueue);
    fn poll(&self, queue: usize) -> usize;
}

impl<D: Driver> Operations for Arc<D> {
    fn queue(&self, slot: &Rc<Slot>, queue: HwQueue, more: bool) -> Fate {
        D::queue(self, Request::new(slot, self), queue, more).0
    }

    fn commit(&self, queue: HwQueue) {
        D::commit(self, queue);
    }

    fn poll(&self, queue: usize) -> usize {
        D::poll(self, queue)
    }
}

/// The side of a disk that its users see, which they may keep after it is removed.
pub(super) struct Queue {
    pub(super) limits: Limits,
    pub(super) read_only: Cell<bool>,
    pub(super) depth: usize,
    pub(super) poll_queues: usize,
    /// Is woken by whatever a user of the disk may be waiting for.
    pub(super) key: Key,
    /// `None` once no more requests are taken.
    pub(super) driver: RefCell<Option<Rc<dyn Operations>>>,
    pub(super) sectors: Cell<u64>,
    pub(super) busy_tags: Cell<usize>,
    pub(super) paused: Cell<bool>,
    pub(super) refuses_opens: Cell<bool>,
    pub(super) users: Cell<usize>,
    pub(super) tenancy: Rc<Cell<u32>>,
}

thread_local! {
    // Dropping a queue runs the driver's code, which only a task may.
    static QUEUES: &'static RefCell<BTreeMap<(Host, String), Rc<Queue>>> = Box::leak(Box::default());
}

impl Queue {
    /// Finds the present host's disk with that directory in sysfs.
    pub(super) fn find(path: &str) -> Option<Rc<Self>> {
        QUEUES.with(|all| all.borrow().get(&(sched::host(), path.into())).cloned())
    }

    /// Makes `queue` the present host's disk at `path`, or removes that.
    pub(super) fn register(path: &str, queue: Option<Rc<Self>>) {
        let place = (sched::host(), path.into());
        QUEUES.with(|all| match queue {
            Some(queue) => all.borrow_mut().insert(place, queue),
            None => all.borrow_mut().remove(&place),
        });
    }

    pub(super) fn restart(&self) {
        sched::wake(self.key);
    }
}
