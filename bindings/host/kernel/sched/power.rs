// SPDX-License-Identifier: GPL-2.0

//! Booting machines, stalling them and cutting their power.

use super::{now, one_in, scheduler, Host};

/// Starts `machine`, which must be down.
pub fn boot(machine: u8) -> Host {
    assert!(running(machine).is_none());
    scheduler(|s| {
        s.boots += 1;
        let boot = s.boots;
        s.up.push(Host { machine, boot });
        Host { machine, boot }
    })
}

/// The present boot of `machine`, if it is up.
pub fn running(machine: u8) -> Option<Host> {
    scheduler(|s| s.up.iter().copied().find(|host| host.machine == machine))
}

/// Whether `host` still has power.
pub fn is_up(host: Host) -> bool {
    scheduler(|s| s.up.contains(&host))
}

/// Stops every task of `host`, which is not the caller's, where it is.
pub fn cut_power(host: Host) {
    assert!(host != super::host());
    scheduler(|s| {
        s.up.retain(|other| *other != host);
        for id in s.live.clone() {
            if s.tasks[id].host == host {
                s.rouse(id);
                s.ready.retain(|other| *other != id);
                s.end(id);
            }
        }
    });
}

/// Keeps one in `odds` of the tasks of `host` from running for `span`, outside atomic sections.
pub fn stall(host: Host, odds: u64, span: u64) {
    scheduler(|s| {
        for id in &s.live {
            if s.tasks[*id].host == host && one_in(odds) {
                s.tasks[*id].stalled_until = now() + span;
            }
        }
    });
}
