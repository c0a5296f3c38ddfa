// SPDX-License-Identifier: GPL-2.0

//! Which work requests of a send queue have completed.

use crate::{domain::serial, sys};
use core::cell::UnsafeCell;
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Release},
};

/// Asks for a work request's completion, and names it there.
pub type Tag = u32;

/// A work request's place in the history of its queue.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    queue: u64,
    number: u64,
}

/// What a work request's `wr_cqe` points to. Unsignalled ones need it too, for when they fail.
#[repr(C)]
#[derive(Clone, Copy)]
struct Mark {
    cqe: sys::ib_cqe,
    number: u64,
    tag: Option<Tag>,
}

/// The part of a send queue that its completions use, without the lock.
///
/// # Invariants
///
/// Work request `n` uses mark `n % marks.len()`, which is written under the queue's lock before
/// the post and then not again until `retired` has passed `n`.
pub(crate) struct SendRing {
    serial: u64,
    marks: KVec<UnsafeCell<Mark>>,
    /// Every work request below this number has completed successfully.
    retired: Atomic<u64>,
}

// SAFETY: By the invariant, no mark is read and written at the same time.
unsafe impl Sync for SendRing {}

impl SendRing {
    /// `depth` must be a power of two, and `done` pass successful completions to `retire`.
    pub(crate) fn new(depth: usize, done: sys::ib_cqe) -> Result<Self> {
        let mut marks = KVec::with_capacity(depth, GFP_KERNEL)?;
        for _ in 0..depth {
            let mark = Mark {
                cqe: done,
                number: 0,
                tag: None,
            };
            marks.push(UnsafeCell::new(mark), GFP_KERNEL)?;
        }
        Ok(Self {
            serial: serial(),
            marks,
            retired: Atomic::new(0),
        })
    }

    /// How many work requests the queue holds.
    #[inline(always)]
    pub(crate) fn depth(&self) -> usize {
        self.marks.len()
    }

    /// Makes `request` the work request with that `number`.
    ///
    /// # Safety
    ///
    /// The caller must hold the queue's lock. `number` must be the next one, and less than
    /// [`Self::depth`] ahead of [`Self::retired`].
    #[inline(always)]
    pub(crate) unsafe fn mark(
        &self,
        request: &mut sys::ib_send_wr,
        number: u64,
        tag: Option<Tag>,
    ) -> Position {
        let mark = self.marks[number as usize & (self.depth() - 1)].get();
        // SAFETY: By the caller's promises nobody else writes it, and its last user is retired.
        unsafe { ((*mark).number, (*mark).tag) = (number, tag) };
        sys::set_send_cqe(request, mark.cast());
        self.position(number)
    }

    #[inline(always)]
    pub(crate) fn position(&self, number: u64) -> Position {
        let queue = self.serial;
        Position { queue, number }
    }

    /// Retires a work request and, since a queue completes in order, all before it.
    ///
    /// # Safety
    ///
    /// `cqe` must be from a successful completion of this queue, and come in that order.
    #[inline]
    pub(crate) unsafe fn retire(&self, cqe: *mut sys::ib_cqe) -> Option<Tag> {
        // SAFETY: `cqe` is the first field of a mark that is not retired yet, and so not written.
        let mark = unsafe { *cqe.cast::<Mark>() };
        self.retired.store(mark.number + 1, Release);
        mark.tag
    }

    #[inline]
    pub(crate) fn retired(&self) -> u64 {
        self.retired.load(Acquire)
    }

    /// Whether `position` is on this queue.
    #[inline]
    pub(crate) fn holds(&self, position: Position) -> bool {
        position.queue == self.serial
    }

    #[inline]
    pub(crate) fn has_passed(&self, position: Position) -> bool {
        self.holds(position) && position.number < self.retired()
    }
}
