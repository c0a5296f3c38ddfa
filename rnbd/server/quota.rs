// SPDX-License-Identifier: GPL-2.0

//! The limit on the device ids that all sessions hold together.

use crate::{params, refused::Refused};
use base::prelude::*;

static TAKEN: Atomic<u32> = Atomic::new(0);

/// Counts against `max_devices` until it is dropped.
pub(crate) struct Charge(());

impl Charge {
    pub(crate) fn take() -> Result<Self, Refused> {
        loop {
            let taken = TAKEN.load(Relaxed);
            if taken >= params::max_devices.get() {
                return Err(Refused::new(ENFILE, "the server has reached max_devices"));
            } else if TAKEN.cmpxchg(taken, taken + 1, Relaxed).is_ok() {
                return Ok(Self(()));
            }
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        TAKEN.fetch_sub(1, Relaxed);
    }
}
