// SPDX-License-Identifier: GPL-2.0

//! The file that carries the record of writers across a reboot.
//!
//! It is open only while it is read or written, so that its filesystem can be unmounted.

use crate::proto::record::{
    self,
    stored::{self, Content, SLOT_LEN},
    Writer,
};
use base::prelude::*;
use block::fs::{File, Purpose, Status};

pub(crate) type Record = record::Record<KVVec<Option<Writer>>>;

/// A place in the file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot(u64);

impl Slot {
    fn offset(self) -> u64 {
        self.0 * SLOT_LEN as u64
    }
}

pub(crate) struct ClaimsFile {
    path: CString,
    buffer: KVec<u8>,
    len: u64,
    free: KVVec<Slot>,
    damaged: KVVec<Slot>,
    /// Those of them that look sound, and could pass for part of a later record of their device.
    disowned: KVVec<Slot>,
    /// The latest attempt to write has failed.
    pub(crate) failing: bool,
}

impl ClaimsFile {
    /// Returns `None` if the directory of `path` does not exist.
    pub(crate) fn at(path: &[u8]) -> Result<Option<Self>> {
        let path = core::str::from_utf8(path.trim_ascii()).map_err(|_| EINVAL)?;
        let (directory, _) =
            (path.rsplit_once('/').filter(|_| path.starts_with('/'))).ok_or(EINVAL)?;
        match Status::of(&CString::try_from_fmt(fmt!("{directory}/"))?) {
            Err(ENOENT) => return Ok(None),
            status => status?,
        };
        Ok(Some(Self {
            path: CString::try_from_fmt(fmt!("{path}"))?,
            buffer: KVec::from_elem(0, SLOT_LEN, GFP_KERNEL)?,
            len: 0,
            free: KVVec::new(),
            damaged: KVVec::new(),
            disowned: KVVec::new(),
            failing: false,
        }))
    }

    /// Reads each slot that is in use into `record`, and calls `found` with it, and with whether
    /// it has sequels.
    ///
    /// If that has seen the device before, it returns the other slot: neither can be believed.
    pub(crate) fn load(
        &mut self,
        record: &mut Record,
        mut found: impl FnMut(Slot, Content, &Record, bool) -> Result<Option<Slot>>,
    ) -> Result {
        let file = match File::open(&self.path, Purpose::Read) {
            Err(ENOENT) => return Ok(()),
            file => file?,
        };
        loop {
            let slot = Slot(self.len);
            let bytes = file.read_at(slot.offset(), &mut self.buffer)?;
            if bytes.is_empty() {
                return Ok(());
            }
            match stored::decode(bytes, record) {
                Ok(Content::Free) => self.free.push(slot, GFP_KERNEL)?,
                Ok(content) => {
                    if let Some(twin) = found(slot, content, record, stored::is_continued(bytes))? {
                        self.disown(slot)?;
                        self.disown(twin)?;
                    }
                }
                Err(stored::Damaged) => self.damaged.push(slot, GFP_KERNEL)?,
            }
            self.len += 1;
        }
    }

    /// `slot` is a sequel of no record, or one of two records of a device.
    pub(crate) fn disown(&mut self, slot: Slot) -> Result {
        self.disowned.push(slot, GFP_KERNEL)?;
        Ok(self.damaged.push(slot, GFP_KERNEL)?)
    }

    pub(crate) fn is_damaged(&self) -> bool {
        !self.damaged.is_empty()
    }

    /// Opens the file for one round of writes. If it is gone, calls `lost` and makes it anew.
    pub(crate) fn begin(&mut self, lost: impl FnOnce()) -> Result<File> {
        match File::open(&self.path, Purpose::Write) {
            Err(ENOENT) => lost(),
            file => return file.and_then(|file| self.spoil_disowned(file)),
        }
        self.disowned.clear();
        let file = File::open(&self.path, Purpose::Create)?;
        for slot in (0..self.len).map(Slot) {
            self.erase(&file, slot)?;
        }
        Ok(file)
    }

    /// Makes those slots look as damaged as they count.
    fn spoil_disowned(&mut self, file: File) -> Result<File> {
        if !self.disowned.is_empty() {
            self.buffer.fill(0);
            (self.disowned.iter())
                .try_for_each(|slot| file.write_at(slot.offset(), &self.buffer))?;
            file.sync()?;
            self.disowned.clear();
        }
        Ok(file)
    }

    pub(crate) fn erase(&mut self, file: &File, slot: Slot) -> Result {
        stored::encode_free(&mut self.buffer).map_err(|_| EINVAL)?;
        file.write_at(slot.offset(), &self.buffer)
    }

    /// Writes each part of `record` to its slot.
    pub(crate) fn write(&mut self, file: &File, slots: &[Slot], record: &Record) -> Result {
        for (part, slot) in slots.iter().enumerate().rev() {
            // A new writer must never be found beside those whom it has evicted.
            if part == 0 && slots.len() > 1 {
                file.sync()?;
            }
            stored::encode(record, part, &mut self.buffer).map_err(|_| EINVAL)?;
            file.write_at(slot.offset(), &self.buffer)?;
        }
        Ok(())
    }

    /// The slot for the next new record or sequel. It stays the same until [`Self::take`], so that
    /// a write that fails leaves no hole.
    pub(crate) fn vacancy(&self) -> Slot {
        self.free.last().copied().unwrap_or(Slot(self.len))
    }

    /// The vacancy has been filled.
    pub(crate) fn take(&mut self) {
        if self.free.pop().is_none() {
            self.len += 1;
        }
    }

    /// Turns the damaged slots into free ones.
    pub(crate) fn drop_damaged(&mut self, file: &File) -> Result {
        self.free.reserve(self.damaged.len(), GFP_KERNEL)?;
        for slot in (0..self.len).map(Slot) {
            if self.damaged.contains(&slot) {
                self.erase(file, slot)?;
            }
        }
        file.sync()?;
        self.free.extend_from_slice(&self.damaged, GFP_KERNEL)?;
        self.damaged.clear();
        Ok(())
    }
}
