// SPDX-License-Identifier: GPL-2.0

//! Who may write. Every writer comes in and goes out here, and [`Record`] decides.
//!
//! The lock is held while the record is stored, but never while an exported device does I/O.

use crate::{
    backing::BackingDevice,
    params,
    proto::{
        access::AccessMode,
        attach::Intent,
        clients::Clients,
        digest::Digest,
        list::Holder,
        name::Name,
        record::{ClaimState, Denial, Durability, Observation, OpenReason, Writer},
    },
    refused::Refused,
    store::{self, Entry, RecordStore},
};
use base::{prelude::*, sysfs::Lines};
use block::device::{BlockDevice, Number};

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
    /// The device has another writer, or may have at any time.
    pub(crate) shared: bool,
}

/// For how long after its last try a writer counts as waiting to join.
const WANTED_MS: u64 = 2000;
/// How long it waits in all. By then, a writer that is silent has lost its session.
const CONSENT_MS: u64 = 40_000;
/// How long an unload waits for the memory to store the record.
const CLOSE_MS: u64 = 10_000;

/// What becomes of a writer's claim when its device is closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CloseReason {
    /// It goes, with the mapping.
    Unmapped,
    /// It stands.
    Away,
    /// An admin ends it.
    Ended,
}

struct Inner {
    store: RecordStore,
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
            Denial::Full => Self::new(ENOSPC, "it has 1024 writers"),
        }
    }
}

impl Inner {
    fn key_of(&self, backing: &BackingDevice) -> Digest {
        let still_its = |key: &&Digest| {
            self.store.entries.get(key).is_some_and(|entry| {
                entry.record.marks.instance == backing.marks.instance && entry.record.is_claimed()
            })
        };
        let last = self.keys.get(&backing.device.number()).filter(still_its);
        last.copied().unwrap_or(backing.marks.key())
    }

    /// Brings the record of `key`, if there is one, up to date with the device.
    ///
    /// `busy` says that a local user has the device.
    fn observe(&mut self, key: &Digest, backing: &BackingDevice, busy: bool) {
        let Some(entry) = self.store.entries.get_mut(key) else {
            return;
        };
        let observation = backing.observation();
        let mut evicted = entry.record.observe(&observation);
        if busy && observation.changed.is_none() && entry.record.is_claimed() {
            evicted |= entry.record.release().is_ok();
        }
        entry.device_name = backing.name.clone();
        note_local_use(entry, evicted);
    }

    /// Whether the record of `key` is at this time that of another device with the same label.
    fn is_taken(&mut self, key: &Digest, backing: &BackingDevice) -> bool {
        self.store.entries.get_mut(key).is_some_and(|entry| {
            entry.hold.take_if(|held| !held.is_present());
            entry.record.marks.instance != backing.marks.instance
                && (entry.hold.is_some() || entry.record.is_attached())
        })
    }

    fn forget_where(&mut self, mapping: &Digest, chosen: impl Fn(&Digest) -> bool) {
        for (_, entry) in (self.store.entries.iter_mut()).filter(|(key, _)| chosen(key)) {
            forget(entry, mapping);
        }
        self.store.save_all();
    }
}

fn unstored(error: Error) -> Refused {
    match error {
        EREMOTEIO => Refused::new(error, "the record of writers cannot be stored"),
        _ => error.into(),
    }
}

/// A `shared` writer never counts as alone, so that others can join it while it is away.
fn is_shared(entry: &Entry) -> bool {
    let mut writers = entry.record.writers();
    writers
        .next()
        .is_none_or(|first| first.mode == AccessMode::Shared)
        || writers.next().is_some()
}

/// What a writer is told that needs the consent of the one that is alone.
fn await_consent(entry: &mut Entry) -> Refused {
    let now = now_ms();
    let since = if now < entry.wanted.end {
        entry.wanted.start
    } else {
        now
    };
    let waits = now < since + CONSENT_MS;
    entry.wanted = if waits { since..now + WANTED_MS } else { 0..0 };
    let error = if waits { EINPROGRESS } else { EBUSY };
    Refused::new(error, "its writer has not made room for another")
}

fn note_local_use(entry: &mut Entry, evicted: bool) {
    if evicted {
        let name = &entry.device_name;
        pr_warn!("{name}: used here while its writer was away\n");
        entry.unsaved = true;
    }
}

/// Looks for writes to a device that is held for absent writers. A reboot would hide them.
fn check_held(entry: &mut Entry) {
    entry.hold.take_if(|held| !held.is_present());
    let Some(held) = entry.hold.as_ref().filter(|_| !entry.record.is_attached()) else {
        return;
    };
    let observation = Observation {
        marks: entry.record.marks,
        changed: held.sectors_changed(),
        counts_from_zero: false,
    };
    let evicted = match held.has_dirty_pages() && entry.record.is_claimed() {
        true => entry.record.release().is_ok(),
        false => entry.record.observe(&observation),
    };
    note_local_use(entry, evicted);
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
        let store = RecordStore::load(params::claims_file.get(), boot)
            .inspect_err(|error| pr_err!("cannot read claims_file: {error:?}\n"))?;
        match store.durability() {
            Durability::Kept => {}
            Durability::Damaged => pr_err!("claims_file is damaged: some disks will not resume\n"),
            Durability::Volatile => {
                pr_warn!("claims_file has no directory: writers are forgotten at a reboot\n")
            }
        }
        let keys = RBTree::new();
        Ok(pin_init!(Self {
            inner <- new_mutex!(Inner { store, keys }),
        }))
    }

    pub(crate) fn keeps_record(&self) -> bool {
        self.inner.lock().store.durability() != Durability::Volatile
    }

    /// The content of `ctl/record`.
    pub(crate) fn condition(&self) -> &'static str {
        let store = &self.inner.lock().store;
        match store.durability() {
            _ if store.is_failing() => "unwritable",
            Durability::Kept => "kept",
            Durability::Damaged => "damaged",
            Durability::Volatile => "none",
        }
    }

    /// Lets `writer` write the device, which is then held and on record.
    pub(crate) fn attach(
        &self,
        backing: &BackingDevice,
        writer: &Writer,
        reason: OpenReason,
    ) -> Result<Grant, Refused> {
        let inner = &mut *self.inner.lock();
        let (key, mapping) = (inner.key_of(backing), &writer.mapping);
        if inner.is_taken(&key, backing) {
            let why = "another exported device has the same identity";
            return Err(Refused::new(EBUSY, why));
        }
        let entry = inner.store.entries.get(&key);
        let known = entry.is_some_and(|entry| entry.record.knows(mapping));
        if reason == (OpenReason::Plain { returning: true })
            && !known
            && (inner.store.entries.values()).any(|other| other.record.knows(mapping))
        {
            let why = "it is not known to be the device that it had";
            return Err(Refused::new(ESTALE, why));
        }

        // A claim keeps the terms on which it was made.
        let exclusive = match entry.filter(|entry| known || entry.record.is_attached()) {
            Some(entry) => entry.record.exclusive,
            None => params::exclusive.get(),
        };
        let held = entry.is_some_and(|entry| entry.hold.is_some());
        let hold = (exclusive && !held)
            .then(|| backing.device.hold())
            .transpose();
        inner.observe(&key, backing, matches!(hold, Err(EBUSY)));

        let (durability, store) = (inner.store.durability(), &mut inner.store);
        match store.entries.get(&key) {
            Some(entry) => store::copy(&mut store.draft, &entry.record)?,
            None => store::clear(&mut store.draft, backing.marks),
        }
        let stood = (store.draft.writer(mapping))
            .is_some_and(|own| own.claim != ClaimState::Ended && own.mode == writer.mode);
        if writer.mode == AccessMode::Shared && store.draft.writer(mapping).is_none() {
            store::make_room(&mut store.draft)?;
        }
        let is_new = store.draft.admit(writer, reason, durability)?;
        store.draft.exclusive = exclusive;
        if let Some(entry) = store.entries.get_mut(&key) {
            // Its copies could land on the new one's data, and its replay may not be over.
            let other = entry.alone.filter(|other| other != mapping);
            if other.is_some_and(|other| store.draft.writer(&other).is_some()) {
                return Err(await_consent(entry));
            }
        }
        let hold = hold.map_err(|error| match error {
            EBUSY => Refused::new(error, "it is in use on the server"),
            _ => error.into(),
        })?;
        (inner.keys).try_create_and_insert(backing.device.number(), key, GFP_KERNEL)?;

        let entry = match store.entries.get_mut(&key) {
            // The file shows this claim already, so a full disk does not keep its writer out.
            Some(entry) if stood && !is_new => {
                core::mem::swap(&mut entry.record, &mut store.draft);
                entry.unsaved = true;
                entry
            }
            _ => store.commit(&key).map_err(unstored)?,
        };
        entry.hold = hold.or(entry.hold.take()).filter(|_| exclusive);
        entry.device_name = backing.name.clone();
        let shared = is_shared(entry);
        entry.alone = (!shared && !writer.plain).then_some(*mapping);
        let grant = Grant {
            shared,
            key,
            is_new,
            write_through: (entry.record.writer(mapping)).is_some_and(|own| own.write_through),
            failed_flushes: entry.record.marks.failed_flushes,
        };
        if reason == OpenReason::Stated(Intent::Force) {
            inner.forget_where(mapping, |other| *other != key);
        }
        Ok(grant)
    }

    /// Gives the attached writer `mapping` another `mode`, and stores that.
    pub(crate) fn set_mode(
        &self,
        key: &Digest,
        mapping: &Digest,
        mode: AccessMode,
    ) -> Result<(), Refused> {
        let store = &mut self.inner.lock().store;
        store::copy(
            &mut store.draft,
            &store.entries.get(key).ok_or(ENOENT)?.record,
        )?;
        store.draft.set_mode(mapping, mode)?;
        store.commit(key).map(drop).map_err(unstored)
    }

    /// How many claims stand on a device, and one of them, if possible not that of `session`.
    pub(crate) fn holders(
        &self,
        backing: &BackingDevice,
        session: &Name,
    ) -> (usize, Option<Holder>) {
        let inner = self.inner.lock();
        let entry = inner.store.entries.get(&inner.key_of(backing));
        let writers = || {
            let all = entry.into_iter().flat_map(|entry| entry.record.writers());
            all.filter(|writer| writer.claim != ClaimState::Ended)
        };
        let chosen =
            writers().min_by_key(|it| (it.session == *session, it.claim != ClaimState::Attached));
        let holder = chosen.and_then(|writer| {
            Some(Holder {
                session: writer.session.clone(),
                address: *writer.addresses().next()?,
                mode: writer.mode,
            })
        });
        (writers().count(), holder)
    }

    pub(crate) fn any_writer(&self, chosen: impl Fn(&Writer) -> bool) -> bool {
        let inner = self.inner.lock();
        let found = (inner.store.entries.values()).any(|entry| entry.record.writers().any(&chosen));
        found
    }

    /// Tells the attached writer `mapping` whether it is alone, and will be until it `consents`.
    pub(crate) fn is_alone(&self, key: &Digest, mapping: &Digest, consents: bool) -> bool {
        let store = &mut self.inner.lock().store;
        let Some(entry) = store.entries.get_mut(key) else {
            return false;
        };
        let alone = !is_shared(entry) && now_ms() >= entry.wanted.end;
        if alone || consents {
            entry.alone = alone.then_some(*mapping);
        }
        alone
    }

    /// Whether another writer waits for the consent of `mapping`.
    pub(crate) fn awaits_consent(&self, key: &Digest, mapping: &Digest) -> bool {
        let store = &self.inner.lock().store;
        (store.entries.get(key))
            .is_some_and(|entry| entry.alone == Some(*mapping) && now_ms() < entry.wanted.end)
    }

    /// A flush of the server's own has failed. The device's writers must not count on its cache.
    pub(crate) fn flush_failed(&self, key: &Digest) {
        let store = &mut self.inner.lock().store;
        if let Some(entry) = store.entries.get_mut(key) {
            let count = &mut entry.record.marks.failed_flushes;
            *count = count.wrapping_add(1);
            entry.unsaved = true;
        }
        store.save(key);
    }

    /// The I/O of `mapping` to `device` has ended, and has been flushed.
    pub(crate) fn detach(
        &self,
        key: &Digest,
        mapping: &Digest,
        device: &BlockDevice,
        how: CloseReason,
    ) {
        let store = &mut self.inner.lock().store;
        let Some(entry) = store.entries.get_mut(key) else {
            return;
        };
        entry.record.detach(mapping, device.sectors_changed());
        entry.hold.take_if(|held| !held.is_present());
        match how {
            CloseReason::Away => return,
            CloseReason::Unmapped => forget(entry, mapping),
            CloseReason::Ended => {
                entry.unsaved |= entry.record.end_claims(|w| w.mapping == *mapping)
            }
        }
        store.save(key);
    }

    /// `mapping`, which is not attached, has been unmapped from the device that is `backing`.
    pub(crate) fn forget(&self, backing: &BackingDevice, mapping: &Digest) {
        let inner = &mut *self.inner.lock();
        let key = inner.key_of(backing);
        if let Some(entry) = inner.store.entries.get_mut(&key) {
            forget(entry, mapping);
        }
        inner.store.save(&key);
    }

    /// The same, from whatever device it had.
    pub(crate) fn forget_anywhere(&self, mapping: &Digest) {
        self.inner.lock().forget_where(mapping, |_| true);
    }

    /// Lets the host of `mapping` be known by `address` too.
    pub(crate) fn add_address(&self, key: &Digest, mapping: &Digest, address: Clients) {
        if let Some(entry) = self.inner.lock().store.entries.get_mut(key) {
            let writer = entry.record.writer(mapping);
            entry.unsaved |= writer.is_some_and(|writer| writer.add_address(address));
        }
    }

    /// Ends the claims of the writers that are away and `chosen`.
    pub(crate) fn end_claims(&self, chosen: impl Fn(&Writer) -> bool) {
        let store = &mut self.inner.lock().store;
        for entry in store.entries.values_mut() {
            entry.unsaved |= entry.record.end_claims(&chosen);
        }
        store.save_all();
    }

    /// The same, for the device of `key` only.
    pub(crate) fn end_claims_on(&self, key: &Digest, chosen: impl Fn(&Writer) -> bool) {
        let store = &mut self.inner.lock().store;
        if let Some(entry) = store.entries.get_mut(key) {
            if entry.record.end_claims(chosen) {
                entry.unsaved = true;
                store.save(key);
            }
        }
    }

    /// Frees a device for local use. `EBUSY` while a writer is attached.
    pub(crate) fn release(&self, key: &Digest) -> Result {
        let store = &mut self.inner.lock().store;
        let entry = store.entries.get(key).ok_or(ENOENT)?;
        store::copy(&mut store.draft, &entry.record)?;
        store.draft.release().map_err(|_| EBUSY)?;
        store.commit(key)?.settle();
        Ok(())
    }

    pub(crate) fn drop_damaged(&self) -> Result {
        self.inner.lock().store.drop_damaged()
    }

    /// Takes hold of a device whose claim stands. `ENOENT` if none does, `EBUSY` if it is in use.
    pub(crate) fn reclaim(&self, backing: &BackingDevice) -> Result {
        let inner = &mut *self.inner.lock();
        let key = inner.key_of(backing);
        if inner.is_taken(&key, backing) {
            return Err(EBUSY);
        }
        let wanted = |entry: &&mut Entry| entry.record.is_claimed() && entry.record.exclusive;
        let entry = (inner.store.entries.get_mut(&key).filter(wanted)).ok_or(ENOENT)?;
        if entry.hold.is_some() {
            return Ok(());
        }
        let held = backing.device.hold().map(|hold| entry.hold = Some(hold));
        inner.observe(&key, backing, held == Err(EBUSY));
        inner.store.save(&key);
        (inner.store.entries.get_mut(&key).filter(wanted)).ok_or(ENOENT)?;
        (inner.keys).try_create_and_insert(backing.device.number(), key, GFP_KERNEL)?;
        held
    }

    /// Looks at the devices that are held, and stores what is unsaved.
    ///
    /// Returns the session and device names of the claims whose devices are not held.
    pub(crate) fn rescan(&self) -> Result<KVVec<(Name, Name)>> {
        let store = &mut self.inner.lock().store;
        store.entries.values_mut().for_each(check_held);
        store.save_all();
        let mut unheld = KVVec::new();
        for entry in store.entries.values() {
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
        let store = &mut self.inner.lock().store;
        for entry in store.entries.values_mut() {
            check_held(entry);
            entry.unsaved |= entry.record.writers().next().is_some();
        }
        // With an older count of written sectors, the next load takes the writers' own for local.
        let deadline = now_ms() + CLOSE_MS;
        store.save_all();
        while !store.is_saved() && !store.is_failing() && now_ms() < deadline {
            fsleep(Delta::from_millis(100));
            store.save_all();
        }
        if !store.is_saved() {
            pr_err!("claims_file is out of date: some disks may not resume\n");
        }
        (store.entries.values_mut()).for_each(|entry| entry.hold = None);
    }

    /// The content of `ctl/claims`.
    pub(crate) fn list(&self, lines: &mut Lines) -> Result {
        for (key, entry) in self.inner.lock().store.entries.iter() {
            let name = entry.device_name.word();
            let identity = match entry.record.marks.identity {
                Some(_) => "yes",
                None => "no",
            };
            for writer in entry.record.writers() {
                let (state, mode) = (state(entry, writer), writer.mode.keyword());
                write!(lines, "{key} {state} {name} {identity} {mode}")?;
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
    match writer.claim {
        ClaimState::Attached => "attached",
        ClaimState::Away if entry.record.exclusive && entry.hold.is_none() => UNHELD,
        ClaimState::Away => "away",
        ClaimState::Ended => "ended",
    }
}
