// SPDX-License-Identifier: GPL-2.0

//! Disks that a [`Driver`] serves through blk-mq.
//!
//! A request has one owner at any time: first [`Driver::queue`], then the
//! [`Payload`](base::payload::Payload) that it became.

use kernel::prelude::*;

mod backlog;
mod disk;
mod names;
mod node;
mod queue_data;
mod request;
mod tag_set;

pub use backlog::Backlog;
pub use disk::{Disk, DiskConfig};
pub use names::DiskNames;
pub(crate) use node::wait_for_nodes;
pub use request::{Command, Request, Verdict};

/// A hardware queue.
#[derive(Clone, Copy)]
pub enum HwQueue {
    /// One whose requests end by interrupt. There is one for each online CPU.
    Cpu(usize),
    /// One whose requests end in [`Driver::poll`].
    Poll(usize),
}

/// What becomes of a request whose payload has come back.
pub enum Outcome {
    /// It ends with this result.
    End(Result),
    /// It goes to [`Driver::queue`] again.
    Retry,
    /// The same, and from now on it has this [mark](Request::mark).
    Continue(u32),
}

/// The driver of one disk. No method may sleep.
pub trait Driver: Send + Sync + Sized + 'static {
    /// What the driver keeps with a request while it is lent.
    type Note: Copy + Send;

    /// Starts or declines `request`.
    ///
    /// With `more`, another request or a [`commit`](Self::commit) follows on the same queue.
    fn queue<'r>(&self, request: Request<'r, Self>, queue: HwQueue, more: bool) -> Verdict<'r>;

    /// Sends what was held back because more was to come.
    fn commit(&self, queue: HwQueue);

    /// Looks for ended requests on a poll queue, and returns how many there were.
    fn poll(&self, queue: usize) -> usize;

    /// Decides about a request whose payload was completed with `result`.
    fn completed(&self, command: &Command<'_>, note: Self::Note, result: Result) -> Outcome;
}
