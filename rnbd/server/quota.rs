// SPDX-License-Identifier: GPL-2.0

//! The limit on the device ids that all sessions hold together.

use base::sync::atomic::{AtomicU32, Ordering::Relaxed};

use base::linux::prelude::*;

use crate::{params, refused::Refused};

static TAKEN: AtomicU32 = AtomicU32::new(0);

/// Counts against `max_devices` until it is dropped.
pub(crate) struct Charge(());

impl Charge {
    pub(crate) fn take() -> Result<Self, Refused> {
        let limit = params::max_devices.get();
        TAKEN
            .fetch_update(Relaxed, Relaxed, |taken| (taken < limit).then(|| taken + 1))
            .map(|_| Self(()))
            .map_err(|_| Refused::new(ENFILE, "the server has reached max_devices"))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        TAKEN.fetch_sub(1, Relaxed);
    }
}
