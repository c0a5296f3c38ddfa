// SPDX-License-Identifier: GPL-2.0

//! The records of all devices, in memory and in step with their file.

use crate::{
    claims_file::{ClaimsFile, Record, Slot},
    proto::{
        digest::Digest,
        identity::Marks,
        name::Name,
        record::{stored::Content, Durability},
    },
};
use base::prelude::*;
use block::{device::Exclusive, fs::File};
use core::ops::Range;

/// From this many records on, a new one replaces that of a device which has no writer.
const ROOMY: usize = 4096;
/// It is the oldest among this many, so that the choice costs the same however many there are.
const CANDIDATES: usize = 64;

/// The most writers of one device. Those that are away count against no other limit.
const MAX_WRITERS: usize = 1024;

/// A device's record, and what the server has of the device now.
pub(crate) struct Entry {
    pub(crate) record: KBox<Record>,
    /// Keeps local users off while a claim stands.
    pub(crate) hold: Option<Exclusive>,
    /// The kernel's name for the device, or `-` until it has been seen.
    pub(crate) device_name: Name,
    /// The writer that was told that it is alone, and may have copies of its writes to replay.
    pub(crate) alone: Option<Digest>,
    /// During this time, another counts as waiting for its consent.
    pub(crate) wanted: Range<u64>,
    /// The file has an older version.
    pub(crate) unsaved: bool,
    /// One for each two places of the record, once it is in a file.
    slots: KVec<Slot>,
    /// Orders the entries by their latest writer.
    turn: u64,
}

pub(crate) struct RecordStore {
    pub(crate) entries: RBTree<Digest, Entry>,
    /// A change that counts only once it is stored is made here first.
    pub(crate) draft: KBox<Record>,
    file: Option<ClaimsFile>,
    len: usize,
    turns: u64,
}

/// A record is large, so only these have one on the stack, and none while it calls a filesystem.
#[inline(never)]
fn blank(marks: Marks) -> Result<KBox<Record>> {
    let places = KVVec::from_elem(None, 2, GFP_KERNEL)?;
    Ok(KBox::new(Record::new(marks, places), GFP_KERNEL)?)
}

#[inline(never)]
fn set_places(record: &mut Record, count: usize) -> Result {
    record.places.truncate(count);
    record
        .places
        .reserve(count - record.places.len(), GFP_KERNEL)?;
    while record.places.len() < count {
        record.places.push_within_capacity(None)?;
    }
    Ok(())
}

#[inline(never)]
pub(crate) fn copy(to: &mut Record, from: &Record) -> Result {
    set_places(to, from.places.len()).map(|()| to.copy_from(from))
}

#[inline(never)]
pub(crate) fn clear(record: &mut Record, marks: Marks) {
    let mut places = core::mem::take(&mut record.places);
    places.truncate(2);
    places.fill(None);
    *record = Record::new(marks, places);
}

/// Gives a draft a place for another writer, unless it has all that it may.
pub(crate) fn make_room(record: &mut Record) -> Result {
    match record.places.len() {
        count @ ..MAX_WRITERS if !record.places.contains(&None) => set_places(record, count + 2),
        _ => Ok(()),
    }
}

impl Entry {
    fn new(record: &Record, slot: Option<Slot>) -> Result<Self> {
        let (mut own, mut slots) = (blank(record.marks)?, KVec::with_capacity(1, GFP_KERNEL)?);
        copy(&mut own, record)?;
        slots.extend_from_slice(slot.as_slice(), GFP_KERNEL)?;
        Ok(Self {
            record: own,
            hold: None,
            device_name: Name::new(b"-").ok_or(EINVAL)?,
            alone: None,
            wanted: 0..0,
            unsaved: false,
            slots,
            turn: 0,
        })
    }

    /// Lets local users in if no claim stands, and none would come back with a reboot.
    pub(crate) fn settle(&mut self) {
        if !self.unsaved && !self.record.is_claimed() {
            self.hold = None;
        }
    }
}

impl RecordStore {
    pub(crate) fn load(path: &[u8], boot: &Digest) -> Result<Self> {
        let (mut entries, mut draft) = (RBTree::<Digest, Entry>::new(), blank(Marks::default())?);
        let mut file = ClaimsFile::at(path)?;
        if let Some(file) = &mut file {
            let (mut sequels, mut continued) = (KVVec::new(), KVVec::new());
            file.load(&mut draft, |slot, content, record, is_continued| {
                let (key, entry) = (record.marks.key(), Entry::new(record, Some(slot))?);
                continued.extend_from_slice(is_continued.then_some(key).as_slice(), GFP_KERNEL)?;
                if let Content::Sequel(key) = content {
                    sequels.push((key, slot, entry.record), GFP_KERNEL)?;
                } else if let Some(twin) = entries.remove(&key) {
                    return Ok(twin.slots.first().copied());
                } else {
                    entries.try_create_and_insert(key, entry, GFP_KERNEL)?;
                }
                Ok(None)
            })?;
            for (key, slot, mut sequel) in sequels {
                let Some(entry) = entries.get_mut(&key) else {
                    file.disown(slot)?;
                    continue;
                };
                entry.slots.push(slot, GFP_KERNEL)?;
                // The first slot may be that of a change which failed, and was being undone.
                for place in sequel.places.iter_mut() {
                    place.take_if(|writer| entry.record.knows(&writer.mapping));
                }
                (entry.record.places).extend_from_slice(&sequel.places, GFP_KERNEL)?;
            }
            for key in continued.iter().filter(|_| file.is_damaged()) {
                (entries.get_mut(key).into_iter()).for_each(|entry| entry.record.doubt());
            }
        }
        (entries.values_mut()).for_each(|entry| entry.record.enter_boot(boot));
        Ok(Self {
            len: entries.keys().count(),
            entries,
            draft,
            file,
            turns: 0,
        })
    }

    pub(crate) fn durability(&self) -> Durability {
        match &self.file {
            None => Durability::Volatile,
            Some(file) if file.is_damaged() => Durability::Damaged,
            Some(_) => Durability::Kept,
        }
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.failing)
    }

    pub(crate) fn is_saved(&self) -> bool {
        self.entries.values().all(|entry| !entry.unsaved)
    }

    /// Stores the draft and then makes it the record of `key`. An error changes no record.
    pub(crate) fn commit(&mut self, key: &Digest) -> Result<&mut Entry> {
        if self.entries.get(key).is_none() {
            self.add(key)?;
        }
        let slots = self.entries.get(key).ok_or(EINVAL)?.slots.len();
        // A draft has at most one part more than its record.
        if slots != 0 && slots < self.draft.places.len() / 2 {
            self.add_sequel(key)?;
        }
        let added = (self.file.as_ref().filter(|_| slots == 0)).map(ClaimsFile::vacancy);
        let stored = self.with_file(|file, open, entries, draft| {
            let own = &entries.get(key).ok_or(EINVAL)?.slots;
            file.write(
                open,
                added.as_ref().map_or(own, core::slice::from_ref),
                draft,
            )?;
            open.sync()
        });
        if stored.is_err() && added.is_some() {
            self.entries.remove(key);
            self.len -= 1;
            stored?;
        }
        let entry = self.entries.get_mut(key).ok_or(EINVAL)?;
        // The draft may have reached the file all the same.
        entry.unsaved = stored.is_err();
        stored?;
        if let Some((slot, file)) = added.zip(self.file.as_mut()) {
            file.take();
            // A new entry has the room.
            let _ = entry.slots.push_within_capacity(slot);
        }
        self.turns += 1;
        entry.turn = self.turns;
        core::mem::swap(&mut entry.record, &mut self.draft);
        Ok(entry)
    }

    /// Gives a record another slot. It is stored empty, so that no failure leaves a writer in a slot
    /// that is nobody's.
    fn add_sequel(&mut self, key: &Digest) -> Result {
        self.with_file(|file, open, entries, _| {
            let slot = file.vacancy();
            file.erase(open, slot)?;
            open.sync()?;
            (entries.get_mut(key).ok_or(EINVAL)?.slots).push(slot, GFP_KERNEL)?;
            file.take();
            Ok(())
        })
    }

    /// Adds an entry without writers.
    fn add(&mut self, key: &Digest) -> Result {
        let mut entry = Entry::new(&self.draft, None)?;
        clear(&mut entry.record, self.draft.marks);
        // Keys are hashes, so those after the new one are as good a sample as any.
        let after = |key: &Digest| key.successor().unwrap_or_default();
        let next = |from: Digest| {
            let cursor =
                (self.entries.cursor_lower_bound(&from)).or_else(|| self.entries.cursor_front())?;
            let key = *cursor.current().0;
            Some((key, self.entries.get(&key)?))
        };
        let sample = core::iter::successors(next(*key), |(key, _)| next(after(key)));
        let oldest = (sample.take(if self.len >= ROOMY { CANDIDATES } else { 0 }))
            .filter(|(_, old)| old.record.writers().next().is_none() && old.slots.len() <= 1)
            .min_by_key(|(_, old)| old.turn);
        if let Some((_, old)) = oldest {
            entry.slots.extend_from_slice(&old.slots, GFP_KERNEL)?;
        }
        let oldest = oldest.map(|(key, _)| key);
        self.entries
            .try_create_and_insert(*key, entry, GFP_KERNEL)?;
        match oldest {
            Some(oldest) => drop(self.entries.remove(&oldest)),
            None => self.len += 1,
        }
        Ok(())
    }

    /// Stores the record of `key` if it is unsaved, and lets go of its device if that is due.
    pub(crate) fn save(&mut self, key: &Digest) {
        self.save_where(|entries, each| entries.get_mut(key).map_or(Ok(()), each));
    }

    /// The same for every record.
    pub(crate) fn save_all(&mut self) {
        self.save_where(|entries, each| entries.values_mut().try_for_each(each));
    }

    fn save_where(
        &mut self,
        chosen: impl Fn(&mut RBTree<Digest, Entry>, &mut dyn FnMut(&mut Entry) -> Result) -> Result,
    ) {
        let mut due = false;
        let _ = chosen(&mut self.entries, &mut |entry| {
            due |= entry.unsaved;
            Ok(())
        });
        let saved = due
            && (self.with_file(|file, open, entries, _| {
                chosen(entries, &mut |entry| match entry.unsaved {
                    true => file.write(open, &entry.slots, &entry.record),
                    false => Ok(()),
                })?;
                open.sync()
            }))
            .is_ok();
        let _ = chosen(&mut self.entries, &mut |entry| {
            entry.unsaved &= !saved;
            entry.settle();
            Ok(())
        });
    }

    /// The admin accepts that nobody knows who wrote the devices whose records are damaged.
    pub(crate) fn drop_damaged(&mut self) -> Result {
        self.with_file(|file, open, _, _| file.drop_damaged(open))
    }

    /// Runs `write` with the file open, if there is one. `EREMOTEIO` if that fails.
    fn with_file(
        &mut self,
        write: impl FnOnce(&mut ClaimsFile, &File, &mut RBTree<Digest, Entry>, &Record) -> Result,
    ) -> Result {
        let Some(file) = &mut self.file else {
            return Ok(());
        };
        let entries = &mut self.entries;
        let open = file.begin(|| entries.values_mut().for_each(|entry| entry.unsaved = true));
        let result = open.and_then(|open| write(file, &open, entries, &self.draft));
        match result {
            Err(ENOMEM) => return Err(ENOMEM),
            Err(error) if !file.failing => pr_err!("cannot write claims_file: {error:?}\n"),
            Err(_) | Ok(()) => {}
        }
        file.failing = result.is_err();
        result.map_err(|_| EREMOTEIO)
    }
}
