// SPDX-License-Identifier: GPL-2.0

//! Classes, directories, files and links in sysfs.
//!
//! Each is removed when its handle is dropped, and handles may be dropped in any order.
//! Everything here sleeps.
//!
//! The kobjects, devices and classes are allocated and released by the kernel's own code, so a
//! reference that outlives a handle never leads back into a module.

mod attr;
mod claim;
mod class;
mod dir;
mod files;
mod listing;
mod name;
mod page;

pub use attr::Attr;
pub use class::Class;
pub(crate) use dir::init;
pub use dir::{Dir, Link};
pub use listing::Lines;
pub use page::Page;
