// SPDX-License-Identifier: GPL-2.0

//! The networks between the machines, and the faults that a test can give them.

use crate::sys::{manager, queues, state};
use core::{fmt, net::Ipv4Addr};
use kernel::sched::{self, MS, SECOND};
use std::collections::BTreeMap;

/// Every machine is on every network, as `10.MACHINE.NETWORK.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub machine: u8,
    pub network: u8,
}

impl Address {
    pub(crate) fn of(ip: [u8; 4]) -> Option<Self> {
        let [10, machine, network, 1] = ip else {
            return None;
        };
        Some(Self { machine, network })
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

    /// Makes some connection fail at the end where this route starts. The other is not told.
    pub fn break_connection(self) {
        queues(|queues| {
            let connected = queues.connected(self);
            if !connected.is_empty() {
                queues.fail(sched::pick(&connected));
            }
        });
    }

    pub(crate) fn open_at(self) -> u64 {
        fabric(|fabric| fabric.cuts.get(&self).copied().unwrap_or(0))
    }

    pub(crate) fn is_passable(self) -> bool {
        self.open_at() <= sched::now() && sched::running(self.to.machine).is_some()
    }
}

struct Fabric {
    cuts: BTreeMap<Route, u64>,
    retry_time: u64,
    flush_time: u64,
}

impl Default for Fabric {
    fn default() -> Self {
        Self {
            cuts: BTreeMap::new(),
            retry_time: sched::pick(&[500 * MS, 4 * SECOND, 30 * SECOND]),
            flush_time: sched::pick(&[0, 10 * MS, SECOND]),
        }
    }
}

state!(fn fabric() -> Fabric);

/// For how long an adapter sends to a silent peer.
pub(crate) fn retry_time() -> u64 {
    fabric(|fabric| fabric.retry_time)
}

/// The longest that it takes to flush a queue pair that has failed.
pub(crate) fn flush_time() -> u64 {
    fabric(|fabric| fabric.flush_time)
}

/// Delivers some earlier connect request again, for which nobody waits.
pub fn repeat_connect_request() {
    manager(|manager| manager.repeat_request());
}
