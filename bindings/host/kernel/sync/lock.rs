// SPDX-License-Identifier: GPL-2.0

//! Mutexes and spinlocks.

use crate::sched::{self, Atomically, Key};
use core::{
    cell::{Cell, UnsafeCell},
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

pub struct Lock<T, const SPINS: bool> {
    held: Cell<bool>,
    wanted: Cell<bool>,
    value: UnsafeCell<T>,
}

pub type Mutex<T> = Lock<T, false>;
pub type SpinLockIrq<T> = Lock<T, true>;
pub type MutexGuard<'a, T> = Guard<'a, T, false>;
pub type SpinLockIrqGuard<'a, T> = Guard<'a, T, true>;

// SAFETY: It is taken only after a `sched::point`, and so on the one thread of the run, which a
// guard cannot leave.
unsafe impl<T: Send, const SPINS: bool> Sync for Lock<T, SPINS> {}

impl<T, const SPINS: bool> Lock<T, SPINS> {
    pub const fn new(value: T) -> Self {
        Self {
            held: Cell::new(false),
            wanted: Cell::new(false),
            value: UnsafeCell::new(value),
        }
    }

    fn key(&self) -> Key {
        Key::of(if SPINS { "a spinlock" } else { "a mutex" }, self)
    }

    fn acquire(&self) {
        sched::point();
        while self.held.replace(true) {
            self.wanted.set(true);
            sched::spin(self.key());
        }
    }

    fn release(&self) {
        self.held.set(false);
        if self.wanted.take() {
            sched::wake(self.key());
        }
    }

    fn guard(&self) -> Guard<'_, T, SPINS> {
        Guard {
            lock: self,
            section: SPINS.then(Atomically::begin),
            _lends: PhantomData,
        }
    }

    #[track_caller]
    pub fn lock(&self) -> Guard<'_, T, SPINS> {
        if !SPINS {
            sched::might_sleep();
        }
        self.acquire();
        self.guard()
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T, SPINS>> {
        sched::point();
        (!self.held.replace(true)).then(|| self.guard())
    }
}

pub struct Guard<'a, T, const SPINS: bool> {
    lock: &'a Lock<T, SPINS>,
    section: Option<Atomically>,
    _lends: PhantomData<&'a mut T>,
}

impl<T, const SPINS: bool> Deref for Guard<'_, T, SPINS> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: The guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T, const SPINS: bool> DerefMut for Guard<'_, T, SPINS> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: The guard holds the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T, const SPINS: bool> Drop for Guard<'_, T, SPINS> {
    fn drop(&mut self) {
        self.lock.release();
        self.section = None;
        sched::point();
    }
}

#[macro_export]
macro_rules! new_mutex {
    ($value:expr) => {
        $crate::sync::Mutex::new($value)
    };
}

#[macro_export]
macro_rules! new_spinlock_irq {
    ($value:expr) => {
        $crate::sync::SpinLockIrq::new($value)
    };
}
