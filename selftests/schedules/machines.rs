// SPDX-License-Identifier: GPL-2.0

//! Booting a machine, loading and unloading its modules, and cutting its power.

use crate::{
    device::SECTORS,
    world::{Turn, World, SERVER},
};
use base::{module::Loaded, sysfs};
use kernel::{
    error::{code::ENOMEM, Result},
    sched::{self, Host, MS, SECOND},
    sync::live_objects,
    trace::count,
};
use std::cell::{Cell, RefCell};

pub(crate) const SERVER_CTL: &str = "/sys/class/rnbd-server/ctl";

pub(crate) struct Machine {
    pub(crate) number: u8,
    /// For loading and unloading.
    turn: Turn,
    /// In the order of their loading.
    modules: RefCell<Vec<Loaded>>,
    pub(crate) power_cuts: Cell<u32>,
}

impl Machine {
    pub(crate) fn new(number: u8) -> Self {
        Self {
            number,
            turn: Turn::default(),
            modules: RefCell::default(),
            power_cuts: Cell::new(0),
        }
    }

    /// Runs `f` on the machine. `None` if that is down, or goes down.
    pub(crate) fn on<R: 'static>(&self, f: impl FnOnce() -> R + 'static) -> Option<R> {
        sched::on(sched::running(self.number)?, "shell", f)
    }

    /// Writes one of the server's files.
    pub(crate) fn store(&self, file: &'static str, text: String) -> Option<Result> {
        self.on(move || sysfs::write(&format!("{SERVER_CTL}/{file}"), &text))
    }

    /// Boots the machine if it is down, and loads what is not loaded.
    fn load(&'static self) {
        if sched::running(self.number).is_none() {
            sched::boot(self.number);
        }
        // The clients share one rtrs_client, since that keeps its class in a static.
        let all: &[fn() -> Result<Loaded>] = match self.number {
            SERVER => &[rtrs_server::load, rnbd_server::load],
            _ => &[rnbd_client::load],
        };
        self.on(move || {
            let next = || all.get(self.modules.borrow().len());
            while let Some(load) = next() {
                match load() {
                    Ok(module) => self.modules.borrow_mut().push(module),
                    Err(ENOMEM) => sched::sleep(200 * MS),
                    Err(error) => panic!("a module does not load: {error:?}"),
                }
            }
        });
    }

    /// Unloads its modules, which must leave nothing behind.
    pub(crate) fn unload(&'static self) {
        self.on(|| {
            let next = || self.modules.borrow_mut().pop();
            while let Some(module) = next() {
                drop(module);
            }
            let files = sysfs::find("/sys");
            assert!(files.is_empty(), "leak: an unload leaves {files:?}");
            // A shell may still be on its way out of a file.
            for _ in 0..100 {
                if live_objects(sched::host()).is_empty() {
                    return;
                }
                sched::sleep(100 * MS);
            }
            panic!("leak: an unload leaves {:?}", live_objects(sched::host()));
        });
    }
}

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
            self.server.unload();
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
            device
                .may_fail
                .set(device.may_fail.get() || model.write_cache);
            if torn || model.wwid.is_none() || device.claim_ended.get() {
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
