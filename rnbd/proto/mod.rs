// SPDX-License-Identifier: GPL-2.0

//! RNBD messages and decisions.
//!
//! Nothing here does I/O, allocates, locks or reads a clock. The kernel build and cargo compile
//! the same files.

pub mod access;
pub mod allow;
pub mod attach;
pub mod catalog;
pub mod clients;
pub mod digest;
pub mod flush;
#[path = "../../rtrs/proto/host.rs"]
pub mod host;
pub mod identity;
pub mod io;
pub mod latency;
pub mod list;
pub mod message;
pub mod name;
pub mod options;
pub mod outage;
pub mod record;
pub mod search_path;
pub mod status;
pub mod text;
pub mod wire;
