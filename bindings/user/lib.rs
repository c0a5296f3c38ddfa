// SPDX-License-Identifier: GPL-2.0

//! Connections and datagrams in user space, for test programs. No module uses this crate.
//!
//! Each object keeps alive what it was made from, and none can leave its thread.

#![deny(missing_docs, clippy::undocumented_unsafe_blocks)]

mod cm;
mod connection;
mod datagram;
mod domain;
mod queue_pair;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/sys.rs"));
}

pub use cm::{Channel, Event, Id};
pub use connection::Connection;
pub use datagram::{Datagrams, HEADER};
pub use domain::{Completion, Outcome, ProtectionDomain, Remote};

use std::{ffi::c_int, io};

/// For calls that fail with a null pointer and `errno`.
fn created<T>(pointer: *mut T) -> io::Result<*mut T> {
    match pointer.is_null() {
        true => Err(io::Error::last_os_error()),
        false => Ok(pointer),
    }
}

/// For calls that fail with -1 and `errno`, or with the error's number.
fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(result)),
        _ => Err(io::Error::last_os_error()),
    }
}
