// SPDX-License-Identifier: GPL-2.0

//! Requests, from dispatch to their end.

use super::{Driver, Outcome};
use crate::{storage::SECTOR, Io, Operation};
use base::payload::{Lender, Payload, Segment};
use core::{
    cell::{Cell, RefCell, UnsafeCell},
    marker::PhantomData,
    ops::{Deref, Range},
    ptr::NonNull,
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sched::{self, Key},
    sync::Arc,
};
use std::rc::Rc;

#[repr(align(4096))]
struct Page(UnsafeCell<[u8; PAGE_SIZE]>);

thread_local! {
    /// The C library is slow to align them.
    #[allow(clippy::vec_box, reason = "each is lent by itself")]
    static FREE_PAGES: RefCell<Vec<Box<Page>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// In its hardware queue.
    Queued,
    /// On the requeue list of a disk that is paused.
    SetAside,
    Lent,
    Ended(Result),
}

/// The part of each page that `len` bytes fill, if they begin at `offset` in the first.
fn parts(offset: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = if len == 0 { 0 } else { offset + len };
    let part = move |page| offset.saturating_sub(page)..PAGE_SIZE.min(end - page);
    (0..end).step_by(PAGE_SIZE).map(part)
}

/// A request as the block layer has it.
pub(super) struct Slot {
    /// Those of its disk.
    key: Key,
    tenancy: Rc<Cell<u32>>,
    io: Io,
    fails_fast: bool,
    pub(super) stage: Cell<Stage>,
    mark: Cell<Option<u32>>,
    /// Scattered, as those of the page cache are.
    pages: Vec<Box<Page>>,
    /// Where its data begins in the first page, as that of direct I/O may.
    offset: usize,
}

impl Slot {
    pub(super) fn new(
        (key, tenancy): (Key, Rc<Cell<u32>>),
        io: Io,
        fails_fast: bool,
        mut data: &[u8],
    ) -> Rc<Self> {
        let offset = SECTOR * sched::pick(&[0, 0, 0, 1, 4, 7]);
        let parts = parts(offset, data.len());
        let page = |part: Range<usize>| {
            let page = FREE_PAGES.with_borrow_mut(Vec::pop);
            let mut page = page.unwrap_or_else(|| Box::new(Page(UnsafeCell::new([0; PAGE_SIZE]))));
            let own;
            (own, data) = data.split_at(part.len());
            page.0.get_mut()[part].copy_from_slice(own);
            page
        };
        Rc::new(Self {
            key,
            tenancy,
            io,
            fails_fast,
            stage: Cell::new(Stage::Queued),
            mark: Cell::new(None),
            pages: parts.map(page).collect(),
            offset,
        })
    }

    /// Copies its memory out, once it has ended.
    pub(super) fn read(&self, mut data: &mut [u8]) {
        assert!(matches!(self.stage.get(), Stage::Ended(_)));
        for (part, page) in parts(self.offset, data.len()).zip(&self.pages) {
            // SAFETY: The loan is over.
            let page = unsafe { &*page.0.get() };
            let own;
            (own, data) = data.split_at_mut(part.len());
            own.copy_from_slice(&page[part]);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        FREE_PAGES.with_borrow_mut(|free| free.append(&mut self.pages));
    }
}

pub struct Command<'r>(&'r Rc<Slot>);

impl Command<'_> {
    pub fn io(&self) -> Option<Io> {
        Some(self.0.io)
    }

    pub fn fails_fast(&self) -> bool {
        self.0.fails_fast
    }

    pub fn start_time_ns(&self) -> Option<u64> {
        None
    }

    pub fn tenancy(&self) -> u32 {
        sched::point();
        self.0.tenancy.get()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Fate {
    Taken,
    Failed(Error),
    Busy,
    Later,
}

#[must_use]
pub struct Verdict<'r>(pub(super) Fate, PhantomData<fn(&'r ()) -> &'r ()>);

pub struct Request<'r, D: Driver> {
    command: Command<'r>,
    driver: &'r Arc<D>,
}

impl<'r, D: Driver> Deref for Request<'r, D> {
    type Target = Command<'r>;

    fn deref(&self) -> &Command<'r> {
        &self.command
    }
}

impl<'r, D: Driver> Request<'r, D> {
    pub(super) fn new(slot: &'r Rc<Slot>, driver: &'r Arc<D>) -> Self {
        let command = Command(slot);
        Self { command, driver }
    }

    pub fn mark(&self) -> Option<u32> {
        self.command.0.mark.get()
    }

    pub fn lend<E>(
        self,
        note: D::Note,
        with_data: bool,
        send: impl FnOnce(Payload) -> Result<(), (E, Payload)>,
    ) -> Result<Verdict<'r>, (E, Self)> {
        let (slot, driver) = (self.command.0.clone(), self.driver.clone());
        slot.stage.set(Stage::Lent);
        let payload = Payload::new(Loan {
            slot,
            driver,
            note,
            with_data,
        });
        let ours = payload.raw();
        match send(payload) {
            Err((error, payload)) if payload.raw() == ours => {
                core::mem::forget(payload);
                // SAFETY: It is from `into_raw`, and its payload is gone.
                drop(unsafe { Box::from_raw(ours.cast::<Loan<D>>().as_ptr()) });
                self.command.0.stage.set(Stage::Queued);
                Err((error, self))
            }
            Ok(()) | Err(_) => Ok(Verdict(Fate::Taken, PhantomData)),
        }
    }

    pub fn fail(self, error: Error) -> Verdict<'r> {
        Verdict(Fate::Failed(error), PhantomData)
    }

    pub fn busy(self) -> Verdict<'r> {
        Verdict(Fate::Busy, PhantomData)
    }

    pub fn later(self) -> Verdict<'r> {
        Verdict(Fate::Later, PhantomData)
    }
}

struct Loan<D: Driver> {
    slot: Rc<Slot>,
    driver: Arc<D>,
    note: D::Note,
    with_data: bool,
}

// SAFETY: Loans pass only between the drivers' tasks, which are all on the one thread of the run.
unsafe impl<D: Driver> Send for Loan<D> {}

// SAFETY: The loan keeps the pages, which never move, and which nothing borrows until it is over.
unsafe impl<D: Driver> Lender for Loan<D> {
    fn into_raw(self) -> NonNull<()> {
        NonNull::from(Box::leak(Box::new(self))).cast()
    }

    fn len(&self) -> usize {
        usize::from(self.with_data && self.slot.io.operation.has_data())
            * self.slot.io.bytes as usize
    }

    fn is_writable(&self) -> bool {
        self.slot.io.operation == Operation::Read
    }

    unsafe fn segments(raw: NonNull<()>, f: &mut dyn FnMut(Segment)) {
        // SAFETY: It is from `into_raw`, and not completed.
        let this = unsafe { raw.cast::<Self>().as_ref() };
        for (part, page) in parts(this.slot.offset, this.len()).zip(&this.slot.pages) {
            f(Segment {
                address: page.0.get().cast::<u8>().wrapping_add(part.start),
                len: part.len(),
            });
        }
    }

    unsafe fn complete(raw: NonNull<()>, result: Result) {
        // SAFETY: It is from `into_raw`, and is not used again.
        let Self {
            slot, driver, note, ..
        } = *unsafe { Box::from_raw(raw.cast().as_ptr()) };
        assert!(slot.stage.get() == Stage::Lent, "a request ends twice");
        sched::wake(slot.key);
        let outcome = driver.completed(&Command(&slot), note, result);
        drop(driver);
        slot.stage.set(match outcome {
            Outcome::End(result) => Stage::Ended(result),
            Outcome::Retry => Stage::Queued,
            Outcome::Continue(mark) => {
                slot.mark.set(Some(mark));
                Stage::Queued
            }
        });
        sched::wake(slot.key);
    }
}
