// SPDX-License-Identifier: GPL-2.0

//! What one schedule has: its settings, machines, devices and mappings.

use crate::{
    device::Device,
    machines::{Machine, SERVER},
    mapping::Mapping,
    turn::Turn,
};
use kernel::{
    note,
    sched::{self, one_in, pick, Host},
    trace::count_silently,
};
use rdma::fabric::Address;
use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) networks: u8,
    pub(crate) rtrs_extensions: bool,
    pub(crate) rnbd_extension: bool,
    /// With any, each disk has a session of its own.
    pub(crate) poll_queues: u32,
    pub(crate) heartbeat_timeout_ms: Option<u32>,
}

pub(crate) struct World {
    pub(crate) settings: Settings,
    pub(crate) server: Machine,
    pub(crate) clients: Vec<Machine>,
    pub(crate) devices: Vec<Device>,
    /// Those that have a disk.
    pub(crate) mappings: RefCell<Vec<Rc<Mapping>>>,
    /// For changing the allow-list, and what it is loaded from.
    pub(crate) rules: Turn,
    /// An address that a rule cuts out of the allow-list.
    pub(crate) cut_out: Cell<Option<Address>>,
    /// An admin may have disconnected a path on a client.
    pub(crate) disconnected: Cell<bool>,
    /// Until when the server cannot write its record.
    pub(crate) record_full_until: Cell<u64>,
    /// How many [`World::begin`] are not over.
    pub(crate) under_way: Cell<usize>,
}

impl World {
    /// Chooses the settings, and sets the modules' parameters.
    pub(crate) fn new() -> &'static Self {
        let settings = Settings {
            networks: pick(&[1, 2, 2, 3]),
            rtrs_extensions: !one_in(4),
            rnbd_extension: !one_in(5),
            poll_queues: pick(&[0, 0, 0, 1, 2]),
            heartbeat_timeout_ms: pick(&[None, Some(700), Some(2000)]),
        };
        note!("{settings:?}, {} CPUs", sched::cpus());
        macro_rules! set {
            ($($module:ident.$name:ident = $value:expr;)+) => {$(
                let value = $value;
                note!("{}.{}={value}", stringify!($module), stringify!($name));
                $module::params::$name.set(value);
            )+};
        }
        set! {
            rdma.bounce = one_in(3);
            rdma.max_queue_entries = pick(&[19, 35, 67, u32::MAX]);
            rdma.max_send_segments = pick(&[2, 4, u32::MAX]);
            rtrs_client.extensions = settings.rtrs_extensions || one_in(2);
            rtrs_server.extensions =
                settings.rtrs_extensions || !rtrs_client::params::extensions.get();
            rtrs_server.always_invalidate = !one_in(3);
            rtrs_server.max_chunk_size = pick(&[16 << 10, 32 << 10, 128 << 10]);
            rtrs_server.sess_queue_depth = pick(&[2, 4, 8, 24, 40]);
            rtrs_server.heartbeat_timeout_ms = pick(&[1500, 5000, 35_000]);
            rnbd_client.copy_pool_kb = pick(&[0, 32, 128, 512, 512]);
            rnbd_server.extensions = settings.rnbd_extension;
        }
        // The marks of a bounced mailbox have the length of the middle size.
        let chunk = rtrs_server::params::max_chunk_size.get() as usize;
        if chunk != 32 << 10 && one_in(3) {
            note!("no chunk is contiguous");
            kernel::alloc::fail_pages(chunk..chunk + 1);
        }
        rnbd_server::params::dev_search_path.set(b"/dev");
        count_silently(match (settings.rtrs_extensions, settings.rnbd_extension) {
            (true, true) => "schedules with all extensions",
            (false, false) => "schedules with no extension",
            _ => "schedules with some extensions",
        });
        Box::leak(Box::new(Self {
            settings,
            server: Machine::new(SERVER),
            clients: (1..=pick(&[1, 2, 2]))
                .map(|n| Machine::new(SERVER + n).perhaps_named())
                .collect(),
            devices: (0..pick(&[1, 1, 2, 3])).map(Device::new).collect(),
            mappings: RefCell::default(),
            rules: Turn::default(),
            cut_out: Cell::new(None),
            disconnected: Cell::new(false),
            record_full_until: Cell::new(0),
            under_way: Cell::new(0),
        }))
    }

    /// Has `f` go on beside the caller, on no machine.
    pub(crate) fn begin(&'static self, f: impl FnOnce() + 'static) {
        self.under_way.set(self.under_way.get() + 1);
        sched::spawn(Host::OUTSIDE, "admin", move || {
            f();
            self.under_way.set(self.under_way.get() - 1);
        });
    }

    pub(crate) fn any_client(&self) -> &Machine {
        &self.clients[sched::below(self.clients.len() as u64) as usize]
    }

    pub(crate) fn any_device(&self) -> &Device {
        &self.devices[sched::below(self.devices.len() as u64) as usize]
    }

    pub(crate) fn any_mapping(&self) -> Option<Rc<Mapping>> {
        let mappings = self.mappings.borrow();
        (!mappings.is_empty()).then(|| pick(&mappings))
    }

    /// One of the addresses of `machine`.
    pub(crate) fn any_address(&self, machine: u8) -> Address {
        let network = sched::below(self.settings.networks.into()) as u8;
        Address { machine, network }
    }

    pub(crate) fn mappings(&self) -> Vec<Rc<Mapping>> {
        self.mappings.borrow().clone()
    }
}
