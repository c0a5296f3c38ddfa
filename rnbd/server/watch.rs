// SPDX-License-Identifier: GPL-2.0

//! The thread that looks for what nobody reports: a device that is pulled, turns read-only, or
//! appears while a claim on it stands. It also stores what could not be stored before.

use crate::server::Server;
use base::{
    prelude::*,
    thread::{without_io, Thread},
};

const INTERVAL_MS: u64 = 1000;

/// Dropping it ends the thread, and sleeps.
pub(crate) struct Watch {
    stop: Arc<Bell>,
    _thread: Thread,
}

impl Watch {
    pub(crate) fn start(server: Arc<Server>) -> Result<Self> {
        let stop = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let stopped = stop.clone();
        let run = move || {
            while !stopped.wait(Some(INTERVAL_MS)) {
                // What fails for want of memory is tried again.
                let _ = without_io(|| server.rescan());
            }
        };
        Ok(Self {
            stop,
            _thread: Thread::spawn(fmt!("rnbd_exports"), run)?,
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.stop.ring();
    }
}
