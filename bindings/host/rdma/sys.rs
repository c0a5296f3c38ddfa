// SPDX-License-Identifier: GPL-2.0

//! The part of `ib_core` and `rdma_cm` that `bindings/rdma` calls.
//!
//! Each function has the contract of the C function of its name. What an adapter would punish
//! with a failed connection or with corruption, and no correct driver does, is a panic here.

#![allow(non_camel_case_types, non_upper_case_globals)]

pub(crate) mod adapter;
mod bounce;
mod cm;
pub(crate) mod manager;
pub(crate) mod memory;
pub(crate) mod network;
mod pair;
pub(crate) mod profiles;
mod queues;
mod types;
pub(crate) mod wire;

pub(crate) use adapter::{dma_max_mapping_size, rdma_protocol_iwarp};
pub(crate) use cm::*;
pub(crate) use memory::*;
pub(crate) use queues::*;
pub(crate) use types::*;

/// Makes a function that lends the run's only `$type`, which must not be held across a switch.
macro_rules! state {
    ($visibility:vis fn $name:ident() -> $type:ty) => {
        $visibility fn $name<R>(f: impl FnOnce(&mut $type) -> R) -> R {
            thread_local!(static STATE: core::cell::RefCell<$type> = Default::default());
            STATE.with_borrow_mut(f)
        }
    };
}
pub(crate) use state;

/// The C structures are never freed, so that a late use finds them marked as dead.
fn leak<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}
