// SPDX-License-Identifier: GPL-2.0

//! What blk-mq's callbacks need of a disk.

use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
};

use super::{
    backlog::{Backlog, Waiter},
    Driver, HwQueue,
};
use crate::sys;

/// A request queue's `queuedata`.
pub(super) struct QueueData<D: Driver> {
    pub(super) driver: Arc<D>,
    pub(super) backlog: Arc<Backlog>,
    /// One for each hardware queue.
    pub(super) waiters: KVec<Arc<Waiter>>,
    /// Requests that are left for later stay on the requeue list.
    pub(super) paused: Atomic<bool>,
    pub(super) cpu_queues: usize,
}

impl<D: Driver> QueueData<D> {
    /// # Safety
    ///
    /// `queue` must belong to a `Disk<D>` whose drop cannot finish within `'a`.
    #[inline]
    pub(super) unsafe fn of<'a>(queue: *mut sys::request_queue) -> &'a Self {
        // SAFETY: Such a disk owns its queue's data.
        unsafe { &*(*queue).queuedata.cast() }
    }

    #[inline]
    pub(super) fn hw_queue(&self, number: c_uint) -> HwQueue {
        let number = number as usize;
        number
            .checked_sub(self.cpu_queues)
            .map_or(HwQueue::Cpu(number), HwQueue::Poll)
    }
}
