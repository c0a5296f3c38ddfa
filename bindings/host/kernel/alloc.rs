// SPDX-License-Identifier: GPL-2.0

//! Boxes and vectors whose allocations [fail on demand](fail_one_in).

use crate::{
    error::{
        code::{EINVAL, ENOMEM},
        Error, Result,
    },
    sched,
};
use core::{
    cell::Cell,
    ops::{Deref, DerefMut, Range},
    pin::Pin,
};
use pinned_init::PinInit;

#[derive(Clone, Copy, Debug)]
pub struct AllocError;

impl From<AllocError> for Error {
    fn from(_: AllocError) -> Self {
        ENOMEM
    }
}

#[derive(Clone, Copy)]
pub struct Flags(());

pub const GFP_KERNEL: Flags = Flags(());

thread_local! {
    static SHORTAGE: Cell<Option<(u8, u64)>> = const { Cell::new(None) };
    static COUNTDOWN: Cell<Option<(u8, u64)>> = const { Cell::new(None) };
    static MISSING: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// Makes one allocation on a machine fail, after so many others. Returns what was left of the last
/// such call, if its allocation has not come.
pub fn fail_after(machine_and_count: Option<(u8, u64)>) -> Option<(u8, u64)> {
    COUNTDOWN.replace(machine_and_count)
}

/// Makes allocations of pages fail that have one of these lengths, as when memory is fragmented.
pub fn fail_pages(lengths: Range<usize>) {
    MISSING.set((lengths.start, lengths.end));
}

/// Decides the fate of an allocation of pages.
pub fn attempt_pages(len: usize) -> Result<(), AllocError> {
    let (start, end) = MISSING.get();
    attempt().and(
        (!(start..end).contains(&len))
            .then_some(())
            .ok_or(AllocError),
    )
}

/// Makes one in `odds` of the allocations on a machine fail, or with `None` ends that.
pub fn fail_one_in(machine_and_odds: Option<(u8, u64)>) {
    SHORTAGE.set(machine_and_odds);
}

/// Decides the fate of an allocation that may sleep.
pub fn attempt() -> Result<(), AllocError> {
    sched::might_sleep();
    if let Some((machine, count)) = COUNTDOWN.get().filter(|due| due.0 == sched::host().machine) {
        COUNTDOWN.set(count.checked_sub(1).map(|count| (machine, count)));
        return COUNTDOWN.get().map(drop).ok_or(AllocError);
    }
    match SHORTAGE.get() {
        Some((machine, odds)) if machine == sched::host().machine && sched::one_in(odds) => {
            crate::trace::count("an allocation fails");
            Err(AllocError)
        }
        _ => Ok(()),
    }
}

pub trait InPlaceInit<T>: Sized {
    type Pinned;

    fn pin_init<E>(init: impl PinInit<T, E>, flags: Flags) -> Result<Self::Pinned>
    where
        Error: From<E>;
}

pub struct KBox<T>(Box<T>);

impl<T> KBox<T> {
    pub fn new(value: T, _: Flags) -> Result<Self, AllocError> {
        attempt().map(|()| Self(Box::new(value)))
    }

    pub fn into_raw(this: Self) -> *mut T {
        Box::into_raw(this.0)
    }

    /// # Safety
    ///
    /// `raw` must be from [`Self::into_raw`], and not be used again.
    pub unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: It came from a box, which the caller gives back.
        Self(unsafe { Box::from_raw(raw) })
    }
}

impl<T> InPlaceInit<T> for KBox<T> {
    type Pinned = Pin<Self>;

    fn pin_init<E>(init: impl PinInit<T, E>, _: Flags) -> Result<Pin<Self>>
    where
        Error: From<E>,
    {
        attempt()?;
        let mut place = Box::<T>::new_uninit();
        // SAFETY: The place is valid, is only freed after an error, and is pinned below.
        unsafe { init.__pinned_init(place.as_mut_ptr()) }?;
        // SAFETY: It is initialised, and a pinned box gives no way to move it.
        Ok(unsafe { Pin::new_unchecked(Self(place.assume_init())) })
    }
}

impl<T> Deref for KBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for KBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// A vector has no room, or no such element.
pub struct OutOfRange;

impl From<OutOfRange> for Error {
    fn from(_: OutOfRange) -> Self {
        EINVAL
    }
}

#[derive(PartialEq)]
pub struct KVec<T>(Vec<T>);

pub type KVVec<T> = KVec<T>;

impl<T> KVec<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn with_capacity(capacity: usize, flags: Flags) -> Result<Self, AllocError> {
        let mut this = Self::new();
        this.reserve(capacity, flags).map(|()| this)
    }

    pub fn reserve(&mut self, more: usize, _: Flags) -> Result<(), AllocError> {
        sched::might_sleep();
        if self.0.capacity() - self.0.len() < more {
            attempt()?;
            self.0.reserve_exact(more.max(self.0.len()));
        }
        Ok(())
    }

    pub fn push(&mut self, value: T, flags: Flags) -> Result<(), AllocError> {
        self.reserve(1, flags).map(|()| self.0.push(value))
    }

    pub fn push_within_capacity(&mut self, value: T) -> Result<(), OutOfRange> {
        self.insert_within_capacity(self.0.len(), value)
    }

    pub fn insert_within_capacity(&mut self, index: usize, value: T) -> Result<(), OutOfRange> {
        let fits = index <= self.0.len() && self.0.len() < self.0.capacity();
        fits.then(|| self.0.insert(index, value)).ok_or(OutOfRange)
    }

    pub fn remove(&mut self, index: usize) -> Result<T, OutOfRange> {
        let exists = index < self.0.len();
        exists.then(|| self.0.remove(index)).ok_or(OutOfRange)
    }

    pub fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    pub fn retain(&mut self, keep: impl FnMut(&mut T) -> bool) {
        self.0.retain_mut(keep);
    }

    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.0.as_mut_ptr()
    }
}

impl<T: Clone> KVec<T> {
    pub fn from_elem(value: T, len: usize, _: Flags) -> Result<Self, AllocError> {
        attempt().map(|()| Self(vec![value; len]))
    }

    pub fn extend_from_slice(&mut self, values: &[T], flags: Flags) -> Result<(), AllocError> {
        self.reserve(values.len(), flags)?;
        self.0.extend_from_slice(values);
        Ok(())
    }
}

impl<T> Default for KVec<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Deref for KVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for KVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T: PartialEq> PartialEq<[T]> for KVec<T> {
    fn eq(&self, other: &[T]) -> bool {
        self.0 == other
    }
}

impl<T> IntoIterator for KVec<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, T> IntoIterator for &'a KVec<T> {
    type Item = &'a T;
    type IntoIter = core::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
