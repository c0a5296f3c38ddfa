// SPDX-License-Identifier: GPL-2.0

//! Who may write. Every writer comes in and goes out here, and [`Record`] decides.
//!
//! The lock is held while the record is stored, but never while an exported device does I/O.

use base::linux::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Mutex},
};
use base::sysfs::Lines;
use block::device::{BlockDevice, Number};

use crate::{
    label::Found,
    params,
    proto::{
        allow::Clients,
        attach::Intent,
        digest::Digest,
        name::Name,
        record::{Denial, Keeping, Motive, Sighting, Tenure, Writer},
    },
    refused::Refused,
    register::{self, Entry, Register},
};

/// What an attached writer has been told.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    /// Names the device's record.
    pub(crate) key: Digest,
    /// It was not a writer before.
    pub(crate) is_new: bool,
    /// It has at some time been told that the device has no write cache.
    pub(crate) write_through: bool,
    pub(crate) failed_flushes: u32,
}

/// What becomes of a writer's claim when its device is closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Parting {
    /// It goes, with the mapping.
    Unmapped,
    /// It stands.
    Away,
    /// An admin ends it.
    Ended,
}

struct Inner {
    register: Register,
    /// The record that each device last had. A label can change while its device is claimed.
    keys: RBTree<Number, Digest>,
}

#[pin_data]
pub(crate) struct Claims {
    #[pin]
    inner: Mutex<Inner>,
}

impl From<Denial> for Refused {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Barred(bar) => Self::barred(bar),
            Denial::InUse => Self::new(EPERM, "another session has it open for writing"),
            Denial::Claimed => Self::new(EPERM, "another host has a claim on it"),
            Denial::Damaged => Self::new(EUCLEAN, "the record of writers is damaged"),
        }
    }
}

impl Inner {
    fn key_of(&self, found: &Found) -> Digest {
        let still_its = |key: &&Digest| {
            self.register.entries.get(key).is_some_and(|entry| {
                entry.record.marks.instance == found.marks.instance && entry.record.is_claimed()
            })
        };
        let last = self.keys.get(&found.device.number()).filter(still_its);
        last.copied().unwrap_or(found.marks.key())
    }

    /// Brings the record of `key`, if there is one, up to date with the device.
    ///
    /// `busy` says that a local user has the device.
    fn observe(&mut self, key: &Digest, found: &Found, busy: bool) {
        let Some(entry) = self.register.entries.get_mut(key) else {
            return;
        };
        let sighting = found.sighting();
        let mut ousted = entry.record.observe(&sighting);
        if busy && sighting.changed.is_none() && entry.record.is_claimed() {
            ousted |= entry.record.release().is_ok();
        }
        entry.backing = Name::new(found.device.name(&mut [0; 48]));
        note_local_use(entry, ousted);
    }

    /// Whether the record of `key` is at this time that of another device with the same label.
    fn is_taken(&mut self, key: &Digest, found: &Found) -> bool {
        self.register.entries.get_mut(key).is_some_and(|entry| {
            entry.hold.take_if(|held| !held.is_present());
            entry.record.marks.instance != found.marks.instance
                && (entry.hold.is_some() || entry.record.is_attached())
        })
    }

    fn forget_where(&mut self, mapping: &Digest, chosen: impl Fn(&Digest) -> bool) {
        for (_, entry) in (self.register.entries.iter_mut()).filter(|(key, _)| chosen(key)) {
            forget(entry, mapping);
        }
        self.register.save_all();
    }
}

fn note_local_use(entry: &mut Entry, ousted: bool) {
    if ousted {
        pr_warn!("{}: used here while its writer was away\n", Backing(entry));
        entry.unsaved = true;
    }
}

/// Looks for writes to a device that is held for absent writers. A reboot would hide them.
fn patrol(entry: &mut Entry) {
    entry.hold.take_if(|held| !held.is_present());
    let Some(held) = entry.hold.as_ref().filter(|_| !entry.record.is_attached()) else {
        return;
    };
    let sighting = Sighting {
        marks: entry.record.marks,
        changed: held.sectors_changed(),
        counts_from_zero: false,
    };
    let ousted = match held.has_dirty_pages() && entry.record.is_claimed() {
        true => entry.record.release().is_ok(),
        false => entry.record.observe(&sighting),
    };
    note_local_use(entry, ousted);
}

/// A claim that the file still shows after an unmap harms nobody, so the device is let go at once.
fn forget(entry: &mut Entry, mapping: &Digest) {
    if entry.record.forget(mapping) {
        entry.unsaved = true;
        entry.hold.take_if(|_| !entry.record.is_claimed());
    }
}

impl Claims {
    pub(crate) fn load(boot: &Digest) -> Result<impl PinInit<Self>> {
        let register = Register::load(params::claims_file.get(), boot)
            .inspect_err(|error| pr_err!("cannot read claims_file: {error:?}\n"))?;
        match register.keeping() {
            Keeping::Kept => {}
            Keeping::Damaged => pr_err!("claims_file is damaged: some disks will not resume\n"),
            Keeping::Volatile => {
                pr_warn!("claims_file has no directory: writers are forgotten at a reboot\n")
            }
        }
        let keys = RBTree::new();
        Ok(pin_init!(Self {
            inner <- new_mutex!(Inner { register, keys }),
        }))
    }

    pub(crate) fn keeps_record(&self) -> bool {
        self.inner.lock().register.keeping() != Keeping::Volatile
    }

    /// The content of `ctl/record`.
    pub(crate) fn condition(&self) -> &'static str {
        let register = &self.inner.lock().register;
        match register.keeping() {
            _ if register.is_failing() => "unwritable",
            Keeping::Kept => "kept",
            Keeping::Damaged => "damaged",
            Keeping::Volatile => "none",
        }
    }

    /// Lets `writer` write the device, which is then held and on record.
    pub(crate) fn attach(
        &self,
        found: &Found,
        writer: &Writer,
        motive: Motive,
    ) -> Result<Grant, Refused> {
        let inner = &mut *self.inner.lock();
        let (key, mapping) = (inner.key_of(found), &writer.mapping);
        if inner.is_taken(&key, found) {
            return Err(Refused::new(
                EBUSY,
                "another exported device has the same identity",
            ));
        }
        let entry = inner.register.entries.get(&key);
        let known = entry.is_some_and(|entry| entry.record.knows(mapping));
        if motive == (Motive::Plain { returning: true })
            && !known
            && (inner.register.entries.values()).any(|other| other.record.knows(mapping))
        {
            return Err(Refused::new(
                ESTALE,
                "it is not known to be the device that it had",
            ));
        }

        // A claim keeps the terms on which it was made.
        let exclusive = match entry.filter(|entry| known || entry.record.is_attached()) {
            Some(entry) => entry.record.exclusive,
            None => params::exclusive.get(),
        };
        let held = entry.is_some_and(|entry| entry.hold.is_some());
        let hold = (exclusive && !held)
            .then(|| found.device.hold())
            .transpose();
        inner.observe(&key, found, matches!(hold, Err(EBUSY)));

        let (keeping, register) = (inner.register.keeping(), &mut inner.register);
        match register.entries.get(&key) {
            Some(entry) => register::copy(&mut register.draft, &entry.record),
            None => register::clear(&mut register.draft, found.marks),
        }
        let stood = (register.draft.writer(mapping)).is_some_and(|own| own.tenure != Tenure::Ended);
        let is_new = register.draft.admit(writer, motive, keeping)?;
        register.draft.exclusive = exclusive;
        let hold = hold.map_err(|error| match error {
            EBUSY => Refused::new(error, "it is in use on the server"),
            _ => error.into(),
        })?;
        (inner.keys).try_create_and_insert(found.device.number(), key, GFP_KERNEL)?;

        let entry = match register.entries.get_mut(&key) {
            // The file shows this claim already, so a full disk does not keep its writer out.
            Some(entry) if stood && !is_new => {
                core::mem::swap(&mut entry.record, &mut register.draft);
                entry.unsaved = true;
                entry
            }
            _ => register.commit(&key).map_err(|error| match error {
                EREMOTEIO => Refused::new(error, "the record of writers cannot be stored"),
                _ => error.into(),
            })?,
        };
        entry.hold = hold.or(entry.hold.take()).filter(|_| exclusive);
        entry.backing = Name::new(found.device.name(&mut [0; 48]));
        let grant = Grant {
            key,
            is_new,
            write_through: (entry.record.writer(mapping)).is_some_and(|own| own.write_through),
            failed_flushes: entry.record.marks.failed_flushes,
        };
        if motive == Motive::Stated(Intent::Force) {
            inner.forget_where(mapping, |other| *other != key);
        }
        Ok(grant)
    }

    /// A flush of the server's own has failed. The device's writers must not count on its cache.
    pub(crate) fn flush_failed(&self, key: &Digest) {
        let register = &mut self.inner.lock().register;
        if let Some(entry) = register.entries.get_mut(key) {
            let count = &mut entry.record.marks.failed_flushes;
            *count = count.wrapping_add(1);
            entry.unsaved = true;
        }
        register.save(key);
    }

    /// The I/O of `mapping` to `device` has ended, and has been flushed.
    pub(crate) fn detach(
        &self,
        key: &Digest,
        mapping: &Digest,
        device: &BlockDevice,
        how: Parting,
    ) {
        let register = &mut self.inner.lock().register;
        let Some(entry) = register.entries.get_mut(key) else {
            return;
        };
        entry.record.detach(mapping, device.sectors_changed());
        entry.hold.take_if(|held| !held.is_present());
        match how {
            Parting::Away => return,
            Parting::Unmapped => forget(entry, mapping),
            Parting::Ended => entry.unsaved |= entry.record.end_claims(|w| w.mapping == *mapping),
        }
        register.save(key);
    }

    /// `mapping`, which is not attached, has been unmapped from the device that is `found`.
    pub(crate) fn forget(&self, found: &Found, mapping: &Digest) {
        let inner = &mut *self.inner.lock();
        let key = inner.key_of(found);
        if let Some(entry) = inner.register.entries.get_mut(&key) {
            forget(entry, mapping);
        }
        inner.register.save(&key);
    }

    /// The same, from whatever device it had.
    pub(crate) fn forget_anywhere(&self, mapping: &Digest) {
        self.inner.lock().forget_where(mapping, |_| true);
    }

    /// Lets the host of `mapping` be known by `address` too.
    pub(crate) fn add_address(&self, key: &Digest, mapping: &Digest, address: Clients) {
        if let Some(entry) = self.inner.lock().register.entries.get_mut(key) {
            let writer = entry.record.writer(mapping);
            entry.unsaved |= writer.is_some_and(|writer| writer.add_address(address));
        }
    }

    /// Ends the claims of the writers that are away and `chosen`.
    pub(crate) fn end_claims(&self, chosen: impl Fn(&Writer) -> bool) {
        let register = &mut self.inner.lock().register;
        for entry in register.entries.values_mut() {
            entry.unsaved |= entry.record.end_claims(&chosen);
        }
        register.save_all();
    }

    /// Frees a device for local use. `EBUSY` while a writer is attached.
    pub(crate) fn release(&self, key: &Digest) -> Result {
        let register = &mut self.inner.lock().register;
        let entry = register.entries.get(key).ok_or(ENOENT)?;
        register::copy(&mut register.draft, &entry.record);
        register.draft.release().map_err(|_| EBUSY)?;
        register.commit(key)?.settle();
        Ok(())
    }

    pub(crate) fn drop_damaged(&self) -> Result {
        self.inner.lock().register.drop_damaged()
    }

    /// Takes hold of a device whose claim stands. `ENOENT` if none does, `EBUSY` if it is in use.
    pub(crate) fn reclaim(&self, found: &Found) -> Result {
        let inner = &mut *self.inner.lock();
        let key = inner.key_of(found);
        if inner.is_taken(&key, found) {
            return Err(EBUSY);
        }
        let wanted = |entry: &&mut Entry| entry.record.is_claimed() && entry.record.exclusive;
        let entry = (inner.register.entries.get_mut(&key).filter(wanted)).ok_or(ENOENT)?;
        if entry.hold.is_some() {
            return Ok(());
        }
        let held = found.device.hold().map(|hold| entry.hold = Some(hold));
        inner.observe(&key, found, held == Err(EBUSY));
        inner.register.save(&key);
        (inner.register.entries.get_mut(&key).filter(wanted)).ok_or(ENOENT)?;
        (inner.keys).try_create_and_insert(found.device.number(), key, GFP_KERNEL)?;
        held
    }

    /// Looks at the devices that are held, and stores what is unsaved.
    ///
    /// Returns the session and device names of the claims whose devices are not held.
    pub(crate) fn tend(&self) -> Result<KVVec<(Name, Name)>> {
        let register = &mut self.inner.lock().register;
        register.entries.values_mut().for_each(patrol);
        register.save_all();
        let mut unheld = KVVec::new();
        for entry in register.entries.values() {
            for writer in entry.record.writers() {
                if state(entry, writer) == UNHELD {
                    unheld.push((writer.session.clone(), writer.device.clone()), GFP_KERNEL)?;
                }
            }
        }
        Ok(unheld)
    }

    /// Lets go of every device, and stores what shows whether one is written before the next load.
    pub(crate) fn close(&self) {
        let register = &mut self.inner.lock().register;
        for entry in register.entries.values_mut() {
            patrol(entry);
            entry.unsaved |= entry.record.writers().next().is_some();
        }
        register.save_all();
        (register.entries.values_mut()).for_each(|entry| entry.hold = None);
    }

    /// The content of `ctl/claims`.
    pub(crate) fn list(&self, lines: &mut Lines) -> Result {
        for (key, entry) in self.inner.lock().register.entries.iter() {
            let identity = match entry.record.marks.identity {
                Some(_) => "yes",
                None => "no",
            };
            for writer in entry.record.writers() {
                let (state, mode) = (state(entry, writer), writer.mode.keyword());
                write!(lines, "{key} {state} {} {identity} {mode}", Backing(entry))?;
                for (index, address) in writer.addresses().enumerate() {
                    write!(lines, "{}{address}", if index == 0 { ' ' } else { ',' })?;
                }
                writeln!(lines, " {} {}", writer.session.word(), writer.device.word())?;
            }
        }
        Ok(())
    }
}

const UNHELD: &str = "unheld";

fn state(entry: &Entry, writer: &Writer) -> &'static str {
    match writer.tenure {
        Tenure::Attached => "attached",
        Tenure::Away if entry.record.exclusive && entry.hold.is_none() => UNHELD,
        Tenure::Away => "away",
        Tenure::Ended => "ended",
    }
}

struct Backing<'a>(&'a Entry);

impl core::fmt::Display for Backing<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        match &self.0.backing {
            Some(name) => write!(f, "{}", name.word()),
            None => f.write_str("-"),
        }
    }
}

base::display!(Backing<'_>);
