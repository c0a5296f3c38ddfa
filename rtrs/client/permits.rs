// SPDX-License-Identifier: GPL-2.0

//! A session's request ids. Whoever holds one may use the server's chunk of that number.

use crate::{events::Notifier, request::Limits};
use base::{payload::Payload, prelude::*};

const BITS: usize = usize::BITS as usize;

/// A bitmap of ids in use, without a lock.
#[pin_data]
pub(crate) struct Permits {
    pub(crate) limits: Limits,
    notifier: Notifier,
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
    pub(crate) fn new(limits: Limits, notifier: Notifier) -> Result<Arc<Self>> {
        let count = limits.queue_depth;
        let mut words = KVec::with_capacity(count.div_ceil(BITS), GFP_KERNEL)?;
        for first in (0..count).step_by(BITS) {
            let beyond = usize::MAX.checked_shl((count - first) as u32).unwrap_or(0);
            words.push(Atomic::new(beyond), GFP_KERNEL)?;
        }
        let permits = pin_init!(Self {
            limits,
            notifier,
            words,
            starved: Atomic::new(false),
            reserved: Atomic::new(false),
            sleeper <- new_mutex!(()),
            released <- Bell::new(),
        });
        Arc::pin_init(permits, GFP_KERNEL)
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

    /// Takes an id. If there is none, the user will hear of room.
    #[inline]
    pub(crate) fn try_take(&self) -> Option<u16> {
        let attempt = || (!self.reserved.load(Relaxed)).then(|| self.find())?;
        attempt().or_else(|| {
            self.starve();
            attempt()
        })
    }

    /// Makes the next [`Permits::release`] announce room.
    pub(crate) fn starve(&self) {
        self.starved.xchg(true, Full);
    }

    /// Sleeps for an id.
    pub(crate) fn take(&self) -> Result<u16> {
        let turn = self.sleeper.lock();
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
        drop(turn);
        // Submitters may have stood back for nothing.
        self.end_starving();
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
        if let Some(word) = self.words.get(id / BITS) {
            // The bit is set, so this clears it.
            word.fetch_sub(1 << (id % BITS), Full);
        }
        if self.reserved.load(Relaxed) {
            self.released.ring();
        }
        self.end_starving();
    }

    /// Announces room if a submitter has been turned away since the last call.
    #[inline]
    fn end_starving(&self) {
        if self.starved.load(Relaxed) && self.starved.xchg(false, Full) {
            self.notifier.read(|events| events.map(|e| e.room()));
        }
    }
}
