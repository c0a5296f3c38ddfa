// SPDX-License-Identifier: GPL-2.0

//! A program that has a disk open, together with what blk-mq does for its requests.

use super::{
    queue::{Operations, Queue},
    request::{Fate, Slot, Stage},
    HwQueue,
};
use crate::{storage::SECTOR, Io, Operation};
use kernel::{
    prelude::*,
    sched::{self, MS, US},
    sync::rcu,
    trace::count_silently,
};
use std::rc::Rc;

/// A request as a program makes it.
pub struct Job {
    pub operation: Operation,
    pub sector: u64,
    pub fua: bool,
    /// As those of dm-multipath do.
    pub fails_fast: bool,
    /// What is to be written, or what has been read.
    pub data: Vec<u8>,
}

impl Job {
    pub fn read(sector: u64, sectors: usize) -> Self {
        Self {
            operation: Operation::Read,
            ..Self::write(sector, vec![0xee; sectors * SECTOR], false)
        }
    }

    pub fn write(sector: u64, data: Vec<u8>, fua: bool) -> Self {
        Self {
            operation: Operation::Write,
            sector,
            fua,
            fails_fast: false,
            data,
        }
    }

    /// A discard, or a write of zeroes.
    pub fn without_data(operation: Operation, sector: u64, sectors: usize) -> Self {
        Self {
            operation,
            ..Self::write(sector, vec![0; sectors * SECTOR], false)
        }
    }

    pub fn flush() -> Self {
        Self {
            operation: Operation::Flush,
            ..Self::write(0, Vec::new(), false)
        }
    }
}

/// An open disk. Dropping it closes the disk.
pub struct User(Rc<Queue>);

/// A job that has a tag.
struct Active {
    index: usize,
    slot: Rc<Slot>,
    driver: Rc<dyn Operations>,
    /// The disk has no FUA, so a flush must follow.
    flush_next: bool,
}

impl User {
    /// Opens the present host's disk whose directory in sysfs is `path`.
    pub fn open(path: &str, writable: bool) -> Result<Self> {
        let queue = Queue::find(path).filter(|queue| !queue.refuses_opens.get());
        let queue = queue.ok_or(ENXIO)?;
        if writable && queue.read_only.get() {
            return Err(EPERM);
        }
        queue.users.set(queue.users.get() + 1);
        Ok(Self(queue))
    }

    /// The most sectors in a job.
    pub fn max_sectors(&self) -> usize {
        let limits = &self.0.limits;
        (limits.max_hw_sectors as usize).min(usize::from(limits.max_segments) * 8)
    }

    pub fn sectors(&self) -> u64 {
        self.0.sectors.get()
    }

    /// Whether writes are volatile until a flush.
    pub fn has_write_cache(&self) -> bool {
        self.0.limits.write_cache
    }

    /// Submits `jobs` under one plug, and calls `ended` with the index of each as it ends.
    ///
    /// With `polled`, they go to a poll queue if the disk has one.
    pub fn run(&self, jobs: &mut [Job], polled: bool, mut ended: impl FnMut(usize, &Job, Result)) {
        let queue = &self.0;
        let hw_queue = match queue.poll_queues {
            polls @ 1.. if polled => HwQueue::Poll(sched::cpu() as usize % polls),
            _ => HwQueue::Cpu(sched::cpu() as usize),
        };
        let (mut next, mut active, mut pause) = (0, Vec::<Active>::new(), 20 * US);
        while next < jobs.len() || !active.is_empty() {
            while next < jobs.len() && queue.busy_tags.get() < queue.depth {
                match self.take_tag(next, &jobs[next]) {
                    Ok(job) => active.push(job),
                    Err(result) => ended(next, &jobs[next], result),
                }
                next += 1;
            }
            let mut must_look_again = self.dispatch(&active, hw_queue);
            let lent = active
                .iter()
                .find(|job| job.slot.stage.get() == Stage::Lent);
            if let (HwQueue::Poll(number), Some(job)) = (hw_queue, lent) {
                if job.driver.poll(number) != 0 {
                    count_silently("a poll finds completions");
                }
                must_look_again = true;
            }

            let outcome = |(place, job): (usize, &Active)| match job.slot.stage.get() {
                Stage::Ended(result) => Some((place, result)),
                _ => None,
            };
            let mut any = false;
            while let Some((place, result)) = active.iter().enumerate().find_map(outcome) {
                let job = &mut active[place];
                any = true;
                if result.is_ok() && core::mem::take(&mut job.flush_next) {
                    job.slot = self.slot(&Job::flush());
                    continue;
                }
                let Active { index, slot, .. } = active.remove(place);
                if jobs[index].operation == Operation::Read {
                    slot.read(&mut jobs[index].data);
                }
                queue.busy_tags.set(queue.busy_tags.get() - 1);
                queue.restart();
                ended(index, &jobs[index], result);
            }

            // No task has run since that look at the stages.
            let has_tag = next < jobs.len() && queue.busy_tags.get() < queue.depth;
            let is_due = |job: &Active| self.is_due(&job.slot);
            let is_back = !must_look_again && active.iter().any(is_due);
            if any || has_tag || is_back || (active.is_empty() && next == jobs.len()) {
                continue;
            }
            sched::wait(queue.key, must_look_again.then(|| sched::now() + pause));
            pause = (2 * pause).min(200 * MS);
        }
    }

    /// The error is the result of a job that the driver is not asked about.
    fn take_tag(&self, index: usize, job: &Job) -> Result<Active, Result> {
        let (queue, sectors) = (&self.0, job.data.len() / SECTOR);
        assert!(sectors <= self.max_sectors(), "a job is too long");
        let driver = queue.driver.borrow().clone().ok_or(Err(EIO))?;
        if job.sector + sectors as u64 > queue.sectors.get() {
            return Err(Err(EIO));
        }
        if job.operation == Operation::Flush && !queue.limits.write_cache {
            return Err(Ok(()));
        }
        queue.busy_tags.set(queue.busy_tags.get() + 1);
        Ok(Active {
            index,
            slot: self.slot(job),
            driver,
            flush_next: job.fua && queue.limits.write_cache && !queue.limits.fua,
        })
    }

    fn slot(&self, job: &Job) -> Rc<Slot> {
        let io = Io {
            operation: job.operation,
            sector: job.sector,
            bytes: job.data.len() as u32,
            priority: 0,
            sync: true,
            fua: job.fua && self.0.limits.fua,
            preflush: job.operation == Operation::Flush,
            no_unmap: false,
        };
        let data = if job.operation.has_data() {
            &job.data[..]
        } else {
            &[]
        };
        Slot::new(
            (self.0.key, self.0.tenancy.clone()),
            io,
            job.fails_fast,
            data,
        )
    }

    fn is_due(&self, slot: &Slot) -> bool {
        match slot.stage.get() {
            Stage::Queued => true,
            Stage::SetAside => !self.0.paused.get(),
            Stage::Lent | Stage::Ended(_) => false,
        }
    }

    /// Offers the driver what is due. Returns whether it has left some in the queue.
    fn dispatch(&self, active: &[Active], hw_queue: HwQueue) -> bool {
        let due: Vec<_> = active.iter().filter(|job| self.is_due(&job.slot)).collect();
        for (n, Active { slot, driver, .. }) in due.iter().enumerate() {
            let _rcu = rcu::read_lock();
            slot.stage.set(Stage::Queued);
            match driver.queue(slot, hw_queue, n + 1 < due.len()) {
                Fate::Taken => continue,
                Fate::Failed(error) => slot.stage.set(Stage::Ended(Err(error))),
                Fate::Later if self.0.paused.get() => slot.stage.set(Stage::SetAside),
                Fate::Busy | Fate::Later => {
                    count_silently("a driver leaves a request in its queue");
                    driver.commit(hw_queue);
                    return true;
                }
            }
            driver.commit(hw_queue);
        }
        false
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let Queue { users, tenancy, .. } = &*self.0;
        users.set(users.get() - 1);
        tenancy.set(tenancy.get() + u32::from(users.get() == 0));
    }
}
