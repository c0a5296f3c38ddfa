// SPDX-License-Identifier: GPL-2.0

//! The heartbeat of a link, as its owner keeps it.

use crate::{
    proto::heartbeat::{Heartbeat, Pulse},
    Cause, Health,
};
use base::prelude::*;

impl Health {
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
            match heartbeat.poll(now_ms(), timeout(), || self.take_heard()) {
                Pulse::Rest(time) => drop(self.bell.wait(Some(time))),
                Pulse::Probe => probe(),
                Pulse::Dead => self.fail(Cause::new(ETIMEDOUT, "heartbeat timeout")),
            }
        }
    }
}
