// SPDX-License-Identifier: GPL-2.0

//! Module parameters.

use kernel::sync::atomic::{Atomic, Relaxed};

/// A type that a parameter can have.
pub trait Kind {
    type Value: Copy;
}

/// A string parameter.
pub enum Text {}

impl Kind for Text {
    type Value = &'static [u8];
}

pub struct Param<T: Kind> {
    value: Atomic<T::Value>,
    check: fn(&T::Value) -> bool,
}

impl<T: Kind> Param<T> {
    const fn of(default: T::Value) -> Self {
        Self {
            value: Atomic::new(default),
            check: |_| true,
        }
    }

    #[doc(hidden)]
    pub const fn check(mut self, check: fn(&T::Value) -> bool) -> Self {
        self.check = check;
        self
    }

    pub fn get(&self) -> T::Value {
        self.value.load(Relaxed)
    }

    /// Panics if the module would refuse `value`.
    pub fn set(&self, value: T::Value) {
        assert!((self.check)(&value), "the parameter cannot have that value");
        self.value.store(value, Relaxed);
    }
}

impl Param<Text> {
    #[doc(hidden)]
    pub const fn new(default: &'static str) -> Self {
        Self::of(default.as_bytes())
    }
}

macro_rules! scalars {
    ($($type:ty)+) => {$(
        impl Kind for $type {
            type Value = Self;
        }

        impl Param<$type> {
            #[doc(hidden)]
            pub const fn new(default: $type) -> Self {
                Self::of(default)
            }
        }
    )+};
}

scalars!(bool u16 u32);
