// SPDX-License-Identifier: GPL-2.0

//! One type for the atomics of both `kernel` and `core`. Every ordering is sequentially consistent.

use crate::sched;
use core::cell::{Cell, OnceCell};

pub use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst as Full};

pub type AtomicBool = Atomic<bool>;
pub type AtomicU8 = Atomic<u8>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;
pub type AtomicUsize = Atomic<usize>;

#[derive(Default)]
pub struct Atomic<T: Copy>(Cell<T>);

// SAFETY: Every access follows a `sched::point`, and so is on the one thread of the run.
unsafe impl<T: Copy> Sync for Atomic<T> {}
// SAFETY: Likewise.
unsafe impl<T: Copy> Send for Atomic<T> {}

impl<T: Copy> Atomic<T> {
    pub const fn new(value: T) -> Self {
        Self(Cell::new(value))
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }

    fn update(&self, f: impl FnOnce(T) -> T) -> T {
        sched::point();
        self.0.replace(f(self.0.get()))
    }

    pub fn load(&self, _: Ordering) -> T {
        sched::point();
        self.0.get()
    }

    pub fn store(&self, value: T, _: Ordering) {
        sched::point();
        self.0.set(value);
    }

    pub fn swap(&self, value: T, _: Ordering) -> T {
        sched::point();
        self.0.replace(value)
    }

    pub fn xchg(&self, value: T, order: Ordering) -> T {
        self.swap(value, order)
    }

    pub fn fetch_update(
        &self,
        _: Ordering,
        _: Ordering,
        f: impl FnOnce(T) -> Option<T>,
    ) -> Result<T, T> {
        sched::point();
        let old = self.0.get();
        f(old).map(|new| self.0.replace(new)).ok_or(old)
    }

    pub fn cmpxchg(&self, old: T, new: T, order: Ordering) -> Result<T, T>
    where
        T: PartialEq,
    {
        self.fetch_update(order, order, |now| (now == old).then_some(new))
    }
}

impl Atomic<bool> {
    pub fn fetch_or(&self, value: bool, _: Ordering) -> bool {
        self.update(|old| old | value)
    }
}

macro_rules! arithmetic {
    ($($type:ty)+) => {$(
        impl Atomic<$type> {
            pub fn add(&self, value: $type, order: Ordering) {
                self.fetch_add(value, order);
            }

            pub fn fetch_add(&self, value: $type, _: Ordering) -> $type {
                self.update(|old| old.wrapping_add(value))
            }

            pub fn fetch_sub(&self, value: $type, _: Ordering) -> $type {
                self.update(|old| old.wrapping_sub(value))
            }

            pub fn fetch_max(&self, value: $type, _: Ordering) -> $type {
                self.update(|old| old.max(value))
            }
        }
    )+};
}

arithmetic!(u32 u64 usize isize);

/// As in the kernel, it is still empty for a moment after a `populate` has won.
pub struct SetOnce<T> {
    taken: Atomic<bool>,
    value: OnceCell<T>,
}

// SAFETY: The cell is reached only after a `sched::point`, and so on the one thread of the run.
unsafe impl<T: Send + Sync> Sync for SetOnce<T> {}

impl<T> SetOnce<T> {
    pub const fn new() -> Self {
        Self {
            taken: Atomic::new(false),
            value: OnceCell::new(),
        }
    }

    pub fn populate(&self, value: T) -> bool {
        let won = !self.taken.swap(true, Full);
        sched::point();
        won && self.value.set(value).is_ok()
    }

    pub fn as_ref(&self) -> Option<&T> {
        sched::point();
        self.value.get()
    }

    pub fn copy(&self) -> Option<T>
    where
        T: Copy,
    {
        self.as_ref().copied()
    }
}

impl<T> Default for SetOnce<T> {
    fn default() -> Self {
        Self::new()
    }
}
