// SPDX-License-Identifier: GPL-2.0

//! The kernel's atomics. Every ordering is sequentially consistent.

use crate::sched;
use core::cell::{Cell, OnceCell};

pub use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst as Full};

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

    pub(crate) fn update(&self, f: impl FnOnce(T) -> T) -> T {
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

    pub fn xchg(&self, value: T, _: Ordering) -> T {
        self.update(|_| value)
    }

    pub fn cmpxchg(&self, old: T, new: T, _: Ordering) -> Result<T, T>
    where
        T: PartialEq,
    {
        let was = self.update(|now| if now == old { new } else { now });
        (was == old).then_some(was).ok_or(was)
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
        let won = !self.taken.xchg(true, Full);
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
