// SPDX-License-Identifier: GPL-2.0

//! From a device id to its device, without a lock.

use base::prelude::*;

const CHUNK_LEN: usize = 256;
const CHUNKS: usize = 128;
/// Every id is below this.
pub(crate) const IDS: usize = CHUNKS * CHUNK_LEN;

/// A sparse array whose entries are each replaced on their own, so no change copies the others.
pub(crate) struct Table<T>(KVec<SetOnce<KVec<Rcu<T>>>>);

impl<T: Send + Sync> Table<T> {
    pub(crate) fn new() -> Result<Self> {
        filled(CHUNKS, SetOnce::new).map(Self)
    }

    #[inline]
    pub(crate) fn get(&self, id: u32) -> Option<&Rcu<T>> {
        let id = id as usize;
        let chunk = self.0.get(id / CHUNK_LEN)?.as_ref()?;
        chunk.get(id % CHUNK_LEN)
    }

    /// Like [`Self::get`], but makes room. `ENOSPC` if the id is beyond the table.
    pub(crate) fn get_or_grow(&self, id: u32) -> Result<&Rcu<T>> {
        let chunk = self.0.get(id as usize / CHUNK_LEN).ok_or(ENOSPC)?;
        if chunk.as_ref().is_none() {
            chunk.populate(filled(CHUNK_LEN, Rcu::new)?);
        }
        self.get(id).ok_or(ENOMEM)
    }
}

pub(crate) fn filled<T>(len: usize, make: fn() -> T) -> Result<KVec<T>> {
    let mut items = KVec::with_capacity(len, GFP_KERNEL)?;
    for _ in 0..len {
        items.push_within_capacity(make())?;
    }
    Ok(items)
}
