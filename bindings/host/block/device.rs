// SPDX-License-Identifier: GPL-2.0

//! Open block devices, each a whole [`Storage`].

use crate::{storage::Storage, Limits};
use base::sysfs::{Dir, Link};
use core::ops::Deref;
use kernel::{prelude::*, sched};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(usize);

impl Number {
    pub fn look_up(path: &CStr) -> Result<Self> {
        Storage::at(path).map(|storage| Self(storage.number))
    }
}

pub struct BlockDevice {
    storage: &'static Storage,
    writable: bool,
}

// SAFETY: The storage is reached only after a `sched::point`, and so on the one thread of the run.
unsafe impl Send for BlockDevice {}
// SAFETY: Likewise.
unsafe impl Sync for BlockDevice {}

impl BlockDevice {
    pub fn open(path: &CStr, writable: bool) -> Result<Self> {
        kernel::alloc::attempt()?;
        match Storage::at(path)? {
            storage if writable && storage.read_only.get() => Err(EACCES),
            storage => Ok(Self { storage, writable }),
        }
    }

    fn storage(&self) -> &'static Storage {
        sched::point();
        self.storage
    }

    pub fn hold(&self) -> Result<Exclusive> {
        kernel::alloc::attempt()?;
        let (storage, writable) = (self.storage(), false);
        match storage.pulled.get() {
            true => Err(ENODEV),
            false => storage
                .hold()
                .map(|()| Exclusive(Self { storage, writable })),
        }
    }

    pub(crate) fn as_raw(&self) -> *mut Storage {
        core::ptr::from_ref(self.storage()).cast_mut()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn number(&self) -> Number {
        Number(self.storage().number)
    }

    pub fn name<'a>(&self, buffer: &'a mut [u8; 48]) -> &'a [u8] {
        crate::fs::fill(buffer, self.storage().model.name.as_bytes())
    }

    pub fn sectors(&self) -> u64 {
        self.storage().sectors() as u64
    }

    pub fn start(&self) -> u64 {
        0
    }

    /// As in Linux, the same number can come again in the next boot.
    pub fn sequence(&self) -> u64 {
        self.storage().number as u64 + 1
    }

    pub fn has_changed(&self) -> bool {
        false
    }

    pub fn is_present(&self) -> bool {
        !self.storage().pulled.get()
    }

    pub fn is_read_only(&self) -> bool {
        self.storage().read_only.get()
    }

    pub fn has_write_cache(&self) -> bool {
        self.storage().write_cache.get()
    }

    pub fn sectors_changed(&self) -> Option<u64> {
        Some(self.storage().boot.borrow().sectors_changed.get())
    }

    pub fn has_dirty_pages(&self) -> bool {
        self.storage().has_dirty_pages()
    }

    pub fn write_dirty_pages(&self) -> Result {
        sched::might_sleep();
        self.storage().write_dirty_pages();
        Ok(())
    }

    pub(crate) fn takes_nowait(&self) -> bool {
        self.storage().takes_nowait.get()
    }

    pub fn disk_attribute<'a>(&self, file: &str, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        kernel::alloc::attempt()?;
        let mut attributes = self.storage().model.attributes.iter();
        let (_, text) = attributes.find(|(name, _)| *name == file).ok_or(ENOENT)?;
        Ok(crate::fs::fill(buffer, text.as_bytes()))
    }

    pub fn partition_uuid(&self) -> &[u8] {
        &[]
    }

    pub(crate) fn logical_block_size(&self) -> u32 {
        self.storage().model.block_size
    }

    pub fn limits(&self) -> Limits {
        let (model, write_cache) = (&self.storage().model, self.has_write_cache());
        Limits {
            logical_block_size: self.logical_block_size(),
            physical_block_size: 4096,
            max_hw_sectors: 2048,
            max_segments: 128,
            max_write_zeroes_sectors: 2048,
            max_secure_erase_sectors: 0,
            max_discard_sectors: 2048,
            discard_granularity: model.block_size,
            discard_alignment: 0,
            write_cache,
            fua: write_cache && model.fua,
        }
    }

    pub fn link_from(&self, parent: &Dir, name: &[u8]) -> Result<Link> {
        parent.link_to(name, format!("/sys/block/{}", self.storage().model.name))
    }
}

pub struct Exclusive(BlockDevice);

impl Deref for Exclusive {
    type Target = BlockDevice;

    fn deref(&self) -> &BlockDevice {
        &self.0
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        sched::might_sleep();
        self.storage().let_go();
    }
}
