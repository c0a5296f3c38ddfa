// SPDX-License-Identifier: GPL-2.0

//! The networks between the machines, and the faults that a test can give them.

use crate::sys::{manager::manager, network, wire::queues};
use kernel::sched::{self, MS};

pub use crate::sys::{adapter::install_adapters, memory::mapped_bytes, profiles::usable_drivers};
pub use network::{allow_late_writes, mended_at, set_patience, Address, Route};

impl Route {
    /// Makes some connection fail at the end where this route starts. The other is not told.
    pub fn break_connection(self) {
        queues(|queues| {
            let connected = queues.connected(self);
            if !connected.is_empty() {
                queues.fail(sched::pick(&connected));
            }
        });
    }
}

impl Address {
    /// Removes the adapter that has this address. As in Linux, that waits for its users.
    pub fn remove_adapter(self) {
        self.set_adapter(false);
        manager(|manager| manager.announce_removal(self));
        let mut pause = MS;
        while manager(|manager| manager.ids_at(self).next().is_some()) {
            sched::sleep(pause);
            pause += pause / 2;
        }
    }

    /// Brings it back.
    pub fn add_adapter(self) {
        self.set_adapter(true);
    }
}

/// Delivers some earlier connect request again, for which nobody waits.
pub fn repeat_connect_request() {
    manager(|manager| manager.repeat_request());
}
