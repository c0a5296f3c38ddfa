// SPDX-License-Identifier: GPL-2.0

//! Starting a machine, and cutting its power.

use crate::{
    device::{Device, SECTORS},
    machines::{Machine, SERVER},
    world::World,
};
use kernel::{
    sched::{self, Host, MS, SECOND},
    trace::count,
};

impl World {
    /// Brings `machine` up. A server gets its rules some time later.
    pub(crate) fn start(&'static self, machine: &'static Machine) {
        machine.turn.with(|| machine.load());
        if machine.number == SERVER {
            sched::sleep(sched::spread(3 * SECOND));
            self.rules.with(|| self.load_rules());
        }
    }

    pub(crate) fn reload_server(&'static self) {
        self.server.turn.try_with(|| {
            count("faults: the server is reloaded");
            let start = sched::now();
            self.server.unload();
            // The next load cannot tell the last writers' writes from the server's own.
            if self.record_full_until.get() > start {
                self.devices.iter().for_each(Device::allow_stop);
            }
            sched::sleep(sched::spread(10 * SECOND));
        });
        self.start(&self.server);
    }

    pub(crate) fn cut_power(&'static self, machine: &'static Machine) {
        let Some(host) = sched::running(machine.number) else {
            return;
        };
        sched::cut_power(host);
        std::mem::forget(machine.modules.take());
        machine.power_cuts.set(machine.power_cuts.get() + 1);
        match machine.number {
            SERVER => self.server_goes_dark(),
            _ => self.client_goes_dark(host),
        }
        sched::sleep(MS + sched::spread(20 * SECOND));
        self.start(machine);
    }

    fn server_goes_dark(&self) {
        count("faults: the server loses power");
        let torn = block::fs::cut_power(SERVER);
        if torn {
            count("a power cut tears the record");
        }
        for device in &self.devices {
            let model = &device.storage.model;
            device.storage.cut_power();
            device.rights.may_replay.set(model.write_cache);
            if torn || model.attributes.is_empty() || device.claim_ended.get() {
                device.allow_stop();
            }
        }
        (self.mappings().iter()).for_each(|mapping| mapping.look_for_loss(0..SECTORS));
    }

    fn client_goes_dark(&self, host: Host) {
        count("faults: a client loses power");
        (self.mappings.borrow_mut()).retain(|mapping| mapping.host != host);
    }
}
