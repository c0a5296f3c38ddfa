// SPDX-License-Identifier: GPL-2.0

//! Memory that is set aside for the threads that writeback waits for.
//!
//! Such a thread cannot wait for reclaim, since all that is left to reclaim may be waiting for it.
//! Nor can it use a pool, since most of what it needs is allocated by the RDMA core and the
//! adapter's driver. So the reserve is a shrinker that only those threads can shrink: it goes back
//! to the page allocator a portion at a time, at the moment when one of them finds no memory.
//!
//! Programs that are short of memory take every page as soon as it is free, among them those of a
//! connection that has ended. So the reserve has to reclaim for itself while writeback goes on.

use core::ptr::{self, NonNull};

use kernel::{
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

use crate::{sys, thread, time::now_ms};

/// The order of a large block: 256 KiB, the most that a connection needs in one piece.
const LARGE: u32 = 18usize.saturating_sub(PAGE_SHIFT) as u32;
/// The pages that are given back at a time.
const PORTION: usize = 2 << LARGE;
/// How often a reserve that is short looks for pages that writeback has cleaned, and for how long.
const RECLAIM_EVERY_MS: u64 = 10;
/// When a caller that found another at that work looks again.
const STAND_BY_MS: u64 = 100;
/// How often a reserve that is whole tries to trade its small blocks for large ones.
const TRADE_EVERY_MS: u64 = 100;
/// How long pages that were given back are left for whoever needs them.
const SPARE_MS: u64 = 50;
/// An allocation with these flags gives up early, and has no claim on any reserve.
const MODEST: sys::gfp_t = sys::RUST_GFP_NORETRY | sys::RUST_GFP_NOMEMALLOC;

/// Pages that nobody uses.
///
/// # Invariants
///
/// `address` is from `__get_free_pages` with `ORDER`.
struct Block<const ORDER: u32> {
    address: c_ulong,
}

impl<const ORDER: u32> Block<ORDER> {
    /// Never starts the OOM killer, and sleeps only if it may `reclaim`.
    fn new(reclaim: bool) -> Option<Self> {
        let effort = match reclaim {
            true => sys::GFP_KERNEL,
            false => sys::GFP_NOWAIT,
        };
        let gfp = effort | MODEST | sys::__GFP_NOWARN;
        // SAFETY: It has no requirement but that the caller may sleep if it may reclaim.
        let address = unsafe { sys::get_free_pages(gfp, ORDER) };
        // INVARIANT: It was just allocated.
        (address != 0).then(|| Self { address })
    }
}

impl<const ORDER: u32> Drop for Block<ORDER> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { sys::free_pages(self.address, ORDER) };
    }
}

struct Blocks {
    /// How many pages it should have; a multiple of a large block.
    target: usize,
    large: KVVec<Block<LARGE>>,
    /// These stand in for large blocks until some can be had.
    small: KVVec<Block<0>>,
    /// Until then somebody needs the pages that were given back.
    spared_until: u64,
    /// Until then one caller is reclaiming for it, or has just done so.
    tended_until: u64,
    /// Until then it looks for free pages only if it is short.
    traded_until: u64,
}

impl Blocks {
    fn pages(&self) -> usize {
        (self.large.len() << LARGE) + self.small.len()
    }

    fn is_short(&self) -> bool {
        self.pages() < self.target
    }

    /// Takes what it can get, up to `pages` in all.
    fn fill(&mut self, pages: usize, reclaim: bool) {
        while self.large.len() << LARGE < pages
            && Block::new(reclaim).is_some_and(|new| self.large.push_within_capacity(new).is_ok())
        {
            (self.small).truncate(pages.saturating_sub(self.large.len() << LARGE));
        }
        while self.pages() < pages
            && Block::new(reclaim).is_some_and(|new| self.small.push_within_capacity(new).is_ok())
        {
        }
    }

    /// Takes what is missing as far as that is free, but leaves a portion of what it finds.
    fn take_free(&mut self) {
        let before = self.pages();
        if self.large.len() << LARGE < self.target {
            self.fill(self.target + PORTION, false);
            let gained = self.pages().saturating_sub(before);
            self.release(gained.min(PORTION));
        }
    }

    /// Whether it is short, and may take the last free page.
    fn is_hungry(&self) -> bool {
        self.is_short() && now_ms() >= self.spared_until
    }

    /// Gives back a portion that somebody is about to need.
    fn lend(&mut self) {
        self.release(PORTION);
        self.spared_until = now_ms() + SPARE_MS;
    }

    /// Gives back at least that many `pages` if it has them, small ones first.
    fn release(&mut self, pages: usize) {
        let keep = self.pages().saturating_sub(pages);
        (self.small).truncate(keep.saturating_sub(self.large.len() << LARGE));
        self.large.truncate(keep >> LARGE);
    }
}

/// Memory that a [`Thread`](thread::Thread) gets, inside [`without_io`](thread::without_io), when
/// it would otherwise have to wait for reclaim. Its calls sleep, and so does dropping it.
///
/// # Invariants
///
/// `shrinker` is registered, and its private data is `blocks`.
pub struct Reserve {
    shrinker: NonNull<sys::shrinker>,
    /// Nothing that can enter reclaim is done under this lock.
    blocks: Pin<KBox<Mutex<Blocks>>>,
}

// SAFETY: Any task may free a shrinker.
unsafe impl Send for Reserve {}
// SAFETY: A shared reference reaches only the blocks, which have a lock.
unsafe impl Sync for Reserve {}

impl Reserve {
    /// Sets about `bytes` aside, or as much of that as there is for now.
    pub fn new(bytes: usize) -> Result<Arc<Self>> {
        let target = (bytes / PAGE_SIZE) >> LARGE << LARGE;
        let mut blocks = Blocks {
            target,
            large: KVVec::with_capacity((target + PORTION) >> LARGE, GFP_KERNEL)?,
            small: KVVec::with_capacity(target + PORTION, GFP_KERNEL)?,
            spared_until: 0,
            tended_until: 0,
            traded_until: 0,
        };
        blocks.fill(target, true);
        let blocks = KBox::pin_init(new_mutex!(blocks), GFP_KERNEL)?;
        let data = ptr::from_ref::<Mutex<Blocks>>(&blocks).cast_mut().cast();
        // SAFETY: The format takes no argument.
        let raw = unsafe { sys::shrinker_alloc(0, c"rdma-rust-reserve".as_char_ptr()) };
        let shrinker = NonNull::new(raw).ok_or(ENOMEM)?;
        // SAFETY: Nobody else knows the shrinker until it is registered. The callbacks get the
        // private data that they expect, and `drop` frees the shrinker before it.
        unsafe {
            (*raw).count_objects = Some(count);
            (*raw).scan_objects = Some(scan);
            (*raw).private_data = data;
            (*raw).seeks = 0;
            (*raw).batch = 1;
            sys::shrinker_register(raw);
        }
        // INVARIANT: It was just registered.
        Ok(Arc::new(Self { shrinker, blocks }, GFP_KERNEL)?)
    }

    /// Takes back what is missing, from free pages and those that can be reclaimed without I/O.
    ///
    /// If it is still short, returns the milliseconds until the next call.
    pub fn refill(&self) -> Option<u64> {
        let (mut blocks, now) = (self.blocks.lock(), now_ms());
        if blocks.is_short() || now >= blocks.traded_until {
            blocks.traded_until = now + TRADE_EVERY_MS;
            blocks.take_free();
        }
        if !blocks.is_short() {
            return None;
        }
        if now < blocks.tended_until {
            return Some(STAND_BY_MS);
        }
        blocks.tended_until = u64::MAX;
        drop(blocks);
        while self.blocks.lock().is_hungry() && now_ms() < now + RECLAIM_EVERY_MS {
            let Some(new) = thread::without_io(|| Block::new(true)) else {
                break;
            };
            if self.blocks.lock().small.push_within_capacity(new).is_err() {
                break;
            }
        }
        let mut blocks = self.blocks.lock();
        blocks.tended_until = now_ms() + RECLAIM_EVERY_MS / 2;
        blocks.is_short().then_some(RECLAIM_EVERY_MS)
    }

    /// Sees to it that a portion is free, for work that others do on the caller's behalf.
    pub fn make_room(&self) {
        let mut blocks = self.blocks.lock();
        // What it frees first may only make up for a watermark that has risen. A portion is there
        // for others once it could take one itself.
        loop {
            let before = blocks.pages().min(blocks.target);
            blocks.fill(before + PORTION, false);
            if blocks.pages() >= before + PORTION || before == 0 {
                return blocks.lend();
            }
            let gained = blocks.pages().saturating_sub(before);
            blocks.release(gained + PORTION);
        }
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. This waits for callbacks that are running.
        unsafe { sys::shrinker_free(self.shrinker.as_ptr()) };
    }
}

/// # Safety
///
/// Only reclaim may call this.
unsafe extern "C" fn count(_: *mut sys::shrinker, control: *mut sys::shrink_control) -> c_ulong {
    // SAFETY: `control` is valid during the call.
    let gfp = unsafe { (*control).gfp_mask };
    let entitled = gfp & sys::RUST_GFP_IO == 0 && gfp & MODEST != MODEST && thread::is_ours();
    // Reclaim scans half of the objects of a shrinker without seeks, whatever its priority.
    2 * c_ulong::from(entitled)
}

/// # Safety
///
/// Only reclaim may call this, for the shrinker of a [`Reserve`].
unsafe extern "C" fn scan(shrinker: *mut sys::shrinker, _: *mut sys::shrink_control) -> c_ulong {
    // SAFETY: By the invariant of `Reserve`, which outlives the call.
    let mut blocks = unsafe { &*(*shrinker).private_data.cast::<Mutex<Blocks>>() }.lock();
    let before = blocks.pages();
    // There is no telling whether the caller needs a large block.
    blocks.large.pop();
    blocks.lend();
    let freed = before - blocks.pages();
    // SAFETY: It only adds to a counter of the current task.
    unsafe { sys::mm_account_reclaimed_pages(freed) };
    c_ulong::from(freed != 0)
}
