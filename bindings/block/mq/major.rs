// SPDX-License-Identifier: GPL-2.0

//! A driver's major number, and the numbers of its disks.

use kernel::{
    error::to_result,
    id_pool::IdPool,
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
};

use crate::sys;

/// The minor numbers that each disk has, for itself and its partitions.
pub(super) const MINORS: u32 = 64;
const MAX_DISKS: u32 = (1 << sys::MINORBITS) / MINORS;

/// The disk indices in use. It is no mutex, since a task that frees a node must not go to sleep
/// here: the module's exit would take that to mean that it has left.
type Indices = SpinLock<IdPool>;

/// A registered, dynamic major number. Its disks are called `<name><index>`.
pub struct Major {
    pub(super) number: c_int,
    pub(super) name: &'static CStr,
    pub(super) owner: &'static ThisModule,
    taken: Arc<Indices>,
}

impl Major {
    /// Registers `name`. Whoever opens one of its disks holds a reference on `owner`.
    pub fn register(name: &'static CStr, owner: &'static ThisModule) -> Result<Self> {
        let taken = IdPool::with_capacity(MAX_DISKS as usize, GFP_KERNEL)?;
        let taken = Arc::pin_init(new_spinlock!(taken), GFP_KERNEL)?;
        // SAFETY: `name` is a C string, which the call copies.
        let number = unsafe { sys::register_blkdev(name.as_char_ptr()) };
        to_result(number)?;
        Ok(Self {
            number,
            name,
            owner,
            taken,
        })
    }

    /// Takes the lowest free index.
    pub(super) fn take_index(&self) -> Result<Index> {
        let mut taken = self.taken.lock();
        Ok(Index {
            value: taken.find_unused_id(0).ok_or(ENOSPC)?.acquire() as u32,
            taken: self.taken.clone(),
        })
    }
}

impl Drop for Major {
    fn drop(&mut self) {
        // SAFETY: This pair was registered, and `name` is a C string.
        unsafe { sys::unregister_blkdev(self.number as c_uint, self.name.as_char_ptr()) };
    }
}

/// A disk's index, free again once this is dropped.
pub(super) struct Index {
    pub(super) value: u32,
    taken: Arc<Indices>,
}

impl Drop for Index {
    fn drop(&mut self) {
        self.taken.lock().release_id(self.value as usize);
    }
}
