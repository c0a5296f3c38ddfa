// SPDX-License-Identifier: GPL-2.0

//! Whether a path's connections still work, and their signs of life.

use crate::{
    proto::heartbeat::{Heartbeat, Pulse},
    Cause,
};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use base::{sync::Bell, time::now_ms};
use core::ops::Deref;

/// [`rdma::Health`] with a heartbeat.
#[pin_data]
pub struct Health {
    #[pin]
    connections: rdma::Health,
    heard: Atomic<bool>,
}

impl Deref for Health {
    type Target = rdma::Health;

    #[inline]
    fn deref(&self) -> &rdma::Health {
        &self.connections
    }
}

impl Health {
    /// Starts healthy.
    pub fn new(bell: Arc<Bell>) -> impl PinInit<Self> {
        pin_init!(Self {
            connections <- rdma::Health::new(bell),
            heard: Atomic::new(true),
        })
    }

    /// Something has arrived from the peer.
    #[inline]
    pub fn heard(&self) {
        // Reading first keeps the cache line shared between CPUs.
        if !self.heard.load(Relaxed) {
            self.heard.store(true, Relaxed);
        }
    }

    /// For the owner: keeps up the heartbeat until the connections fail, and returns why.
    ///
    /// `probe` sends a heartbeat. `tend` runs after each ring of the bell.
    pub fn supervise(
        &self,
        timeout: impl Fn() -> u32,
        probe: impl Fn(),
        mut tend: impl FnMut() -> Result<(), Cause>,
    ) -> Cause {
        let mut heartbeat = Heartbeat::new(now_ms());
        loop {
            if let Err(cause) = self.check() {
                return cause;
            }
            self.require(tend());
            match heartbeat.poll(now_ms(), timeout(), || self.heard.xchg(false, Relaxed)) {
                Pulse::Rest(time) => drop(self.bell.wait(Some(time))),
                Pulse::Probe => probe(),
                Pulse::Dead => self.fail(Cause::new(ETIMEDOUT, "heartbeat timeout")),
            }
        }
    }
}
