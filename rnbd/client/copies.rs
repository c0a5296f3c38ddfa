// SPDX-License-Identifier: GPL-2.0

//! One disk's copies, in the order in which their writes were acknowledged.

use crate::pool::{Chain, LazyPool, Pool, END};
use base::prelude::*;
use core::ops::Range;

/// The side on which any CPU adds them.
pub(crate) struct Copies {
    pub(crate) pool: Arc<LazyPool>,
    /// Tells the disk from others in the pool.
    disk: u32,
    /// The latest of those that are not yet in the [`Line`]. Each leads to the one before.
    fresh: Atomic<u32>,
}

impl Copies {
    pub(crate) fn new(pool: Arc<LazyPool>, disk: u32) -> Self {
        let fresh = Atomic::new(END);
        Self { pool, disk, fresh }
    }

    #[inline]
    pub(crate) fn reserve(&self, place: Range<u64>) -> Option<Chain> {
        self.pool.get()?.reserve(self.disk, place)
    }

    /// False only if there is no copy of any of `place`.
    #[inline]
    pub(crate) fn may_have(&self, place: Range<u64>) -> bool {
        (self.pool.get()).is_some_and(|pool| pool.may_have(self.disk, place))
    }

    pub(crate) fn release(&self, chain: Chain) {
        if let Some(pool) = self.pool.get() {
            pool.release(self.disk, chain);
        }
    }

    /// Keeps the copy of a write that has been acknowledged. It is fully ordered.
    #[inline]
    pub(crate) fn add(&self, chain: Chain, ticket: u64) {
        let Some(pool) = self.pool.get() else {
            return;
        };
        (pool.pages_of(chain)).for_each(|page| page.ticket.store(ticket, Relaxed));
        loop {
            let latest = self.fresh.load(Relaxed);
            pool.link(chain.last, latest);
            if self.fresh.cmpxchg(latest, chain.first, Full).is_ok() {
                return;
            }
        }
    }

    pub(crate) fn has_fresh(&self) -> bool {
        self.fresh.load(Relaxed) != END
    }
}

/// The side from which one task replays and frees them, oldest first.
///
/// Writes that end at the same moment may be in another order here than their tickets.
pub(crate) struct Line {
    pub(crate) first: u32,
    last: u32,
}

impl Line {
    pub(crate) const EMPTY: Self = Self {
        first: END,
        last: END,
    };

    /// Takes in the fresh ones, and frees from the front those with a ticket up to `needless`.
    pub(crate) fn sweep(&mut self, copies: &Copies, needless: u64) {
        let Some(pool) = copies.pool.get() else {
            return;
        };
        self.append(pool, copies.fresh.xchg(END, Acquire));

        let (first, mut last, mut len) = (self.first, END, 0);
        while (pool.page(self.first)).is_some_and(|page| page.ticket.load(Relaxed) <= needless) {
            (last, len) = (self.first, len + 1);
            self.first = pool.after(last);
        }
        if self.first == END {
            self.last = END;
        }
        if len != 0 {
            copies.release(Chain { first, last, len });
        }
    }

    fn append(&mut self, pool: &Pool, latest: u32) {
        let (mut reversed, mut index) = (END, latest);
        while index != END {
            let earlier = pool.after(index);
            pool.link(index, reversed);
            (reversed, index) = (index, earlier);
        }
        if reversed == END {
            return;
        }
        pool.link(self.last, reversed);
        if self.first == END {
            self.first = reversed;
        }
        self.last = latest;
    }
}
