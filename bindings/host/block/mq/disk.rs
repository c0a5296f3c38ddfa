// SPDX-License-Identifier: GPL-2.0

//! Adding, changing and removing a disk.

use super::{queue::Queue, Driver, Job, User};
use crate::Limits;
use base::sysfs::{Attr, Dir, Link};
use core::{
    cell::{Cell, RefCell},
    marker::PhantomData,
};
use kernel::{
    prelude::*,
    sched::{self, Key},
    sync::Arc,
};
use std::{collections::BTreeMap, rc::Rc};

pub struct DiskNames {
    name: &'static CStr,
    owner: &'static ThisModule,
}

impl DiskNames {
    pub fn new(name: &'static CStr, owner: &'static ThisModule) -> Result<Self> {
        kernel::alloc::attempt()?;
        Ok(Self { name, owner })
    }
}

/// Restarts every queue that shares it, and not just the first.
pub struct Backlog {
    /// Gives it an address of its own.
    _place: u8,
}

impl Backlog {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { _place: 0 }, GFP_KERNEL)?)
    }

    fn key(&self) -> Key {
        Key::of("a request", self)
    }

    pub fn restart_one(&self) {
        sched::wake(self.key());
    }
}

pub struct DiskConfig {
    pub limits: Limits,
    pub optimal_io_size: u32,
    pub virtual_boundary_mask: usize,
    pub sectors: u64,
    pub read_only: bool,
    pub depth: usize,
    pub poll_queues: usize,
    pub backlog: Arc<Backlog>,
}

pub struct Disk<D: Driver> {
    index: u32,
    path: String,
    dir: Dir,
    _backlog: Arc<Backlog>,
    driver: PhantomData<D>,
}

thread_local! {
    /// Where the search for a disk's number begins.
    static FIRST_FREE: RefCell<BTreeMap<sched::Host, u32>> = const { RefCell::new(BTreeMap::new()) };
}

// SAFETY: Disks pass only between the drivers' tasks, which are all on the one thread of the run.
unsafe impl<D: Driver> Send for Disk<D> {}

impl<D: Driver> Disk<D> {
    pub fn add(names: &DiskNames, config: &DiskConfig, driver: Arc<D>) -> Result<Self> {
        kernel::alloc::attempt()?;
        let add_dir = |index: u32| {
            let path = format!("/sys/block/{}{index}", names.name.to_string_lossy());
            Some((index, Dir::at(path.clone(), names.owner).ok()?, path))
        };
        let first = FIRST_FREE.with_borrow(|all| all.get(&sched::host()).copied());
        let (index, dir, path) = (first.unwrap_or(0)..).find_map(add_dir).ok_or(ENOSPC)?;
        FIRST_FREE.with_borrow_mut(|all| all.insert(sched::host(), index));
        let queue = Rc::new(Queue {
            limits: config.limits,
            read_only: Cell::new(config.read_only),
            depth: config.depth,
            poll_queues: config.poll_queues,
            key: config.backlog.key(),
            driver: RefCell::new(Some(Rc::new(driver))),
            sectors: Cell::new(config.sectors),
            busy_tags: Cell::new(0),
            paused: Cell::new(false),
            refuses_opens: Cell::new(false),
            users: Cell::new(0),
            tenancy: Rc::default(),
        });
        Queue::register(&path, Some(queue));
        // The scan for partitions, which may fail.
        User::open(&path, false)?.run(&mut [Job::read(0, 8)], false, |_, _, _| ());
        Ok(Self {
            index,
            path,
            dir,
            _backlog: config.backlog.clone(),
            driver: PhantomData,
        })
    }

    fn queue(&self) -> Rc<Queue> {
        sched::point();
        Queue::find(&self.path).expect("a disk has a queue")
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    pub fn tenancy(&self) -> u32 {
        self.queue().tenancy.get()
    }

    pub fn child_dir<T: Send + Sync>(
        &self,
        name: &[u8],
        data: Arc<T>,
        attrs: &'static [Attr<T>],
    ) -> Result<Dir> {
        self.dir.child(name, data, attrs)
    }

    pub fn link_from(&self, parent: &Dir, name: &[u8]) -> Result<Link> {
        parent.link_to(name, self.path.clone())
    }

    pub fn sectors(&self) -> u64 {
        self.queue().sectors.get()
    }

    pub fn resize(&self, sectors: u64) {
        sched::might_sleep();
        self.queue().sectors.set(sectors);
    }

    pub fn limit_dirty_pages(&self) {}

    pub fn announce(&self, online: bool) {
        sched::might_sleep();
        kernel::note!("{}: uevent, online={online}", self.path);
    }

    pub fn set_paused(&self, paused: bool) {
        let queue = self.queue();
        if queue.paused.replace(paused) {
            queue.restart();
        }
    }

    pub fn set_read_only(&self, read_only: bool) {
        self.queue().read_only.set(read_only);
    }

    pub fn allow_opens(&self) {
        self.queue().refuses_opens.set(false);
    }

    pub fn refuse_opens_if_unused(&self, also: impl FnOnce() -> Result) -> Result {
        let queue = self.queue();
        if queue.users.get() != 0 {
            return Err(EBUSY);
        }
        // An open fails meanwhile, where Linux would have it wait.
        queue.refuses_opens.set(true);
        also().inspect_err(|_| queue.refuses_opens.set(false))
    }
}

impl<D: Driver> Drop for Disk<D> {
    fn drop(&mut self) {
        let queue = self.queue();
        queue.refuses_opens.set(true);
        let driver = queue.driver.take();
        self.set_paused(false);
        while queue.busy_tags.get() != 0 {
            sched::wait(queue.key, None);
        }
        drop(driver);
        Queue::register(&self.path, None);
        FIRST_FREE.with_borrow_mut(|all| all.remove(&sched::host()));
    }
}
