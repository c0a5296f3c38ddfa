// SPDX-License-Identifier: GPL-2.0

//! A session's request ids. Whoever holds one may use the server's chunk of that number.
//!
//! A request that needs its chunk takes the lowest free id among those that have one on every path.
//! Others take the highest. So a server that is short of memory only lowers the queue depth.

use crate::{
    events::Notifier,
    request::{Limits, Refusal, Share},
};
use base::{payload::Payload, prelude::*, sync::raise, time::coarse_ms};
use core::num::{NonZeroU32, NonZeroUsize};
use rtrs::proto::mailbox::FIRST_CHUNKS;

const BITS: usize = usize::BITS as usize;

/// A bitmap of ids in use, without a lock.
#[pin_data]
pub(crate) struct Permits {
    pub(crate) limits: Limits,
    notifier: Notifier,
    words: KVec<Atomic<usize>>,
    /// For each id, the number of its [`Share`] above the low 32 bits of when it was taken; or zero.
    holders: KVVec<Atomic<u64>>,
    /// The ids below this have a chunk on every path that is up.
    chunks: Atomic<usize>,
    /// How many chunks each path should ask for.
    pub(crate) chunks_wanted: Atomic<u64>,
    /// When a request last needed more than the first ones, by [`coarse_ms`].
    pub(crate) needed_at: Atomic<u64>,
    /// A submitter was turned away, and waits to hear of room.
    starved: Atomic<bool>,
    /// A sleeper waits. Submitters stand back, or a saturated session would never serve it.
    reserved: Atomic<bool>,
    #[pin]
    sleeper: Mutex<()>,
    #[pin]
    released: Bell,
}

impl Permits {
    pub(crate) fn new(limits: Limits, notifier: Notifier) -> Result<Arc<Self>> {
        let (count, mut words, mut holders) = (limits.queue_depth, KVec::new(), KVVec::new());
        holders.reserve(count, GFP_KERNEL)?;
        for id in 0..count {
            holders.push(Atomic::new(0), GFP_KERNEL)?;
            if id % BITS == 0 {
                words.push(Atomic::new(0), GFP_KERNEL)?;
            }
        }
        let permits = pin_init!(Self {
            limits,
            notifier,
            words,
            holders,
            chunks: Atomic::new(count),
            chunks_wanted: Atomic::new(0),
            needed_at: Atomic::new(0),
            starved: Atomic::new(false),
            reserved: Atomic::new(false),
            sleeper <- new_mutex!(()),
            released <- Bell::new(),
        });
        Arc::pin_init(permits, GFP_KERNEL)
    }

    /// Takes the lowest or the highest free id below `end`, if more than `spare` are free there.
    #[inline(always)]
    fn find(&self, end: usize, lowest: bool, spare: usize) -> Result<usize, Refusal> {
        let words = self.words.get(..end.div_ceil(BITS));
        let words = words.ok_or(Refusal::Invalid)?;
        // The last word may have bits that are not below `end`.
        let (last, tail) = (words.len().wrapping_sub(1), end.wrapping_neg() % BITS);
        let free_in = |index: usize, used: usize| match index == last {
            true => !used & (usize::MAX >> tail),
            false => !used,
        };
        loop {
            let look = |(index, word): (usize, &'_ Atomic<usize>)| {
                let used = word.load(Relaxed);
                Some((index, used, NonZeroUsize::new(free_in(index, used))?))
            };
            let mut all = words.iter().enumerate();
            let found = match lowest {
                true => all.find_map(look),
                false => all.by_ref().rev().find_map(look),
            };
            let (index, used, free) = found.ok_or(Refusal::Busy)?;
            if spare != 0 {
                let mut count = free.get().count_ones() as usize;
                while count <= spare {
                    let (index, word) = all.next().ok_or(Refusal::OverShare)?;
                    count += free_in(index, word.load(Relaxed)).count_ones() as usize;
                }
            }
            let bit = match lowest {
                true => free.trailing_zeros(),
                false => free.ilog2(),
            };
            let word = words.get(index).ok_or(Refusal::Invalid)?;
            if word.cmpxchg(used, used | 1 << bit, Full).is_ok() {
                return Ok(index * BITS + bit as usize);
            }
        }
    }

    /// Takes an id. After [`Refusal::Busy`], the user will hear of room.
    ///
    /// `ask` is called if the paths' owners should look at `chunks_wanted`.
    #[inline]
    pub(crate) fn try_take(
        &self,
        share: Share,
        needs_chunk: bool,
        ask: impl FnOnce(),
    ) -> Result<u16, Refusal> {
        let chunks = self.chunks.load(Relaxed);
        let end = if needs_chunk {
            chunks
        } else {
            self.limits.queue_depth
        };
        let attempt = || {
            let mut spare = share.in_flight.min(end.div_ceil(8));
            if self.reserved.load(Relaxed) {
                // Leaves all that could serve the sleeper.
                spare = spare.max(if needs_chunk { end } else { chunks });
            }
            self.find(end, needs_chunk, spare)
        };
        let mut taken = attempt();
        if taken == Err(Refusal::Busy) {
            self.starve();
            taken = attempt();
        }
        let now = coarse_ms();
        if needs_chunk && !taken.is_ok_and(|id| id < FIRST_CHUNKS / 4 * 3) {
            self.note_demand(now, chunks, !taken.is_ok_and(|id| id < chunks / 4 * 3), ask);
        }
        let id = taken?;
        if let Some(holder) = self.holders.get(id) {
            holder.store(
                u64::from(share.number.get()) << 32 | u64::from(now as u32),
                Relaxed,
            );
        }
        Ok(id as u16)
    }

    /// More than the first chunks are needed. If they are `scarce`, asks for twice as many.
    fn note_demand(&self, now: u64, chunks: usize, scarce: bool, ask: impl FnOnce()) {
        if self.needed_at.load(Relaxed) != now {
            self.needed_at.store(now, Relaxed);
        }
        if scarce && chunks < self.limits.queue_depth && self.want_chunk(chunks) {
            ask();
        }
    }

    /// Returns whether the paths' owners have not been asked for chunk `id` yet.
    pub(crate) fn want_chunk(&self, id: usize) -> bool {
        let wanted = (id + 1).next_power_of_two().min(self.limits.queue_depth);
        self.needed_at.store(coarse_ms(), Relaxed);
        raise(&self.chunks_wanted, wanted as u64)
    }

    /// Every path that is up has that many `chunks`.
    pub(crate) fn set_chunks(&self, chunks: usize) {
        if self.chunks.xchg(chunks, Full) < chunks {
            self.announce_room();
        }
    }

    /// Makes the next [`Permits::release`] announce room.
    pub(crate) fn starve(&self) {
        self.starved.xchg(true, Full);
    }

    /// Sleeps for an id with a chunk, which belongs to no share. `ask` is as for `try_take`.
    pub(crate) fn take(&self, ask: impl Fn()) -> Result<u16> {
        let turn = self.sleeper.lock();
        let taken = loop {
            let chunks = self.chunks.load(Relaxed);
            if let Ok(id) = self.find(chunks, true, 0) {
                break Ok(id as u16);
            }
            self.note_demand(coarse_ms(), chunks, true, &ask);
            if self.reserved.xchg(true, Full) {
                if let Err(error) = self.released.wait_killable(None) {
                    break Err(error);
                }
            }
        };
        self.reserved.xchg(false, Full);
        drop(turn);
        taken
    }

    /// Ends a request that is on no path any more. No lock may be held.
    #[inline]
    pub(crate) fn finish(&self, id: u16, payload: Payload, result: Result) {
        self.release(id);
        payload.complete(result);
    }

    #[inline(always)]
    pub(crate) fn release(&self, id: u16) {
        let id = usize::from(id);
        if let Some((word, holder)) = self.words.get(id / BITS).zip(self.holders.get(id)) {
            holder.store(0, Relaxed);
            // The bit is set, so this clears it.
            word.fetch_sub(1 << (id % BITS), Full);
        }
        self.announce_room();
    }

    /// Wakes the sleeper, and tells a submitter who has been turned away since the last call.
    #[inline]
    fn announce_room(&self) {
        if self.reserved.load(Relaxed) {
            self.released.ring();
        }
        if self.starved.load(Relaxed) && self.starved.xchg(false, Full) {
            self.notifier.read(|events| events.map(|e| e.room()));
        }
    }

    /// If `id` belongs to the share with that `number`, for how many milliseconds it has.
    pub(crate) fn age(&self, id: u16, number: NonZeroU32) -> Option<u32> {
        let holder = self.holders.get(usize::from(id))?.load(Acquire);
        let age = || (coarse_ms() as u32).wrapping_sub(holder as u32);
        (holder >> 32 == number.get().into()).then(age)
    }

    /// The ids that are in use.
    pub(crate) fn in_use(&self) -> impl Iterator<Item = u16> + '_ {
        self.words.iter().enumerate().flat_map(|(index, word)| {
            let rest = |used: &usize| Some(used & used.wrapping_sub(1));
            let all = core::iter::successors(Some(word.load(Relaxed)), rest);
            (all.take_while(|used| *used != 0))
                .map(move |used| (index * BITS + used.trailing_zeros() as usize) as u16)
        })
    }
}
