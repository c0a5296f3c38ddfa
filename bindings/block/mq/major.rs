// SPDX-License-Identifier: GPL-2.0

//! A driver's major number, and the numbers of its disks.

use core::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Release},
};

use kernel::{error::to_result, prelude::*, sync::Arc};

use crate::sys;

/// The minor numbers that each disk has, for itself and its partitions.
pub(super) const MINORS: u32 = 64;
const MAX_DISKS: u32 = (1 << sys::MINORBITS) / MINORS;

/// One bit for each disk index, set while it is taken.
type Bitmap = KVec<AtomicU32>;

/// A registered, dynamic major number. Its disks are called `<name><index>`.
pub struct Major {
    pub(super) number: c_int,
    pub(super) name: &'static CStr,
    pub(super) owner: &'static ThisModule,
    taken: Arc<Bitmap>,
}

impl Major {
    /// Registers `name`. Whoever opens one of its disks holds a reference on `owner`.
    pub fn register(name: &'static CStr, owner: &'static ThisModule) -> Result<Self> {
        let mut taken = KVec::new();
        for _ in 0..MAX_DISKS / u32::BITS {
            taken.push(AtomicU32::new(0), GFP_KERNEL)?;
        }
        let taken = Arc::new(taken, GFP_KERNEL)?;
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
        let set_lowest_zero = |bits: u32| Some(bits | bits.checked_add(1)?);
        let mut words = self.taken.iter().zip((0..).step_by(u32::BITS as usize));
        let value = words.find_map(|(word, first): (_, u32)| {
            let before = word.fetch_update(Acquire, Acquire, set_lowest_zero).ok()?;
            Some(first + before.trailing_ones())
        });
        Ok(Index {
            value: value.ok_or(ENOSPC)?,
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
    taken: Arc<Bitmap>,
}

impl Drop for Index {
    fn drop(&mut self) {
        if let Some(word) = self.taken.get((self.value / u32::BITS) as usize) {
            word.fetch_and(!(1 << (self.value % u32::BITS)), Release);
        }
    }
}
