// SPDX-License-Identifier: GPL-2.0

//! Addresses, and the state of the routes between them.

use super::state;
use core::{fmt, net::Ipv4Addr};
use kernel::sched::{self, MS, SECOND};
use std::collections::{BTreeMap, BTreeSet};

/// Every machine is on networks 0 to 7, as `10.MACHINE.NETWORK.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub machine: u8,
    pub network: u8,
}

impl Address {
    pub(crate) fn of(ip: [u8; 4]) -> Option<Self> {
        let [10, machine, network @ 0..8, 1] = ip else {
            return None;
        };
        Some(Self { machine, network })
    }

    pub fn has_adapter(self) -> bool {
        fabric(|fabric| !fabric.removed.contains(&self))
    }

    pub(crate) fn set_adapter(self, present: bool) {
        fabric(|fabric| match present {
            true => fabric.removed.remove(&self),
            false => fabric.removed.insert(self),
        });
    }

    pub(crate) fn ip(self) -> Ipv4Addr {
        Ipv4Addr::new(10, self.machine, self.network, 1)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ip:{}", self.ip())
    }
}

/// One direction between two addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub from: Address,
    pub to: Address,
}

impl Route {
    /// The other direction.
    pub fn back(self) -> Self {
        let Self { from: to, to: from } = self;
        Self { from, to }
    }

    /// Lets nothing through for `span`. What is on its way then arrives late, or never.
    pub fn cut(self, span: u64) {
        let until = self.open_at().max(sched::now() + span);
        fabric(|fabric| fabric.cuts.insert(self, until));
    }

    /// Has what is sent from now on take `span` longer.
    pub fn delay(self, span: u64) {
        fabric(|fabric| fabric.delays.insert(self, span));
    }

    /// Drops every packet of more than `bytes` from now on, as a wrong MTU does.
    pub fn limit_packets(self, bytes: usize) {
        fabric(|fabric| fabric.largest.insert(self, bytes));
    }

    pub(crate) fn drops(self, bytes: usize) -> bool {
        fabric(|fabric| fabric.largest.get(&self).is_some_and(|most| bytes > *most))
    }

    pub(crate) fn latency(self) -> u64 {
        fabric(|fabric| fabric.delays.get(&self).copied().unwrap_or(0))
    }

    pub(crate) fn open_at(self) -> u64 {
        fabric(|fabric| fabric.cuts.get(&self).copied().unwrap_or(0))
    }

    pub(crate) fn is_passable(self) -> bool {
        self.open_at() <= sched::now()
            && sched::running(self.to.machine).is_some()
            && self.to.has_adapter()
    }
}

struct Fabric {
    cuts: BTreeMap<Route, u64>,
    delays: BTreeMap<Route, u64>,
    largest: BTreeMap<Route, usize>,
    removed: BTreeSet<Address>,
    late_writes: bool,
    retry_time: u64,
    flush_time: u64,
}

impl Default for Fabric {
    fn default() -> Self {
        Self {
            cuts: BTreeMap::new(),
            delays: BTreeMap::new(),
            largest: BTreeMap::new(),
            removed: BTreeSet::new(),
            late_writes: false,
            retry_time: sched::pick(&[500 * MS, 4 * SECOND, 30 * SECOND]),
            flush_time: sched::pick(&[0, 10 * MS, SECOND]),
        }
    }
}

state!(fn fabric() -> Fabric);

/// Fixes for how long the adapters retry that ever give up, and the longest that a flush takes
/// beyond its driver's delay. The seed does otherwise.
pub fn set_patience(retry_time: u64, flush_time: u64) {
    fabric(|fabric| (fabric.retry_time, fabric.flush_time) = (retry_time, flush_time));
}

/// From now on, a write under a key that has just been invalidated only fails its connection.
/// Otherwise it fails the run, like any other bad key.
pub fn allow_late_writes() {
    fabric(|fabric| fabric.late_writes = true);
}

pub(crate) fn allows_late_writes() -> bool {
    fabric(|fabric| fabric.late_writes)
}

/// When the last cut ends.
pub fn mended_at() -> u64 {
    fabric(|fabric| fabric.cuts.values().copied().max().unwrap_or(0))
}

/// For how long an adapter sends to a silent peer.
pub(crate) fn retry_time() -> u64 {
    fabric(|fabric| fabric.retry_time)
}

/// The longest that it takes to flush a queue pair that has failed.
pub(crate) fn flush_time() -> u64 {
    fabric(|fabric| fabric.flush_time)
}
