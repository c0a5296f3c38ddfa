// SPDX-License-Identifier: GPL-2.0

//! A machine and its modules.

use crate::turn::Turn;
use base::{module::Loaded, sysfs};
use kernel::{
    error::{code::ENOMEM, Result},
    sched::{self, MS},
    sync::live_objects,
};
use std::cell::{Cell, RefCell};

pub(crate) const SERVER: u8 = 1;
pub(crate) const SERVER_CTL: &str = "/sys/class/rnbd-server/ctl";

pub(crate) struct Machine {
    pub(crate) number: u8,
    /// For loading and unloading.
    pub(crate) turn: Turn,
    /// In the order of their loading.
    pub(crate) modules: RefCell<Vec<Loaded>>,
    pub(crate) power_cuts: Cell<u32>,
    /// The secrets that the server has for it, the newer first. None unless it is a named host.
    pub(crate) secrets: RefCell<Vec<u64>>,
}

impl Machine {
    pub(crate) fn new(number: u8) -> Self {
        Self {
            number,
            turn: Turn::default(),
            modules: RefCell::default(),
            power_cuts: Cell::new(0),
            secrets: RefCell::default(),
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
    pub(crate) fn load(&'static self) {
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
