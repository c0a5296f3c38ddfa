// SPDX-License-Identifier: GPL-2.0

//! The I/O path of one disk.

use crate::{
    histogram::Histogram,
    in_flight::InFlight,
    proto::{
        flush::{FlushSeq, FlushTracker, WritesLost},
        io::{flag, Io, Operation, SECTOR_SIZE},
        message::OpenReply,
    },
    wakeups::Wakeups,
};
use base::{prelude::*, sync::raise, time::now_ns};
use block::mq::{Command, Driver, HwQueue, Outcome, Request, Verdict};
use rtrs_client::{Direction, Epoch, Queue, Refusal, Share, Transport};

/// A device id, with the only epoch in which it means this device.
///
/// The two are read as one word and RTRS refuses another epoch, so a request cannot reach the
/// device that has the id after a reconnect.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DeviceHandle {
    pub(crate) epoch: Epoch,
    pub(crate) device: u32,
}

/// The server does not know the device id, or takes no writes for it.
const REFUSALS: [Error; 2] = [ENOTCONN, EROFS];

/// No epoch is zero.
const NO_HANDLE: u64 = 0;

impl DeviceHandle {
    #[inline]
    fn pack(self) -> u64 {
        (u64::from(self.epoch.to_bits()) << 32) | u64::from(self.device)
    }

    #[inline]
    fn unpack(word: u64) -> Option<Self> {
        Some(Self {
            epoch: Epoch::from_bits((word >> 32) as u32)?,
            device: word as u32,
        })
    }
}

/// What the end of a request must know.
#[derive(Clone, Copy)]
pub(crate) struct Note {
    start_ns: u64,
    end_sector: u64,
    handle: u64,
    operation: Operation,
    effect: Effect,
}

/// What a request's success means for the server's cache.
#[derive(Clone, Copy)]
enum Effect {
    None,
    Dirties,
    Cleans(FlushSeq),
}

#[pin_data]
pub(crate) struct Channel {
    pub(crate) transport: Arc<Transport>,
    pub(crate) wakeups: Arc<Wakeups>,
    pub(crate) in_flight: InFlight,
    handle: Atomic<u64>,
    /// For each of [`REFUSALS`], the last handle on which the server answered that.
    refused: [Atomic<u64>; 2],
    /// Whether I/O without a handle waits or fails.
    waits: Atomic<bool>,
    /// Whether the disk asks for flushes. That is settled when it is mapped.
    takes_flushes: bool,
    /// Whether the device on the present handle has a write cache.
    server_caches: Atomic<bool>,
    /// The size that the device is known to have, from the server's word or from I/O that worked.
    known_sectors: Atomic<u64>,
    /// Set while another `cached_write` would change nothing, which spares writes the lock.
    dirty: Atomic<bool>,
    /// Set while [`FlushTracker::is_clear`], which spares all requests the lock.
    clear: Atomic<bool>,
    #[pin]
    flushes: SpinLockIrq<FlushTracker>,
    pub(crate) latency: Histogram,
    /// Reads, writes and others that have ended with an error.
    failed: [Atomic<u64>; 3],
}

impl Channel {
    pub(crate) fn new(
        transport: Arc<Transport>,
        wakeups: Arc<Wakeups>,
        epoch: Epoch,
        reply: &OpenReply,
    ) -> Result<Arc<Self>> {
        let this = Arc::pin_init(
            try_pin_init!(Self {
                in_flight: InFlight::new(transport.clone()),
                transport,
                wakeups,
                handle: Atomic::new(NO_HANDLE),
                refused: [NO_HANDLE; 2].map(Atomic::new),
                waits: Atomic::new(false),
                takes_flushes: reply.write_cache,
                server_caches: Atomic::new(false),
                known_sectors: Atomic::new(0),
                dirty: Atomic::new(false),
                clear: Atomic::new(true),
                failed: [0; 3].map(Atomic::new),
                flushes <- new_spinlock_irq!(FlushTracker::default()),
                latency: Histogram::new()?,
            }),
            GFP_KERNEL,
        )?;
        this.connect(epoch, reply);
        Ok(this)
    }

    pub(crate) fn handle(&self) -> Option<DeviceHandle> {
        DeviceHandle::unpack(self.handle.load(Acquire))
    }

    /// Sends I/O to the device that `reply` opened.
    pub(crate) fn connect(&self, epoch: Epoch, reply: &OpenReply) {
        self.server_caches.store(reply.write_cache, Relaxed);
        self.known_sectors.store(reply.sectors, Relaxed);
        (self.refused.iter()).for_each(|last| last.store(NO_HANDLE, Relaxed));
        self.in_flight.resume();
        let device = reply.device;
        let handle = DeviceHandle { epoch, device };
        self.handle.store(handle.pack(), Release);
    }

    /// Stops sending I/O, and returns where it went.
    pub(crate) fn disconnect(&self) -> Option<DeviceHandle> {
        DeviceHandle::unpack(self.handle.xchg(NO_HANDLE, Full))
    }

    /// What the server's refusals of requests say of `handle`, in the terms of a check.
    pub(crate) fn last_refusal(&self, handle: DeviceHandle) -> Result {
        let mut refusals = self.refused.iter().zip(REFUSALS);
        let refusal = refusals.find(|(last, _)| last.load(Relaxed) == handle.pack());
        refusal.map_or(Ok(()), |(_, error)| Err(error))
    }

    pub(crate) fn failed(&self) -> [u64; 3] {
        self.failed.each_ref().map(|count| count.load(Relaxed))
    }

    pub(crate) fn set_waits(&self, waits: bool) {
        self.waits.store(waits, Relaxed);
    }

    pub(crate) fn known_sectors(&self) -> u64 {
        self.known_sectors.load(Relaxed)
    }

    pub(crate) fn losses(&self) -> u64 {
        self.with_flushes(|flushes| flushes.losses())
    }

    pub(crate) fn with_flushes<R>(&self, f: impl FnOnce(&mut FlushTracker) -> R) -> R {
        let mut flushes = self.flushes.lock();
        self.dirty.store(false, Relaxed);
        let result = f(&mut flushes);
        self.clear.store(flushes.is_clear(), Release);
        result
    }

    #[inline]
    fn note_cached_write(&self) {
        if !self.dirty.load(Acquire) {
            let mut flushes = self.flushes.lock();
            flushes.cached_write();
            self.dirty.store(true, Release);
        }
    }

    /// Settles how `io` deals with the server's cache.
    #[inline]
    fn plan_caching(&self, io: &mut Io, command: &Command<'_>) -> Result<Effect> {
        match io.operation {
            // A discard that is lost costs no data.
            Operation::Read | Operation::Discard => Ok(Effect::None),
            Operation::Flush => {
                io.flags |= flag::FUA;
                self.with_flushes(|flushes| flushes.begin_flush(command.tenancy()))
                    .map(Effect::Cleans)
                    .map_err(|WritesLost| EIO)
            }
            // No flush will ever come, and a C server does not say if the device gains a cache.
            // Until then, the server's block layer drops the flag.
            Operation::Write if !self.takes_flushes => {
                io.flags |= flag::FUA;
                Ok(Effect::None)
            }
            _ if io.flags & flag::FUA != 0 || !self.server_caches.load(Relaxed) => Ok(Effect::None),
            _ if self.takes_flushes => Ok(Effect::Dirties),
            // The others have no FUA form. The block layer falls back to writing zeroes itself.
            _ => Err(EOPNOTSUPP),
        }
    }

    /// The error is the verdict on a request that RTRS has not taken.
    #[inline(always)]
    fn start<'r>(
        &self,
        request: Request<'r, Self>,
        queue: HwQueue,
        more: bool,
        share: Share,
    ) -> Result<Verdict<'r>, Verdict<'r>> {
        // A reopen tells the flush tracker of a loss before it gives the handle.
        let word = self.handle.load(Acquire);
        if !self.clear.load(Acquire)
            && self
                .with_flushes(|flushes| flushes.admit(request.tenancy()))
                .is_err()
        {
            return Err(self.fail(request, EIO));
        }
        let Some(handle) = DeviceHandle::unpack(word) else {
            return Err(self.no_path(request));
        };
        let Some(io) = request.io() else {
            return Err(self.fail(request, EOPNOTSUPP));
        };
        let mut io = message_for(&io, handle.device);
        let effect = match self.plan_caching(&mut io, &request) {
            Ok(effect) => effect,
            Err(error) => return Err(self.fail(request, error)),
        };
        let note = Note {
            start_ns: request.start_time_ns().unwrap_or_else(now_ns),
            end_sector: io.sector.wrapping_add((io.bytes / SECTOR_SIZE).into()),
            handle: word,
            operation: io.operation,
            effect,
        };
        let direction = match io.operation.modifies() {
            true => Direction::Write,
            false => Direction::Read,
        };

        let (queue, message) = (queue_for(queue), io.encode());
        let sender = (handle.epoch, share);
        let send =
            |payload| (self.transport).submit(sender, queue, direction, &message, payload, more);
        (request.lend(note, send)).map_err(|(refusal, request)| match refusal {
            Refusal::Busy => request.busy(),
            Refusal::OverShare => request.later(),
            Refusal::NoPath => self.no_path(request),
            Refusal::Invalid => self.fail(request, EIO),
        })
    }

    /// Whether a request that finds no handle is held.
    fn holds(&self, command: &Command<'_>) -> bool {
        self.waits.load(Relaxed) && !command.fails_fast()
    }

    #[cold]
    fn no_path<'r>(&self, request: Request<'r, Self>) -> Verdict<'r> {
        match self.holds(&request) {
            true => request.later(),
            false => self.fail(request, EIO),
        }
    }

    #[cold]
    fn fail<'r>(&self, request: Request<'r, Self>, error: Error) -> Verdict<'r> {
        self.count_failure(&request);
        request.fail(error)
    }

    fn count_failure(&self, command: &Command<'_>) {
        let [reads, writes, others] = &self.failed;
        let count = match command.io().map(|io| io.operation) {
            Some(block::Operation::Read) => reads,
            Some(block::Operation::Write) => writes,
            Some(_) | None => others,
        };
        count.add(1, Relaxed);
    }

    /// Learns what there is to learn from a request that has failed with `error`.
    #[cold]
    fn note_failure(&self, command: &Command<'_>, note: &Note, error: Error) {
        self.count_failure(command);
        for (last, refusal) in self.refused.iter().zip(REFUSALS) {
            if error == refusal && last.xchg(note.handle, Relaxed) != note.handle {
                self.wakeups.notice();
            }
        }
        // A flush that has not reached the device is made up for, or found wanting, at the reopen.
        let reached = !matches!(error, ENOTCONN | ECONNABORTED | ECANCELED);
        let flush_failed = reached && note.operation == Operation::Flush;
        if flush_failed && self.with_flushes(FlushTracker::cache_lost) {
            self.wakeups.watch.ring();
        }
    }
}

#[inline]
fn message_for(io: &block::Io, device: u32) -> Io {
    let bit = |on: bool, flag: u32| u32::from(on) * flag;
    Io {
        device,
        operation: match io.operation {
            block::Operation::Read => Operation::Read,
            block::Operation::Write => Operation::Write,
            block::Operation::Flush => Operation::Flush,
            block::Operation::Discard => Operation::Discard,
            block::Operation::SecureErase => Operation::SecureErase,
            block::Operation::WriteZeroes => Operation::WriteZeroes,
        },
        flags: bit(io.sync, flag::SYNC)
            | bit(io.fua, flag::FUA)
            | bit(io.preflush, flag::PREFLUSH)
            | bit(io.no_unmap, flag::NO_UNMAP),
        sector: io.sector,
        bytes: io.bytes,
        priority: io.priority,
    }
}

#[inline]
fn queue_for(queue: HwQueue) -> Queue {
    match queue {
        HwQueue::Cpu(index) => Queue::Cpu(index),
        HwQueue::Poll(index) => Queue::Poll(index),
    }
}

impl Driver for Channel {
    type Note = Note;

    #[inline]
    fn queue<'r>(&self, request: Request<'r, Self>, queue: HwQueue, more: bool) -> Verdict<'r> {
        let started = self.start(request, queue, more, self.in_flight.begin());
        started.unwrap_or_else(|declined| {
            self.in_flight.end();
            declined
        })
    }

    fn commit(&self, queue: HwQueue) {
        self.transport.commit(queue_for(queue));
    }

    fn poll(&self, queue: usize) -> usize {
        self.transport.poll(queue)
    }

    #[inline]
    fn completed(&self, command: &Command<'_>, note: Note, mut result: Result) -> Outcome {
        self.in_flight.end();
        if result.is_ok() {
            raise(&self.known_sectors, note.end_sector);
            match note.effect {
                Effect::None => {}
                Effect::Cleans(seq) => self.with_flushes(|flushes| flushes.flushed(seq)),
                Effect::Dirties => {
                    self.note_cached_write();
                    // The reopen may have looked at the flush tracker before this write was in it.
                    if self.handle.load(Relaxed) != note.handle {
                        result = Err(ECONNABORTED);
                    }
                }
            }
        }
        match result {
            Ok(()) => {}
            Err(ECONNABORTED) if self.holds(command) => return Outcome::Retry,
            Err(error) => self.note_failure(command, &note, error),
        }
        let elapsed = now_ns().saturating_sub(note.start_ns);
        self.latency.record(note.operation, elapsed);
        Outcome::End(result)
    }
}
