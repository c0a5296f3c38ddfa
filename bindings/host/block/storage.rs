// SPDX-License-Identifier: GPL-2.0

//! A machine's own disks, with a volatile cache, a few tags, and whatever may befall them.

use crate::Operation;
use core::cell::{Cell, RefCell};
use kernel::{
    prelude::*,
    sched::{self, Key, MS, US},
    trace::{count, count_silently},
};
use std::{collections::BTreeMap, rc::Rc};

/// The bytes in a sector.
pub const SECTOR: usize = 512;

/// What a device is like.
#[derive(Debug)]
pub struct Model {
    /// Its node is `/dev/NAME`.
    pub name: String,
    /// The files of its directory in sysfs, such as `wwid`.
    pub attributes: Vec<(&'static str, String)>,
    /// At first.
    pub sectors: usize,
    pub block_size: u32,
    /// At first.
    pub write_cache: bool,
    /// Whether it says that it does FUA. The block layer makes up for it otherwise.
    pub fua: bool,
    /// How many requests it takes at once. Whoever submits another sleeps.
    pub tags: usize,
}

/// A sector's content, and when among all writes to the device it was written.
#[derive(Clone)]
struct Version(u64, Rc<[u8]>);

/// Sees the number and the content of each sector that is written.
type Watcher = Box<dyn Fn(usize, &[u8])>;

/// What starts afresh in each boot.
#[derive(Default)]
pub(crate) struct Boot {
    pub(crate) held: Cell<bool>,
    pub(crate) sectors_changed: Cell<u64>,
    /// What a local program has written to the page cache.
    dirty: RefCell<Vec<(usize, Vec<u8>)>>,
    busy_tags: Cell<usize>,
}

pub struct Storage {
    pub model: Model,
    /// More paths that lead to it.
    pub links: RefCell<Vec<String>>,
    pub read_only: Cell<bool>,
    pub write_cache: Cell<bool>,
    /// Whether it can refuse a request for which it has no tag. If not, a suspension blocks too.
    pub takes_nowait: Cell<bool>,
    /// Every request that covers it fails.
    pub bad_sector: Cell<Option<usize>>,
    /// Every request takes this much longer.
    pub delay: Cell<u64>,
    machine: u8,
    pub(crate) number: usize,
    pub(crate) pulled: Cell<bool>,
    suspended: Cell<bool>,
    requests: Cell<u64>,
    steps: Cell<u64>,
    /// What a read gets, and what a power cut is sure to leave.
    visible: RefCell<Vec<Version>>,
    durable: RefCell<Vec<Version>>,
    writes: Cell<u64>,
    pub(crate) boot: RefCell<Boot>,
    stalled_until: Cell<u64>,
    flushes_to_fail: Cell<u32>,
    watcher: Watcher,
}

pub(crate) struct Transfer {
    pub(crate) operation: Operation,
    pub(crate) sector: usize,
    pub(crate) bytes: usize,
    pub(crate) data: Vec<*mut [u8]>,
    pub(crate) fua: bool,
    pub(crate) preflush: bool,
}

/// One of a device's tags.
pub(crate) struct Tag(());

thread_local! {
    /// By name and number.
    static ALL: RefCell<BTreeMap<(&'static str, usize), &'static Storage>> = const { RefCell::new(BTreeMap::new()) };
}

impl Storage {
    /// Gives `machine` a device that is full of zeros.
    pub fn install(machine: u8, model: Model, watcher: Watcher) -> &'static Self {
        let blank = vec![Version(0, [0; SECTOR].into()); model.sectors];
        let this: &Self = Box::leak(Box::new(Self {
            links: RefCell::default(),
            read_only: Cell::new(false),
            write_cache: Cell::new(model.write_cache),
            takes_nowait: Cell::new(true),
            bad_sector: Cell::new(None),
            delay: Cell::new(0),
            model,
            machine,
            pulled: Cell::new(false),
            suspended: Cell::new(false),
            requests: Cell::new(0),
            steps: Cell::new(0),
            number: ALL.with_borrow(BTreeMap::len),
            visible: RefCell::new(blank.clone()),
            durable: RefCell::new(blank),
            writes: Cell::new(0),
            boot: RefCell::default(),
            stalled_until: Cell::new(0),
            flushes_to_fail: Cell::new(0),
            watcher,
        }));
        ALL.with_borrow_mut(|all| all.insert((&this.model.name, this.number), this));
        this
    }

    /// The present machine's device at `path`.
    pub(crate) fn at(path: &CStr) -> Result<&'static Self> {
        sched::might_sleep();
        fn words(path: &str) -> impl Iterator<Item = &str> {
            path.split('/').filter(|word| !matches!(*word, "" | "."))
        }
        let (path, machine) = (path.to_string_lossy(), sched::host().machine);
        let is_named = |this: &Self| {
            words(&path).eq(["dev", &this.model.name])
                || (this.links.borrow().iter()).any(|link| words(&path).eq(words(link)))
        };
        let is_it = |this: &&Self| this.machine == machine && !this.pulled.get() && is_named(this);
        let name = words(&path).last().unwrap_or_default();
        ALL.with_borrow(|all| {
            let all: &BTreeMap<(&str, usize), _> = all;
            let likely = all.range((name, 0)..=(name, usize::MAX));
            let found = likely.chain(all).map(|(_, this)| *this).find(is_it);
            found.ok_or(ENOENT)
        })
    }

    pub fn sectors(&self) -> usize {
        self.visible.borrow().len()
    }

    pub fn resize(&self, sectors: usize) {
        for content in [&self.visible, &self.durable] {
            (content.borrow_mut()).resize(sectors, Version(0, [0; SECTOR].into()));
        }
    }

    /// Removes it for good.
    pub fn pull(&self) {
        self.pulled.set(true);
    }

    /// Has every request wait, or lets them go on.
    pub fn suspend(&self, suspended: bool) {
        self.suspended.set(suspended);
        sched::wake(Key::of("a suspended device", self));
    }

    /// How many requests have been submitted to it.
    pub fn requests(&self) -> u64 {
        self.requests.get()
    }

    /// How often a request has begun, taken effect or ended.
    pub fn steps(&self) -> u64 {
        self.steps.get()
    }

    /// Sleeps until the next of those, or for `span`.
    pub fn await_step(&self, span: u64) {
        sched::wait(Key::of("a device's step", self), Some(sched::now() + span));
    }

    fn step(&self) {
        self.steps.set(self.steps.get() + 1);
        sched::wake(Key::of("a device's step", self));
    }

    /// Opens it exclusively, as a mount does.
    pub fn hold(&self) -> Result {
        match self.boot.borrow().held.replace(true) {
            true => Err(EBUSY),
            false => Ok(()),
        }
    }

    /// Ends a [`Self::hold`].
    pub fn let_go(&self) {
        self.boot.borrow().held.set(false);
    }

    /// What a read of `sector` would get.
    pub fn visible(&self, sector: usize) -> Rc<[u8]> {
        self.visible.borrow()[sector].1.clone()
    }

    /// What is on the medium.
    pub fn durable(&self, sector: usize) -> Rc<[u8]> {
        self.durable.borrow()[sector].1.clone()
    }

    /// Writes a sector for good, as a program on its machine would.
    pub fn write_locally(&self, sector: usize, bytes: &[u8]) {
        self.write(sector, bytes, true);
    }

    /// The same, into the page cache only.
    pub fn write_buffered(&self, sector: usize, bytes: &[u8]) {
        (self.boot.borrow().dirty.borrow_mut()).push((sector, bytes.into()));
    }

    pub(crate) fn has_dirty_pages(&self) -> bool {
        !self.boot.borrow().dirty.borrow().is_empty()
    }

    pub fn write_dirty_pages(&self) {
        let dirty = self.boot.borrow().dirty.take();
        (dirty.iter()).for_each(|(sector, bytes)| self.write(*sector, bytes, false));
    }

    /// Has about half of the requests that come in the next `span` wait until that is over.
    pub fn stall(&self, span: u64) {
        self.stalled_until.set(sched::now() + span);
    }

    /// Has the next `count` flushes fail.
    pub fn fail_flushes(&self, count: u32) {
        self.flushes_to_fail.set(count);
    }

    /// Its machine has lost power.
    pub fn cut_power(&self) {
        self.boot.take();
        self.lose_cache(|| sched::one_in(4));
    }

    /// Empties the cache. A sector in it reaches the medium if `survives` says so.
    pub fn lose_cache(&self, survives: impl Fn() -> bool) {
        let (mut visible, mut durable) = (self.visible.borrow_mut(), self.durable.borrow_mut());
        for (visible, durable) in visible.iter_mut().zip(durable.iter_mut()) {
            if visible.0 != durable.0 && survives() {
                *durable = visible.clone();
            } else if visible.0 != durable.0 {
                count_silently("a cached sector is lost");
                *visible = durable.clone();
            }
        }
    }

    fn write(&self, sector: usize, bytes: &[u8], durably: bool) {
        (self.watcher)(sector, bytes);
        self.writes.set(self.writes.get() + 1);
        let changed = &self.boot.borrow().sectors_changed;
        changed.set(changed.get() + 1);
        let version = Version(self.writes.get(), bytes.into());
        if durably || !self.write_cache.get() {
            self.durable.borrow_mut()[sector] = version.clone();
        }
        self.visible.borrow_mut()[sector] = version;
    }

    /// Makes durable what was written before this call, and nothing that is written during it.
    fn flush(&self) -> Result {
        if !self.write_cache.get() {
            return Ok(());
        }
        let covered = self.visible.borrow().clone();
        self.take_time();
        if let Some(left) = self.flushes_to_fail.get().checked_sub(1) {
            count("a flush fails");
            self.flushes_to_fail.set(left);
            return Err(EIO);
        }
        for (covered, durable) in covered.into_iter().zip(&mut *self.durable.borrow_mut()) {
            if covered.0 > durable.0 {
                *durable = covered;
            }
        }
        Ok(())
    }

    fn take_time(&self) {
        let stall = self.stalled_until.get().saturating_sub(sched::now());
        let stall = if sched::one_in(2) { stall } else { 0 };
        sched::sleep(self.delay.get() + stall + US + sched::spread(2 * MS));
    }

    /// Whether [`Self::take_tag`] would sleep.
    pub(crate) fn is_full(&self) -> bool {
        self.boot.borrow().busy_tags.get() == self.model.tags
    }

    pub(crate) fn take_tag(&self) -> Tag {
        sched::might_sleep();
        while self.suspended.get() && !self.takes_nowait.get() {
            sched::wait(Key::of("a suspended device", self), None);
        }
        self.requests.set(self.requests.get() + 1);
        while self.is_full() {
            count_silently("a device has no tag left");
            sched::wait(Key::of("a device's tag", self), None);
        }
        let busy = &self.boot.borrow().busy_tags;
        busy.set(busy.get() + 1);
        Tag(())
    }

    /// Carries out a request, at some moment before this returns.
    ///
    /// # Safety
    ///
    /// The data of a read or write must stay valid until then.
    pub(crate) unsafe fn execute(&self, _: Tag, transfer: &Transfer) -> Result {
        let sectors = transfer.sector..transfer.sector + transfer.bytes / SECTOR;
        while self.suspended.get() {
            sched::wait(Key::of("a suspended device", self), None);
        }
        self.step();
        let is_bad = (self.bad_sector.get()).is_some_and(|bad| sectors.contains(&bad));
        let mut result = match transfer.preflush {
            _ if sectors.end > self.sectors() || is_bad || self.pulled.get() => Err(EIO),
            true => self.flush(),
            false => Ok(()),
        };
        if result.is_ok() && !sectors.is_empty() {
            self.take_time();
            if transfer.operation.has_data() {
                // SAFETY: The caller says so, and no task runs while this is used.
                let data = transfer.data.iter().map(|part| unsafe { &mut **part });
                for (sector, bytes) in sectors.zip(data.flat_map(|part| part.chunks_mut(SECTOR))) {
                    match transfer.operation {
                        Operation::Read => bytes.copy_from_slice(&self.visible.borrow()[sector].1),
                        _ => self.write(sector, bytes, transfer.fua),
                    }
                }
            } else if transfer.operation == Operation::SecureErase {
                result = Err(EOPNOTSUPP);
            } else {
                sectors.for_each(|sector| self.write(sector, &[0; SECTOR], false));
            }
            self.step();
            sched::sleep(sched::spread(200 * US));
        }
        self.step();
        let busy = &self.boot.borrow().busy_tags;
        busy.set(busy.get() - 1);
        sched::wake(Key::of("a device's tag", self));
        result
    }
}
