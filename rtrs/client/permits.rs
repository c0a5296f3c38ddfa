// SPDX-License-Identifier: GPL-2.0

//! A session's request ids. Whoever holds one may use the server's chunk of that number.

use base::linux::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        new_mutex, Mutex,
    },
};
use base::sync::Bell;

const BITS: usize = usize::BITS as usize;

/// A bitmap of ids in use, without a lock.
#[pin_data]
pub(crate) struct Permits {
    words: KVec<Atomic<usize>>,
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
    pub(crate) fn new(count: usize) -> Result<Pin<KBox<Self>>> {
        let mut words = KVec::with_capacity(count.div_ceil(BITS), GFP_KERNEL)?;
        for first in (0..count).step_by(BITS) {
            let beyond = usize::MAX.checked_shl((count - first) as u32).unwrap_or(0);
            words.push(Atomic::new(beyond), GFP_KERNEL)?;
        }
        let permits = pin_init!(Self {
            words,
            starved: Atomic::new(false),
            reserved: Atomic::new(false),
            sleeper <- new_mutex!(()),
            released <- Bell::new(),
        });
        KBox::pin_init(permits, GFP_KERNEL)
    }

    /// Takes the lowest free id, which keeps the server's memory in use small and warm.
    #[inline]
    fn find(&self) -> Option<u16> {
        for (index, word) in self.words.iter().enumerate() {
            let mut used = word.load(Relaxed);
            while used != usize::MAX {
                let bit = used.trailing_ones() as usize;
                match word.cmpxchg(used, used | 1 << bit, Full) {
                    Ok(_) => return Some((index * BITS + bit) as u16),
                    Err(now) => used = now,
                }
            }
        }
        None
    }

    /// Takes an id. If there is none, a later [`Permits::release`] returns true.
    #[inline]
    pub(crate) fn try_take(&self) -> Option<u16> {
        let attempt = || (!self.reserved.load(Relaxed)).then(|| self.find())?;
        attempt().or_else(|| {
            self.starve();
            attempt()
        })
    }

    /// Makes the next [`Permits::release`] return true.
    pub(crate) fn starve(&self) {
        self.starved.xchg(true, Full);
    }

    /// Sleeps for an id. Afterwards, with or without one, submitters must be told of room.
    pub(crate) fn take(&self) -> Result<u16> {
        let _turn = self.sleeper.lock();
        self.reserved.xchg(true, Full);
        let taken = loop {
            if let Some(id) = self.find() {
                break Ok(id);
            }
            if let Err(error) = self.released.wait_interruptible(None) {
                break Err(error);
            }
        };
        self.reserved.xchg(false, Full);
        taken
    }

    /// Frees `id`. Returns whether submitters must be told of room.
    #[inline]
    pub(crate) fn release(&self, id: u16) -> bool {
        let id = usize::from(id);
        if let Some(word) = self.words.get(id / BITS) {
            // The bit is set, so this clears it.
            word.fetch_sub(1 << (id % BITS), Full);
        }
        if self.reserved.load(Relaxed) {
            self.released.ring();
        }
        self.end_starving()
    }

    /// Returns whether a submitter has been turned away since the last call.
    #[inline]
    pub(crate) fn end_starving(&self) -> bool {
        self.starved.load(Relaxed) && self.starved.xchg(false, Full)
    }
}
