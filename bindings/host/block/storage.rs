// SPDX-License-Identifier: GPL-2.0

//! A machine's own disks, with a volatile cache, a few tags, and stalls.

use crate::Operation;
use core::cell::{Cell, RefCell};
use kernel::{
    prelude::*,
    sched::{self, Key, MS, US},
    trace::{count, count_silently},
};
use std::rc::Rc;

/// The bytes in a sector.
pub const SECTOR: usize = 512;

/// What a device is like.
#[derive(Debug)]
pub struct Model {
    /// Its node is `/dev/NAME`.
    pub name: String,
    /// Its identity.
    pub wwid: Option<String>,
    pub sectors: usize,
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
    busy_tags: Cell<usize>,
}

pub struct Storage {
    pub model: Model,
    pub(crate) machine: u8,
    pub(crate) number: usize,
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
    pub(crate) data: *mut [u8],
    pub(crate) fua: bool,
    pub(crate) preflush: bool,
}

/// One of a device's tags.
pub(crate) struct Tag(());

thread_local! {
    static ALL: RefCell<Vec<&'static Storage>> = const { RefCell::new(Vec::new()) };
}

impl Storage {
    /// Gives `machine` a device that is full of zeros.
    pub fn install(machine: u8, model: Model, watcher: Watcher) -> &'static Self {
        let blank = vec![Version(0, [0; SECTOR].into()); model.sectors];
        let this = Box::leak(Box::new(Self {
            model,
            machine,
            number: ALL.with_borrow(Vec::len),
            visible: RefCell::new(blank.clone()),
            durable: RefCell::new(blank),
            writes: Cell::new(0),
            boot: RefCell::default(),
            stalled_until: Cell::new(0),
            flushes_to_fail: Cell::new(0),
            watcher,
        }));
        ALL.with_borrow_mut(|all| all.push(this));
        this
    }

    pub(crate) fn find(chosen: impl Fn(&Self) -> bool) -> Option<&'static Self> {
        ALL.with_borrow(|all| all.iter().copied().find(|storage| chosen(storage)))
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
        let (mut visible, mut durable) = (self.visible.borrow_mut(), self.durable.borrow_mut());
        for (visible, durable) in visible.iter_mut().zip(durable.iter_mut()) {
            if visible.0 != durable.0 && sched::one_in(4) {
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
        if durably || !self.model.write_cache {
            self.durable.borrow_mut()[sector] = version.clone();
        }
        self.visible.borrow_mut()[sector] = version;
    }

    /// Makes durable what was written before this call, and nothing that is written during it.
    pub(crate) fn flush(&self) -> Result {
        if !self.model.write_cache {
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
        sched::sleep(stall + US + sched::spread(2 * MS));
    }

    pub(crate) fn take_tag(&self) -> Tag {
        sched::might_sleep();
        while self.boot.borrow().busy_tags.get() == self.model.tags {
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
        let sectors = transfer.sector..transfer.sector + transfer.data.len() / SECTOR;
        let mut result = match transfer.preflush {
            _ if sectors.end > self.model.sectors => Err(EIO),
            true => self.flush(),
            false => Ok(()),
        };
        if result.is_ok() && !sectors.is_empty() {
            self.take_time();
            if transfer.operation.has_data() {
                // SAFETY: The caller says so, and no task runs while this is used.
                let data = unsafe { &mut *transfer.data };
                for (sector, bytes) in sectors.zip(data.chunks_mut(SECTOR)) {
                    match transfer.operation {
                        Operation::Read => bytes.copy_from_slice(&self.visible(sector)),
                        _ => self.write(sector, bytes, transfer.fua),
                    }
                }
            } else {
                result = Err(EOPNOTSUPP);
            }
            sched::sleep(sched::spread(200 * US));
        }
        let busy = &self.boot.borrow().busy_tags;
        busy.set(busy.get() - 1);
        sched::wake(Key::of("a device's tag", self));
        result
    }
}
