// SPDX-License-Identifier: GPL-2.0

//! The I/O path of one disk.

use crate::{
    cache::{Effect, Sequel, ServerCache, Stop},
    copies::Copies,
    histogram::Histogram,
    in_flight::InFlight,
    pool::LazyPool,
    proto::{
        io::{flag, Io, Operation, SECTOR_SIZE},
        message::OpenReply,
    },
    wakeups::{Alarm, Wakeups},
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

/// Whether `error` is the device's own. Otherwise a reopen finds out what has become of its cache.
pub(crate) fn has_reached_device(error: Error) -> bool {
    !matches!(error, ENOTCONN | EROFS | ENODEV | ECONNABORTED | ECANCELED)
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
    /// Whether the disk keeps the module loaded, which the end of a replay may change.
    pub(crate) pins_module: Atomic<bool>,
    /// The size that the device is known to have, from the server's word or from I/O that worked.
    known_sectors: Atomic<u64>,
    #[pin]
    pub(crate) cache: ServerCache,
    /// A request of the disk's own has ended.
    #[pin]
    pub(crate) settled: Condition,
    pub(crate) latency: Histogram,
    /// Reads, writes and others that have ended with an error.
    failed: [Atomic<u64>; 3],
}

impl Channel {
    /// It is not connected yet. With `is_kept`, it must get a keeper.
    pub(crate) fn new(
        transport: Arc<Transport>,
        wakeups: Arc<Wakeups>,
        pool: Arc<LazyPool>,
        is_kept: bool,
    ) -> Result<Arc<Self>> {
        let in_flight = InFlight::new(transport.clone());
        let copies = Copies::new(pool, in_flight.share.get());
        let alarm = Alarm::new()?;
        let this = try_pin_init!(Self {
            in_flight,
            transport,
            wakeups,
            handle: Atomic::new(NO_HANDLE),
            refused: [NO_HANDLE; 2].map(Atomic::new),
            waits: Atomic::new(false),
            pins_module: Atomic::new(false),
            known_sectors: Atomic::new(0),
            cache <- ServerCache::new(copies, is_kept, alarm),
            settled <- Condition::new(),
            failed: [0; 3].map(Atomic::new),
            latency: Histogram::new()?,
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn handle(&self) -> Option<DeviceHandle> {
        DeviceHandle::unpack(self.handle.load(Acquire))
    }

    /// Sends I/O to the device that `reply` opened.
    pub(crate) fn connect(&self, epoch: Epoch, reply: &OpenReply) {
        self.known_sectors.store(reply.sectors, Relaxed);
        (self.refused.iter()).for_each(|last| last.store(NO_HANDLE, Relaxed));
        self.in_flight.resume();
        let device = reply.device;
        let handle = DeviceHandle { epoch, device };
        self.handle.store(handle.pack(), Release);
        self.cache.alarm.bell.ring();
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

    /// The server says that the device has grown to that size.
    pub(crate) fn has_sectors(&self, sectors: u64) {
        raise(&self.known_sectors, sectors);
    }

    /// Requests may no longer be held, or writes may have been lost.
    pub(crate) fn gate_changed(&self) {
        self.wakeups.backlog.restart_one();
        if !self.cache.losses().is_clear() || self.pins_module.load(Relaxed) {
            self.wakeups.watch.ring();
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
        // A reopen closes the gate before it gives the handle.
        let (generation, word) = (self.cache.generation(), self.handle.load(Acquire));
        let handle = match (self.cache.admit(&request), DeviceHandle::unpack(word)) {
            (Ok(()), Some(handle)) => handle,
            (Err(Stop::Lost), _) => return Err(self.fail(request, EIO)),
            (_, None) => return Err(self.no_path(request)),
            (Err(Stop::Refused), _) => return Err(self.fail(request, EIO)),
            (Err(Stop::Held), _) => return Err(request.later()),
        };
        let Some(io) = request.io() else {
            return Err(self.fail(request, EOPNOTSUPP));
        };
        let mut io = message_for(&io, handle.device);
        let operation = io.operation;
        let effect = self.cache.plan(&mut io, generation, || request.mark());
        let note = Note {
            start_ns: request.start_time_ns().unwrap_or_else(now_ns),
            end_sector: io.sector.wrapping_add((io.bytes / SECTOR_SIZE).into()),
            handle: word,
            operation,
            effect,
        };
        let direction = match io.operation.modifies() {
            true => Direction::Write,
            false => Direction::Read,
        };

        let (queue, message) = (queue_for(queue), io.encode());
        let sender = (handle.epoch, share);
        let send = |payload| match self.cache.copy(effect, &payload) {
            Ok(()) => (self.transport).submit(sender, queue, direction, &message, payload, more),
            Err(_) => Err((Refusal::Invalid, payload)),
        };
        let lent = request.lend(note, io.operation == operation, send);
        lent.map_err(|(refusal, request)| {
            self.cache.failed(effect, false);
            match refusal {
                Refusal::Busy => request.busy(),
                Refusal::OverShare => request.later(),
                Refusal::NoPath => self.no_path(request),
                Refusal::Invalid => self.fail(request, EIO),
            }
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

    /// Has the server asked what it means by `error`, if that refuses `handle`.
    pub(crate) fn note_refusal(&self, handle: DeviceHandle, error: Error) {
        for (last, refusal) in self.refused.iter().zip(REFUSALS) {
            if error == refusal && last.xchg(handle.pack(), Relaxed) != handle.pack() {
                self.wakeups.notice();
            }
        }
    }

    #[cold]
    fn after_failure(&self, command: &Command<'_>, note: &Note, error: Error) -> Outcome {
        self.cache.failed(note.effect, has_reached_device(error));
        if error == ECONNABORTED && self.holds(command) {
            return Outcome::Retry;
        }
        self.count_failure(command);
        if let Some(handle) = DeviceHandle::unpack(note.handle) {
            self.note_refusal(handle, error);
        }
        if !self.cache.is_clear() {
            self.gate_changed();
        }
        Outcome::End(Err(error))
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
    fn completed(&self, command: &Command<'_>, note: Note, result: Result) -> Outcome {
        let outcome = match result {
            Ok(()) => {
                raise(&self.known_sectors, note.end_sector);
                match self.cache.succeeded(note.effect) {
                    Sequel::End => Outcome::End(Ok(())),
                    Sequel::Continue(mark) => Outcome::Continue(mark),
                    Sequel::Repeat => Outcome::Retry,
                }
            }
            Err(error) => self.after_failure(command, &note, error),
        };
        // Only now, since the keeper takes the cache's state for final when none is in flight.
        self.in_flight.end();
        if let Outcome::End(_) = outcome {
            let elapsed = now_ns().saturating_sub(note.start_ns);
            self.latency.record(note.operation, elapsed);
        }
        outcome
    }
}
