// SPDX-License-Identifier: GPL-2.0

//! `bindings/block` for the host: [disks](mq) that a test can use, and [`storage`] and [files](fs)
//! that lose in a power cut what was not made durable.

#[path = "../../block/bio.rs"]
pub mod bio;
pub mod device;
pub mod fs;
#[path = "../../block/io.rs"]
mod io;
pub mod mq;
pub mod storage;
#[allow(
    dead_code,
    reason = "no module is loaded that would make its workqueue"
)]
#[path = "../../block/submitter.rs"]
mod submitter;
mod sys;

pub use io::{Io, Limits, Operation};
