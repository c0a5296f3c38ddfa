// SPDX-License-Identifier: GPL-2.0

//! The pages in which all disks keep copies of their writes. Taking and freeing needs no lock.

use crate::{params, proto::io::SECTOR_SIZE};
use base::{
    pages::{total_bytes, Pages},
    payload::Payload,
    prelude::*,
};
use core::ops::{Range, RangeInclusive};

/// The pool takes at most one part in this many of the host's memory.
const PARTS_OF_MEMORY: u64 = 16;
/// With a third of the pool in use, one write in 24 is wrongly taken to overlap a copy.
const MARKS_PER_PAGE: usize = 8;

const PAGE_SECTORS: u64 = PAGE_SIZE as u64 / SECTOR_SIZE as u64;

/// Follows the last page of a list.
pub(crate) const END: u32 = u32::MAX;

/// Holds a write, or a part of one.
pub(crate) struct Page {
    pub(crate) data: Arc<Pages>,
    /// The next in whichever list it is in.
    pub(crate) next: Atomic<u32>,
    /// That of its write, once that is acknowledged.
    pub(crate) ticket: Atomic<u64>,
    sector: Atomic<u64>,
    sectors: Atomic<u32>,
}

impl Page {
    /// Where on its disk it belongs.
    pub(crate) fn place(&self) -> Range<u64> {
        let start = self.sector.load(Relaxed);
        start..start.saturating_add(self.sectors.load(Relaxed).into())
    }
}

/// Some pages, of which each leads to the next. Whoever has it owns them.
#[derive(Clone, Copy)]
pub(crate) struct Chain {
    pub(crate) first: u32,
    pub(crate) last: u32,
    pub(crate) len: u32,
}

pub(crate) struct Pool {
    pages: KVVec<Page>,
    /// The first free page. The upper half counts changes, so that a list is never taken for the
    /// same because it begins with the same page again.
    free: Atomic<u64>,
    /// No more than are in that list.
    left: Atomic<u32>,
    /// Counts the pages by a hash of their disk and place.
    marks: KVVec<Atomic<u32>>,
}

impl Pool {
    fn new(len: u32) -> Result<Self> {
        let mut pages = KVVec::with_capacity(len as usize, GFP_KERNEL)?;
        for next in 1..=len {
            pages.push_within_capacity(Page {
                data: Pages::new(PAGE_SIZE)?,
                next: Atomic::new(if next < len { next } else { END }),
                ticket: Atomic::new(0),
                sector: Atomic::new(0),
                sectors: Atomic::new(0),
            })?;
        }
        let count = (len as usize * MARKS_PER_PAGE).next_power_of_two();
        let mut marks = KVVec::with_capacity(count, GFP_KERNEL)?;
        (0..count).try_for_each(|_| marks.push_within_capacity(Atomic::new(0)))?;
        Ok(Self {
            pages,
            free: Atomic::new(0),
            left: Atomic::new(len),
            marks,
        })
    }

    #[inline]
    pub(crate) fn page(&self, index: u32) -> Option<&Page> {
        self.pages.get(index as usize)
    }

    #[inline]
    pub(crate) fn after(&self, index: u32) -> u32 {
        self.page(index).map_or(END, |page| page.next.load(Relaxed))
    }

    /// Makes `next` follow the page `index`, if that is one.
    #[inline]
    pub(crate) fn link(&self, index: u32, next: u32) {
        if let Some(page) = self.page(index) {
            page.next.store(next, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn pages_of(&self, chain: Chain) -> impl Iterator<Item = &Page> {
        let next = |page: &&Page| self.page(page.next.load(Relaxed));
        core::iter::successors(self.page(chain.first), next).take(chain.len as usize)
    }

    #[inline]
    pub(crate) fn left(&self) -> u32 {
        self.left.load(Relaxed)
    }

    /// Takes the pages for a write to `place` of the disk with the number `disk`.
    #[inline]
    pub(crate) fn reserve(&self, disk: u32, mut place: Range<u64>) -> Option<Chain> {
        let len = place.end.checked_sub(place.start)?.div_ceil(PAGE_SECTORS);
        let chain = self.take(u32::try_from(len).ok().filter(|len| *len != 0)?)?;
        for page in self.pages_of(chain) {
            let sectors = PAGE_SECTORS.min(place.end - place.start);
            page.sector.store(place.start, Relaxed);
            page.sectors.store(sectors as u32, Relaxed);
            place.start += sectors;
            self.marks(disk, page.place())
                .for_each(|mark| mark.add(1, Relaxed));
        }
        Some(chain)
    }

    #[inline]
    fn take(&self, len: u32) -> Option<Chain> {
        let mut left = self.left();
        while let Err(now) = self.left.cmpxchg(left, left.checked_sub(len)?, Acquire) {
            left = now;
        }
        loop {
            let head = self.free.load(Acquire);
            let first = head as u32;
            // If another has taken some of these meanwhile, the head has changed.
            let last = (1..len).fold(first, |index, _| self.after(index));
            if self.replace_head(head, self.after(last)) {
                return Some(Chain { first, last, len });
            }
        }
    }

    #[inline]
    fn replace_head(&self, head: u64, first: u32) -> bool {
        let new = ((head >> 32).wrapping_add(1) << 32) | u64::from(first);
        self.free.cmpxchg(head, new, Full).is_ok()
    }

    #[inline]
    pub(crate) fn fill(&self, chain: Chain, from: &Payload) -> Result {
        from.copy_across(self.pages_of(chain).map(|page| &*page.data))
    }

    /// Frees pages that were reserved for `disk`.
    pub(crate) fn release(&self, disk: u32, chain: Chain) {
        for page in self.pages_of(chain) {
            for mark in self.marks(disk, page.place()) {
                mark.fetch_sub(1, Relaxed);
            }
        }
        loop {
            let head = self.free.load(Relaxed);
            self.link(chain.last, head as u32);
            if self.replace_head(head, chain.first) {
                break;
            }
        }
        self.left.fetch_add(chain.len, Release);
    }

    /// False only if no page is reserved for any of `place`.
    #[inline]
    pub(crate) fn may_have(&self, disk: u32, place: Range<u64>) -> bool {
        self.marks(disk, place).any(|mark| mark.load(Relaxed) != 0)
    }

    #[inline]
    fn marks(&self, disk: u32, place: Range<u64>) -> impl Iterator<Item = &Atomic<u32>> {
        // Blocks that follow each other share a cache line, and disks begin far apart.
        let start = u64::from(disk.wrapping_mul(0x9e37_79b9));
        let mask = self.marks.len().wrapping_sub(1);
        blocks(place).filter_map(move |block| self.marks.get((start + block) as usize & mask))
    }
}

#[inline]
fn blocks(place: Range<u64>) -> RangeInclusive<u64> {
    place.start / PAGE_SECTORS..=place.end.saturating_sub(1) / PAGE_SECTORS
}

/// The pool, from when a disk first needs it until the module is unloaded.
#[pin_data]
pub(crate) struct LazyPool {
    pool: SetOnce<Pool>,
    #[pin]
    making: Mutex<()>,
}

impl LazyPool {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            pool: SetOnce::new(),
            making <- new_mutex!(()),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&Pool> {
        self.pool.as_ref()
    }

    /// Makes it if need be, and returns whether there is one. Sleeps.
    pub(crate) fn ensure(&self) -> bool {
        let _making = self.making.lock();
        let bytes = u64::from(params::copy_pool_kb.get()) * 1024;
        let len = bytes.min(total_bytes() / PARTS_OF_MEMORY) / PAGE_SIZE as u64;
        if self.get().is_none() && len != 0 {
            match Pool::new(len as u32) {
                Ok(pool) => _ = self.pool.populate(pool),
                Err(_) => base::warn_limited!("no memory for copies, writes go through\n"),
            }
        }
        self.get().is_some()
    }
}
