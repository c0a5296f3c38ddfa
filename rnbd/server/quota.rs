// SPDX-License-Identifier: GPL-2.0

//! The limit on the device ids that all sessions hold together.

use crate::{params, refused::Refused};
use base::prelude::*;

static TAKEN: Atomic<u32> = Atomic::new(0);

/// Counts against `max_devices` until it is dropped.
pub(crate) struct Charge(());

impl Charge {
    pub(crate) fn take() -> Result<Self, Refused> {
        let (before, charge) = (TAKEN.fetch_add(1, Relaxed), Self(()));
        match before < params::max_devices.get() {
            true => Ok(charge),
            false => Err(Refused::new(ENFILE, "the server has reached max_devices")),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        TAKEN.fetch_sub(1, Relaxed);
    }
}
