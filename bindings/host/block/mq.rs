// SPDX-License-Identifier: GPL-2.0

//! Disks that a [`Driver`] serves, and a [`User`] of one.

mod disk;
mod queue;
mod request;
mod user;

pub use disk::{Backlog, Disk, DiskConfig, DiskNames};
pub use request::{Command, Request, Verdict};
pub use user::{Job, User};

use kernel::prelude::*;

#[derive(Clone, Copy)]
pub enum HwQueue {
    Cpu(usize),
    Poll(usize),
}

pub enum Outcome {
    End(Result),
    Retry,
    Continue(u32),
}

pub trait Driver: Send + Sync + Sized + 'static {
    type Note: Copy + Send;

    fn queue<'r>(&self, request: Request<'r, Self>, queue: HwQueue, more: bool) -> Verdict<'r>;

    fn commit(&self, queue: HwQueue);

    fn poll(&self, queue: usize) -> usize;

    fn completed(&self, command: &Command<'_>, note: Self::Note, result: Result) -> Outcome;
}
