// SPDX-License-Identifier: GPL-2.0

//! What the drivers and bindings use of the `kernel` crate, on a seeded [scheduler](sched).
//!
//! An item that has the name of one in that crate behaves as is documented there.

#![feature(
    allocator_api,
    coerce_unsized,
    legacy_receiver_trait,
    thread_local,
    unsize
)]

pub mod alloc;
pub mod error;
pub mod rbtree;
pub mod sched;
pub mod str;
pub mod sync;
pub mod trace;
pub mod types;

pub use pinned_init;
pub use types::{Module, ThisModule};

pub mod prelude {
    pub use crate::{
        alloc::{InPlaceInit, KBox, KVVec, KVec, GFP_KERNEL},
        error::{code::*, Error, Result},
        pr_crit, pr_err, pr_info, pr_warn, static_assert,
        str::CStrExt as _,
        try_pin_init, ThisModule,
    };
    pub use core::{
        ffi::{c_int, c_uint, c_void, CStr},
        format_args as fmt,
        pin::Pin,
        primitive::u8 as c_char,
    };
    pub use pinned_init::{pin_data, pin_init, pinned_drop, PinInit};
    pub use zerocopy::{FromBytes, IntoBytes};
    pub use zerocopy_derive::{FromBytes, IntoBytes};
}

pub mod bindings {
    #[allow(non_camel_case_types)]
    pub enum page {}
}

pub mod cpu {
    pub struct CpuId(u32);

    impl CpuId {
        pub fn current() -> Self {
            Self(crate::sched::cpu())
        }

        pub fn as_u32(&self) -> u32 {
            self.0
        }
    }

    pub use crate::sched::cpus as nr_cpu_ids;
}

pub mod fmt {
    /// The printing macros here do not need it: they use [`core::fmt::Display`].
    pub trait Display {
        fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result;
    }
}

pub mod page {
    pub const PAGE_SIZE: usize = 4096;
}

pub mod time {
    #[derive(Clone, Copy)]
    pub struct Delta(i64);

    impl Delta {
        pub const fn from_millis(millis: i64) -> Self {
            Self(1000 * millis)
        }

        pub const fn from_micros(micros: i64) -> Self {
            Self(micros)
        }
    }

    pub mod delay {
        pub fn fsleep(delta: super::Delta) {
            crate::sched::sleep(delta.0 as u64 * crate::sched::US);
        }
    }
}

#[macro_export]
macro_rules! try_pin_init {
    ($type:ident { $($fields:tt)* }) => {
        $crate::pinned_init::try_pin_init!($type { $($fields)* }? $crate::error::Error)
    };
}

#[macro_export]
macro_rules! static_assert {
    ($condition:expr) => {
        const _: () = assert!($condition);
    };
}

#[macro_export]
macro_rules! container_of {
    ($pointer:expr, $type:ty, $field:ident) => {
        $pointer
            .byte_sub(::core::mem::offset_of!($type, $field))
            .cast::<$type>()
    };
}
