// SPDX-License-Identifier: GPL-2.0

//! Open block devices, each a whole [`Storage`] that is never pulled and has no page cache.

use crate::{storage::Storage, Limits};
use base::sysfs::{Dir, Link};
use core::ops::Deref;
use kernel::{prelude::*, sched};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(usize);

impl Number {
    pub fn look_up(path: &CStr) -> Result<Self> {
        sched::might_sleep();
        let path = path.to_string_lossy();
        let words = || path.split('/').filter(|word| !word.is_empty());
        let machine = sched::host().machine;
        let is_it = |s: &Storage| s.machine == machine && words().eq(["dev", &s.model.name]);
        Ok(Self(Storage::find(is_it).ok_or(ENOENT)?.number))
    }
}

pub struct BlockDevice {
    number: Number,
    writable: bool,
}

impl BlockDevice {
    pub fn open(path: &CStr, writable: bool) -> Result<Self> {
        kernel::alloc::attempt()?;
        Number::look_up(path).map(|number| Self { number, writable })
    }

    fn storage(&self) -> &'static Storage {
        sched::point();
        Storage::find(|storage| storage.number == self.number.0).expect("it is never pulled")
    }

    pub fn hold(&self) -> Result<Exclusive> {
        kernel::alloc::attempt()?;
        if self.storage().boot.borrow().held.replace(true) {
            return Err(EBUSY);
        }
        let (number, writable) = (self.number, false);
        Ok(Exclusive(Self { number, writable }))
    }

    pub(crate) fn as_raw(&self) -> *mut Storage {
        core::ptr::from_ref(self.storage()).cast_mut()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn number(&self) -> Number {
        self.number
    }

    pub fn name<'a>(&self, buffer: &'a mut [u8; 48]) -> &'a [u8] {
        crate::fs::fill(buffer, self.storage().model.name.as_bytes())
    }

    pub fn sectors(&self) -> u64 {
        self.storage().model.sectors as u64
    }

    pub fn start(&self) -> u64 {
        0
    }

    /// As in Linux, the same number can come again in the next boot.
    pub fn sequence(&self) -> u64 {
        self.number.0 as u64 + 1
    }

    pub fn has_changed(&self) -> bool {
        false
    }

    pub fn is_present(&self) -> bool {
        true
    }

    pub fn is_read_only(&self) -> bool {
        false
    }

    pub fn has_write_cache(&self) -> bool {
        self.storage().model.write_cache
    }

    pub fn sectors_changed(&self) -> Option<u64> {
        Some(self.storage().boot.borrow().sectors_changed.get())
    }

    pub fn has_dirty_pages(&self) -> bool {
        false
    }

    pub fn write_dirty_pages(&self) -> Result {
        Ok(())
    }

    pub fn flush(&self) -> Result {
        sched::might_sleep();
        self.storage().flush()
    }

    pub fn disk_attribute<'a>(&self, file: &str, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        kernel::alloc::attempt()?;
        let wwid = self.storage().model.wwid.as_ref();
        let text = wwid.filter(|_| file == "wwid").ok_or(ENOENT)?;
        Ok(crate::fs::fill(buffer, text.as_bytes()))
    }

    pub fn partition_uuid(&self) -> &[u8] {
        &[]
    }

    pub(crate) fn logical_block_size(&self) -> u32 {
        512
    }

    pub fn limits(&self) -> Limits {
        let model = &self.storage().model;
        Limits {
            logical_block_size: self.logical_block_size(),
            physical_block_size: 4096,
            max_hw_sectors: 2048,
            max_segments: 128,
            max_write_zeroes_sectors: 0,
            max_secure_erase_sectors: 0,
            max_discard_sectors: 0,
            discard_granularity: 0,
            discard_alignment: 0,
            write_cache: model.write_cache,
            fua: model.write_cache && model.fua,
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
        self.storage().boot.borrow().held.set(false);
    }
}
