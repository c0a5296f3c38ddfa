// SPDX-License-Identifier: GPL-2.0

//! Modules, and memory that C code may change.

use crate::{error::Result, sched, sync::atomic::Atomic};
use core::{cell::UnsafeCell, mem::MaybeUninit, sync::atomic::Ordering::SeqCst};

pub trait Module: Sized + Send + Sync {
    fn init(module: &'static ThisModule) -> Result<Self>;
}

/// One load of a module.
pub struct ThisModule {
    /// `None` once it is unloading.
    users: Atomic<Option<usize>>,
}

impl ThisModule {
    pub fn leaked() -> &'static Self {
        let users = Atomic::new(Some(0));
        Box::leak(Box::new(Self { users }))
    }

    /// Runs `f` with a reference to the module, unless that is unloading.
    pub fn with_reference<R>(&self, f: impl FnOnce() -> R) -> Option<R> {
        self.get()?;
        let result = f();
        self.put();
        Some(result)
    }

    /// Takes a reference to the module, unless that is unloading.
    pub fn get(&self) -> Option<()> {
        self.users.update(|users| users.map(|n| n + 1)).map(drop)
    }

    pub fn put(&self) {
        (self.users.update(|users| users.map(|n| n - 1))).expect("a module with users stays");
    }

    pub fn is_in_use(&self) -> bool {
        self.users.load(SeqCst) != Some(0)
    }

    /// Sleeps until the module has no users, and lets no more come.
    pub fn begin_unload(&self) {
        while self.users.cmpxchg(Some(0), None, SeqCst).is_err() {
            sched::sleep(10 * sched::MS);
        }
    }
}

#[repr(transparent)]
pub struct Opaque<T>(UnsafeCell<MaybeUninit<T>>);

impl<T> Opaque<T> {
    pub const fn uninit() -> Self {
        Self(UnsafeCell::new(MaybeUninit::uninit()))
    }

    pub const fn zeroed() -> Self {
        Self(UnsafeCell::new(MaybeUninit::zeroed()))
    }

    pub const fn get(&self) -> *mut T {
        self.0.get().cast()
    }

    pub const fn cast_from(this: *const T) -> *const Self {
        this.cast()
    }
}
