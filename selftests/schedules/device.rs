// SPDX-License-Identifier: GPL-2.0

//! An exported device, and the half of the oracle that watches the bytes that reach it.

use crate::{machines::SERVER, turn::Turn};
use block::storage::{Model, Storage, SECTOR};
use kernel::{
    note,
    sched::{one_in, pick},
};
use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
};

/// The sectors that get stamps.
pub(crate) const SECTORS: usize = 320;
/// So many more follow, for discards and writes of zeroes.
pub(crate) const SPARE_SECTORS: usize = 16;

/// Fills a sector, again and again. A sector that was never written has serial number 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    /// Orders the writes to one device by when they were submitted.
    pub(crate) serial: u64,
    /// Orders its writers by when they were let in.
    pub(crate) writer: u32,
    pub(crate) machine: u8,
    pub(crate) device: u8,
    pub(crate) sector: u16,
}

impl Stamp {
    pub(crate) fn bytes(self) -> [u8; SECTOR] {
        let ([low, high], mut unit) = (self.sector.to_le_bytes(), [0; 16]);
        unit[..8].copy_from_slice(&self.serial.to_le_bytes());
        unit[8..12].copy_from_slice(&self.writer.to_le_bytes());
        unit[12..].copy_from_slice(&[self.machine, self.device, low, high]);
        [unit; SECTOR / 16]
            .as_flattened()
            .try_into()
            .expect("a sector")
    }

    /// Panics unless `bytes` are whole, and were meant for that place.
    pub(crate) fn of(bytes: &[u8], device: u8, sector: usize) -> Self {
        let stamp = Self {
            serial: serial_of(bytes),
            writer: u32::from_le_bytes([bytes[8], bytes[9], bytes[10], bytes[11]]),
            machine: bytes[12],
            device: bytes[13],
            sector: u16::from_le_bytes([bytes[14], bytes[15]]),
        };
        let in_place = (stamp.device, stamp.sector.into()) == (device, sector);
        assert!(
            bytes == [0; SECTOR] || (bytes[16..] == bytes[..SECTOR - 16] && in_place),
            "corruption: sector {sector} of vm{device} has bytes that begin as {stamp:?}"
        );
        stamp
    }
}

fn serial_of(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().expect("a sector"))
}

/// Whose writes may reach the device.
#[derive(Default)]
pub(crate) struct Rights {
    /// The last writer that is known to have been let in.
    pub(crate) writer: Cell<u32>,
    /// The machines of which the server has confirmed that they write no more.
    pub(crate) barred: RefCell<BTreeSet<u8>>,
    /// The cache may have been lost, after which a client may send writes again.
    pub(crate) may_replay: Cell<bool>,
    /// For each sector, the last write of which its user was told that it is durable.
    pub(crate) promised: RefCell<Vec<u64>>,
}

pub(crate) struct Device {
    pub(crate) number: u8,
    pub(crate) name: String,
    pub(crate) storage: &'static Storage,
    pub(crate) rights: Rc<Rights>,
    /// For whatever may give it another writer.
    pub(crate) turn: Turn,
    /// The rules that differ from `rw`: a machine, and whether it may still read.
    pub(crate) restricted: RefCell<Vec<(u8, bool)>>,
    serials: Cell<u64>,
    /// Something has happened after which the manual lets requests fail.
    pub(crate) may_fail: Cell<bool>,
    /// The same, for a disk to stay stopped.
    pub(crate) may_stop: Cell<bool>,
    /// The same, for acknowledged writes to be lost.
    pub(crate) may_lose: Cell<bool>,
    /// An admin may have ended a claim, which a reboot then makes final.
    pub(crate) claim_ended: Cell<bool>,
    /// A rule may have made a writer read-only.
    pub(crate) demoted: Cell<bool>,
    /// An admin has set the size of one of its disks, perhaps to one that was no longer true.
    pub(crate) resized_by_hand: Cell<bool>,
}

impl Device {
    pub(crate) fn new(number: u8) -> Self {
        let (name, rights) = (format!("vm{number}"), Rc::new(Rights::default()));
        rights.promised.replace(vec![0; SECTORS]);
        let model = Model {
            name: name.clone(),
            attributes: Vec::from_iter((!one_in(8)).then(|| ("wwid", format!("naa.500{number}")))),
            sectors: SECTORS + SPARE_SECTORS,
            block_size: 512,
            write_cache: !one_in(3),
            fua: !one_in(3),
            tags: pick(&[1, 4, 64]),
        };
        note!("{model:?}");
        let (watched, landed) = (rights.clone(), RefCell::new(vec![0; SECTORS]));
        let watch = move |sector: usize, bytes: &[u8]| {
            if sector >= SECTORS {
                return assert!(bytes == [0; SECTOR], "corruption: data lands on {sector}");
            }
            let (stamp, writer) = (Stamp::of(bytes, number, sector), watched.writer.get());
            assert!(stamp.serial != 0, "corruption: zeros land on {sector}");
            assert!(
                stamp.writer >= writer,
                "two writers: {stamp:?} lands after writer {writer} has had the device"
            );
            assert!(
                !watched.barred.borrow().contains(&stamp.machine),
                "revoked writer: {stamp:?} lands after its rule was taken away"
            );
            let latest = std::mem::replace(&mut landed.borrow_mut()[sector], stamp.serial);
            let latest = match watched.may_replay.get() {
                true => watched.promised.borrow()[sector],
                false => latest,
            };
            assert!(
                stamp.serial >= latest,
                "stale write: {stamp:?} lands after write {latest}"
            );
        };
        let storage = Storage::install(SERVER, model, Box::new(watch));
        storage.takes_nowait.set(!one_in(3));
        Self {
            number,
            name,
            storage,
            rights,
            turn: Turn::default(),
            restricted: RefCell::default(),
            serials: Cell::new(0),
            may_fail: Cell::new(false),
            may_stop: Cell::new(false),
            may_lose: Cell::new(false),
            claim_ended: Cell::new(false),
            demoted: Cell::new(false),
            resized_by_hand: Cell::new(false),
        }
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.serials.set(self.serials.get() + 1);
        self.serials.get()
    }

    /// Somebody has been let in, and so no earlier writer may go on.
    pub(crate) fn new_writer(&self) -> u32 {
        let writer = &self.rights.writer;
        writer.set(writer.get() + 1);
        writer.get()
    }

    pub(crate) fn allow_loss(&self) {
        self.may_fail.set(true);
        self.may_lose.set(true);
    }

    pub(crate) fn promise(&self, sector: usize, serial: u64) {
        let promised = &mut self.rights.promised.borrow_mut()[sector];
        *promised = serial.max(*promised);
    }

    pub(crate) fn allow_stop(&self) {
        self.may_fail.set(true);
        self.may_stop.set(true);
    }

    /// The serial number of the write that a read would get.
    pub(crate) fn visible(&self, sector: usize) -> u64 {
        serial_of(&self.storage.visible(sector))
    }

    /// That of the oldest write that a power cut could leave.
    pub(crate) fn durable(&self, sector: usize) -> u64 {
        serial_of(&self.storage.durable(sector))
    }
}
