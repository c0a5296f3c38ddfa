// SPDX-License-Identifier: GPL-2.0

//! Waiting for other tasks of the script.

use kernel::sched::{self, MS};
use std::cell::Cell;

/// Keeps two admins from doing what the oracle could not put in order.
#[derive(Default)]
pub(crate) struct Turn(Cell<bool>);

impl Turn {
    /// Runs `f`, unless somebody else has the turn.
    pub(crate) fn try_with<R>(&self, f: impl FnOnce() -> R) -> Option<R> {
        let result = (!self.0.replace(true)).then(f)?;
        self.0.set(false);
        Some(result)
    }

    pub(crate) fn with<R>(&self, f: impl FnOnce() -> R) -> R {
        await_that(|| !self.0.get());
        self.try_with(f).expect("the turn is free")
    }
}

/// Sleeps until `holds`.
pub(crate) fn await_that(holds: impl Fn() -> bool) {
    let mut pause = MS / 10;
    while !holds() {
        sched::sleep(pause);
        pause = (2 * pause).min(500 * MS);
    }
}
