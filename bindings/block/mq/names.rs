// SPDX-License-Identifier: GPL-2.0

//! The names of a driver's disks.

use kernel::{
    id_pool::IdPool,
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
};

const MAX_DISKS: usize = 16 << 10;

/// The disk indices in use. It is no mutex, since a task that frees a node must not go to sleep
/// here: the module's exit would take that to mean that it has left.
type Indices = SpinLock<IdPool>;

/// Calls disks `<name><index>`. Their device numbers are `blkext`'s, which LVM knows.
pub struct DiskNames {
    pub(super) name: &'static CStr,
    pub(super) owner: &'static ThisModule,
    taken: Arc<Indices>,
}

impl DiskNames {
    /// Whoever opens one of its disks holds a reference on `owner`.
    pub fn new(name: &'static CStr, owner: &'static ThisModule) -> Result<Self> {
        let taken = IdPool::with_capacity(MAX_DISKS, GFP_KERNEL)?;
        let taken = Arc::pin_init(new_spinlock!(taken), GFP_KERNEL)?;
        Ok(Self { name, owner, taken })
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
