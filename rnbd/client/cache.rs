// SPDX-License-Identifier: GPL-2.0

//! What a disk knows of the server's write cache: which writes are only there, and what that asks
//! of each request.
//!
//! A write that may only be cached gets a ticket when it is acknowledged, and tickets only grow. So
//! one number says which writes a flush has covered, and another which have no copy.
//!
//! A write that is promised to be durable must never have an older copy replayed over it, not even
//! for a moment. If it may overlap one, it ends only after a flush, which makes that copy needless.

use crate::{
    copies::Copies,
    pool::Chain,
    proto::{
        flush::{Losses, Writes, WritesLost},
        identity::Cache,
        io::{flag, Io, Operation, SECTOR_SIZE},
    },
    wakeups::Alarm,
};
use base::{payload::Payload, prelude::*, sync::raise};
use block::mq::Command;

/// [`Writes`], as far as requests care.
mod mode {
    pub(super) const DURABLE: u32 = 0;
    pub(super) const COPIED: u32 = 1;
    pub(super) const THROUGH: u32 = 2;
    pub(super) const UNPROTECTED: u32 = 3;
}

/// A flush that is under way.
#[derive(Clone, Copy)]
pub(crate) struct Flush {
    /// What was durable when it began.
    from: u64,
    /// The last ticket that it covers.
    to: u64,
}

/// What a request's success means for the server's cache.
#[derive(Clone, Copy)]
pub(crate) enum Effect {
    None,
    Copied(Chain),
    Unprotected,
    /// It is not durable until a flush has followed, in this generation.
    NeedsFlush(u32),
    /// It is that flush.
    Concludes(Flush, u32),
    Cleans(Flush),
}

/// What is left to do for a request that has succeeded.
pub(crate) enum Sequel {
    End,
    /// It is sent again with this mark.
    Continue(u32),
    Repeat,
}

/// Whether the server still has the writes that were not flushed.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Doubt {
    #[default]
    None,
    /// Perhaps not, and copies may make up for them.
    Replay,
    /// Perhaps not, and then they are lost.
    Fatal,
}

/// Why requests are kept from the server.
#[derive(Default)]
struct Gate {
    losses: Losses,
    doubt: Doubt,
    /// Everything so far must be made durable first.
    flush: bool,
    /// The server refuses what that takes, so there is nothing to wait for.
    refused: bool,
}

impl Gate {
    fn holds(&self) -> bool {
        self.doubt != Doubt::None || self.flush
    }

    fn open(&mut self) {
        (self.doubt, self.flush, self.refused) = (Doubt::None, false, false);
    }
}

/// What must be done before held requests go on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Duty {
    Flush,
    /// A flush follows.
    Replay,
}

/// Why a request may not go out.
pub(crate) enum Stop {
    Lost,
    Held,
    Refused,
}

#[pin_data]
pub(crate) struct ServerCache {
    pub(crate) copies: Copies,
    /// Whether the disk has a keeper. Without one, all its writes are durable when they end.
    is_kept: bool,
    mode: Atomic<u32>,
    /// The last ticket. A copy takes one for each of its pages.
    acknowledged: Atomic<u64>,
    /// Up to here, writes are durable or have been given up.
    durable: Atomic<u64>,
    /// The last ticket of a write without a copy. Earlier copies are of no use without it.
    uncopied: Atomic<u64>,
    /// Up to here, copies are back in the pool.
    pub(crate) freed: Atomic<u64>,
    /// Changes whenever what was sent before may have to be sent again.
    generation: Atomic<u32>,
    /// Set while the gate lets everything through, which spares requests its lock.
    clear: Atomic<bool>,
    /// Another writer has had the device, so no copy can ever be replayed.
    barred: Atomic<bool>,
    pub(crate) alarm: Alarm,
    /// Counts the replays that have come to their end.
    pub(crate) replays: Atomic<u64>,
    #[pin]
    gate: SpinLockIrq<Gate>,
}

/// The I/O path.
impl ServerCache {
    pub(crate) fn new(copies: Copies, is_kept: bool, alarm: Alarm) -> impl PinInit<Self> {
        pin_init!(Self {
            copies,
            is_kept,
            mode: Atomic::new(mode::THROUGH),
            acknowledged: Atomic::new(0),
            durable: Atomic::new(0),
            uncopied: Atomic::new(0),
            freed: Atomic::new(0),
            generation: Atomic::new(0),
            clear: Atomic::new(true),
            barred: Atomic::new(false),
            alarm,
            replays: Atomic::new(0),
            gate <- new_spinlock_irq!(Gate::default()),
        })
    }

    /// For a request that counts as in flight. A gate that closes later waits for its end.
    #[inline]
    pub(crate) fn admit(&self, command: &Command<'_>) -> Result<(), Stop> {
        if self.clear.load(Acquire) {
            return Ok(());
        }
        self.with_gate(|gate| match gate.losses.admit(command.tenancy()) {
            Err(WritesLost) => Err(Stop::Lost),
            Ok(()) if !gate.holds() => Ok(()),
            Ok(()) if gate.refused => Err(Stop::Refused),
            Ok(()) => Err(Stop::Held),
        })
    }

    /// Settles how `io` deals with the cache. The `mark` of a [`Sequel`] may turn it into a flush.
    ///
    /// `generation` must be from before the request was admitted.
    #[inline]
    pub(crate) fn plan(
        &self,
        io: &mut Io,
        generation: u32,
        mark: impl FnOnce() -> Option<u32>,
    ) -> Effect {
        match io.operation {
            Operation::Read => Effect::None,
            Operation::Flush => {
                io.flags |= flag::FUA;
                Effect::Cleans(self.begin_flush())
            }
            // A C server does not say if the device gains a cache. Until then, its block layer
            // drops the flag.
            Operation::Write if !self.is_kept => {
                io.flags |= flag::FUA;
                Effect::None
            }
            _ => self.plan_change(io, generation, mark()),
        }
    }

    fn plan_change(&self, io: &mut Io, generation: u32, mark: Option<u32>) -> Effect {
        let mode = self.mode.load(Relaxed);
        if mark == Some(generation) {
            *io = Io::flush(io.device);
            return Effect::Concludes(self.begin_flush(), generation);
        }
        let (is_write, may_cache) = (io.operation == Operation::Write, io.flags & flag::FUA == 0);
        let place = io.sector..io.sector.saturating_add((io.bytes / SECTOR_SIZE).into());
        if mode == mode::COPIED && is_write && may_cache {
            if let Some(chain) = self.copies.reserve(place.clone()) {
                return Effect::Copied(chain);
            }
        }
        let overlaps = self.has_copies() && (!is_write || self.copies.may_have(place));
        match mode {
            _ if overlaps => Effect::NeedsFlush(generation),
            // A discard that is lost costs no data.
            mode::UNPROTECTED if io.operation == Operation::Discard => Effect::None,
            mode::UNPROTECTED if may_cache => Effect::Unprotected,
            _ if is_write => {
                io.flags |= flag::FUA;
                Effect::None
            }
            // The others have no FUA form.
            mode::DURABLE => Effect::None,
            _ => Effect::NeedsFlush(generation),
        }
    }

    /// Takes the copy, if `effect` has room for one.
    #[inline]
    pub(crate) fn copy(&self, effect: Effect, payload: &Payload) -> Result {
        match effect {
            Effect::Copied(chain) => self.copies.pool.get().ok_or(EIO)?.fill(chain, payload),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn succeeded(&self, effect: Effect) -> Sequel {
        match effect {
            Effect::None => {}
            Effect::Copied(chain) => {
                let pages = u64::from(chain.len);
                let ticket = self.acknowledged.fetch_add(pages, Full) + pages;
                self.copies.add(chain, ticket);
                self.alarm.written(self.is_crowded());
            }
            Effect::Unprotected => {
                raise(&self.uncopied, self.acknowledged.fetch_add(1, Full) + 1);
            }
            Effect::NeedsFlush(generation) => return Sequel::Continue(generation),
            Effect::Concludes(_, generation) if generation != self.generation() => {
                return Sequel::Repeat
            }
            Effect::Concludes(flush, _) | Effect::Cleans(flush) => self.flushed(flush),
        }
        Sequel::End
    }

    /// The request was not sent, or has failed. With `reached`, that is the device's answer.
    pub(crate) fn failed(&self, effect: Effect, reached: bool) {
        match effect {
            Effect::Copied(chain) => self.copies.release(chain),
            Effect::Concludes(flush, _) | Effect::Cleans(flush) if reached => {
                self.flush_failed(flush)
            }
            _ => (),
        }
    }

    /// Whether the disk holds half as much of the pool as is free. Alone, that is a third of it.
    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        let held = self.acknowledged().saturating_sub(self.freed.load(Relaxed));
        (self.copies.pool.get()).is_some_and(|pool| 2 * held >= pool.left().into())
    }

    pub(crate) fn begin_flush(&self) -> Flush {
        Flush {
            from: self.durable.load(Acquire),
            to: self.acknowledged(),
        }
    }

    pub(crate) fn flushed(&self, flush: Flush) {
        raise(&self.durable, flush.to);
    }

    /// A device reports such an error once, so a flush that has succeeded meanwhile shows nothing.
    pub(crate) fn flush_failed(&self, flush: Flush) {
        self.change(|gate| {
            if self.acknowledged() > flush.from {
                self.lose(gate);
            }
            (gate.doubt, gate.flush) = (Doubt::Fatal, false);
        });
    }
}

/// What is known.
impl ServerCache {
    #[inline]
    pub(crate) fn generation(&self) -> u32 {
        self.generation.load(Acquire)
    }

    #[inline]
    pub(crate) fn acknowledged(&self) -> u64 {
        self.acknowledged.load(Acquire)
    }

    /// Up to here, copies are of no use.
    #[inline]
    pub(crate) fn needless(&self) -> u64 {
        self.durable.load(Acquire).max(self.uncopied.load(Acquire))
    }

    pub(crate) fn copied_pages(&self) -> u64 {
        self.acknowledged().saturating_sub(self.needless())
    }

    #[inline]
    pub(crate) fn has_copies(&self) -> bool {
        self.acknowledged() > self.needless()
    }

    fn has_unflushed(&self) -> bool {
        self.acknowledged() > self.durable.load(Acquire)
    }

    pub(crate) fn is_clear(&self) -> bool {
        self.clear.load(Acquire)
    }

    /// Whether requests are held, and the generation in which that is so.
    pub(crate) fn holds(&self) -> (bool, u32) {
        let gate = self.gate.lock();
        (gate.holds(), self.generation())
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.gate.lock().refused
    }

    /// Whether the server lacks writes that the copies have.
    pub(crate) fn owes_replay(&self) -> bool {
        self.gate.lock().doubt == Doubt::Replay && self.has_copies()
    }

    pub(crate) fn losses(&self) -> Losses {
        self.gate.lock().losses.clone()
    }
}

/// What happens to the disk.
impl ServerCache {
    fn with_gate<R>(&self, f: impl FnOnce(&mut Gate) -> R) -> R {
        let mut gate = self.gate.lock();
        let result = f(&mut gate);
        if !self.is_kept {
            gate.open();
        }
        // Either a request sees this, or the keeper sees the request in flight.
        (self.clear).xchg(gate.losses.is_clear() && !gate.holds(), Full);
        result
    }

    /// Lets `f` change the gate, and has the keeper begin again.
    fn change(&self, f: impl FnOnce(&mut Gate)) {
        self.with_gate(|gate| {
            // No request may pass in the new generation until `f` has had its say.
            self.clear.store(false, Relaxed);
            self.generation.fetch_add(1, Full);
            gate.refused = false;
            f(gate);
        });
        self.alarm.bell.ring();
    }

    fn lose(&self, gate: &mut Gate) {
        gate.losses.lose();
        raise(&self.durable, self.acknowledged());
    }

    fn is_beyond_replay(&self) -> bool {
        self.uncopied.load(Acquire) > self.durable.load(Acquire)
    }

    fn forfeit(&self) {
        raise(&self.uncopied, self.acknowledged());
    }

    /// Gives up the copies, and any replay. Their writes still count as not flushed.
    pub(crate) fn drop_copies(&self) {
        self.change(|_| self.forfeit());
    }

    pub(crate) fn set_writes(&self, writes: Writes) {
        let mode = match writes {
            Writes::Durable => mode::DURABLE,
            Writes::Copied => mode::COPIED,
            Writes::Through(_) => mode::THROUGH,
            Writes::Unprotected => mode::UNPROTECTED,
        };
        self.mode.store(mode, Relaxed);
    }

    /// Holds requests until every write so far is durable.
    pub(crate) fn drain(&self) {
        self.change(|gate| gate.flush = true);
    }

    /// The device is open again, and no request has its new handle yet.
    ///
    /// With `vouched`, the server has shown that nobody else has written it or can now.
    pub(crate) fn reopened(&self, cache: Cache, vouched: bool) {
        self.barred.store(false, Relaxed);
        self.change(|gate| {
            if !vouched {
                self.forfeit();
            }
            match (cache, vouched) {
                (Cache::Survived, true) => (),
                (Cache::Survived, false) => gate.flush |= self.has_unflushed(),
                (Cache::Unknown, true) => gate.doubt = gate.doubt.max(Doubt::Replay),
                (Cache::Unknown, false) => gate.doubt = Doubt::Fatal,
            }
            if gate.doubt != Doubt::None && self.is_beyond_replay() {
                self.lose(gate);
            }
        });
    }

    /// Another writer has had the device, or may have.
    pub(crate) fn bar(&self) {
        if !self.barred.xchg(true, Full) {
            self.drop_copies();
        }
    }

    /// The admin knows of the loss and wants the disk to go on.
    ///
    /// The cache may have survived with those writes in it. Nobody may see what a later crash
    /// could take away again.
    pub(crate) fn accept_loss(&self) {
        self.change(|gate| gate.flush |= gate.losses.accept());
    }
}

/// The keeper's side.
impl ServerCache {
    /// Writes may still end after a bar.
    pub(crate) fn forfeit_if_barred(&self) {
        let _gate = self.gate.lock();
        if self.barred.load(Relaxed) {
            self.forfeit();
        }
    }

    /// No request has been in flight at some time in `generation`. Says what held ones wait for, or
    /// else lets them go if that generation is still the present one.
    pub(crate) fn duty(&self, generation: u32) -> Option<Duty> {
        self.with_gate(|gate| {
            if generation != self.generation() {
                return None;
            }
            if gate.doubt == Doubt::Fatal {
                self.forfeit();
            }
            if gate.doubt != Doubt::None && self.is_beyond_replay() {
                self.lose(gate);
            }
            match gate.doubt {
                // A stopped disk sends nothing.
                _ if !gate.losses.is_clear() => _ = raise(&self.durable, self.acknowledged()),
                Doubt::Replay if self.has_unflushed() => return Some(Duty::Replay),
                _ if gate.flush => return Some(Duty::Flush),
                _ => (),
            }
            gate.open();
            None
        })
    }

    /// The last step of the duty of `generation` has succeeded.
    pub(crate) fn done(&self, generation: u32, duty: Duty, flush: Flush) {
        self.with_gate(|gate| {
            if generation == self.generation() {
                self.flushed(flush);
                self.replays.add((duty == Duty::Replay).into(), Relaxed);
                gate.open();
            }
        });
    }

    /// Says whether the server refuses the duty of `generation`.
    pub(crate) fn set_refused(&self, generation: u32, refused: bool) {
        self.with_gate(|gate| {
            if generation == self.generation() {
                gate.refused = refused && gate.holds();
            }
        });
    }

    /// The device has failed a write of the replay.
    pub(crate) fn replay_failed(&self) {
        self.change(|gate| gate.doubt = Doubt::Fatal);
    }
}
