// SPDX-License-Identifier: GPL-2.0

//! A path's counters. They last across reconnects.

use crate::request::Submission;
use base::{
    cpu::{self, PerCpu},
    prelude::*,
};
use rtrs::Traffic;

/// Completions that were handled on another CPU than their connection's.
pub(crate) struct Migrations {
    pub(crate) from: Atomic<u64>,
    pub(crate) to: Atomic<u64>,
}

pub(crate) struct Stats {
    pub(crate) traffic: Traffic,
    /// Requests that came here from a failed path.
    pub(crate) failovers: Atomic<u64>,
    pub(crate) reconnects: Atomic<u64>,
    pub(crate) failed_reconnects: Atomic<u64>,
    pub(crate) migrations: PerCpu<Migrations>,
    /// The round trip of the last heartbeat, in nanoseconds.
    pub(crate) latency: Atomic<u64>,
}

impl Stats {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let zero = || Atomic::new(0);
        let stats = Self {
            traffic: Traffic::new()?,
            failovers: zero(),
            reconnects: zero(),
            failed_reconnects: zero(),
            migrations: PerCpu::new(|| Migrations {
                from: zero(),
                to: zero(),
            })?,
            latency: zero(),
        };
        Ok(Arc::new(stats, GFP_KERNEL)?)
    }

    #[inline]
    pub(crate) fn count(&self, request: &Submission<'_>, data_len: usize) {
        (self.traffic).count(request.direction, data_len + request.message.len());
        if request.resent {
            self.failovers.add(1, Relaxed);
        }
    }

    /// This CPU has handled `count` replies of connection `cid`.
    #[inline]
    pub(crate) fn completed_for(&self, cid: usize, count: usize) {
        let (expected, here) = (cid.saturating_sub(1), cpu::current());
        if let Some(there) = self.migrations.get(expected).filter(|_| expected != here) {
            there.from.add(count as u64, Relaxed);
            self.migrations.local().to.add(count as u64, Relaxed);
        }
    }

    pub(crate) fn reset(&self) {
        self.reset_traffic();
        self.reset_reconnects();
        self.reset_migrations();
    }

    pub(crate) fn reset_traffic(&self) {
        self.traffic.reset();
        self.failovers.store(0, Relaxed);
    }

    pub(crate) fn reset_reconnects(&self) {
        self.reconnects.store(0, Relaxed);
        self.failed_reconnects.store(0, Relaxed);
    }

    pub(crate) fn reset_migrations(&self) {
        for cpu in self.migrations.iter() {
            cpu.from.store(0, Relaxed);
            cpu.to.store(0, Relaxed);
        }
    }
}
