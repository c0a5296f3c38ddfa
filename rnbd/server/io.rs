// SPDX-License-Identifier: GPL-2.0

//! The I/O path of one session.

use crate::{
    proto::{
        io::{flag, Io, Operation},
        message::VERSION_WITH_PRIORITY,
        name::Name,
        wire::Malformed,
    },
    table::{filled, Table},
    trace,
};
use base::prelude::*;
use block::bio::{Claim, Completion, Pool, Submitter};
use rtrs_server::{Direction, Request, MAX_LANES};

/// What is known of an export's I/O, also once the export is closed.
pub(crate) struct Flight {
    /// The export's targets. Each lasts until it has been replaced and all its I/O has ended.
    targets: Atomic<usize>,
    /// Whether one of them takes I/O.
    published: Atomic<bool>,
    /// Set before the first write.
    pub(crate) written: Atomic<bool>,
    /// The client asks to reopen it, and has started no write since that was first waited for.
    pub(crate) reopening: Atomic<bool>,
    /// A flush of the server's own has taken the device's error, which the client has not heard of.
    pub(crate) flush_failed: Atomic<bool>,
    /// Rung when a target ends.
    bell: Arc<Bell>,
}

impl Flight {
    pub(crate) fn new(bell: Arc<Bell>) -> Result<Arc<Self>> {
        let this = Self {
            targets: Atomic::new(0),
            published: Atomic::new(false),
            written: Atomic::new(false),
            reopening: Atomic::new(false),
            flush_failed: Atomic::new(false),
            bell,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// Whether the I/O has ended of every target but the present one.
    pub(crate) fn is_drained(&self) -> bool {
        self.targets.load(Acquire) == usize::from(self.published.load(Acquire))
    }
}

/// What I/O to one device id may do. To change it is to replace it.
pub(crate) struct Target {
    writable: bool,
    /// The client sends no flushes.
    write_through: bool,
    flight: Arc<Flight>,
}

impl Target {
    pub(crate) fn new(writable: bool, write_through: bool, flight: Arc<Flight>) -> Self {
        flight.targets.fetch_add(1, Full);
        Self {
            writable,
            write_through,
            flight,
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.flight.targets.fetch_sub(1, Full);
        self.flight.bell.ring();
    }
}

struct Responder(Request);

impl Completion for Responder {
    type Target = Target;

    #[inline]
    fn done(self, result: Result) {
        self.0.respond(result);
    }
}

/// Why an I/O is not started.
#[derive(Clone, Copy)]
enum Refusal {
    Malformed(Malformed),
    NotOpen,
    ReadOnly,
    /// The allow-list has closed the request's path.
    Barred,
    IdInUse,
    FlushFailed,
}

pub(crate) struct Dispatcher {
    targets: Table<Arc<Submitter<Target>>>,
    /// For each lane, a bio for each request id. A lost link's stuck requests keep theirs.
    bios: KVec<SetOnce<Pool<Responder>>>,
    queue_depth: usize,
    /// The protocol version that was agreed on.
    pub(crate) version: Atomic<u32>,
}

impl Dispatcher {
    pub(crate) fn new(queue_depth: usize) -> Result<Self> {
        Ok(Self {
            targets: Table::new()?,
            bios: filled(MAX_LANES, SetOnce::new)?,
            queue_depth,
            version: Atomic::new(0),
        })
    }

    /// Gets ready for the requests of a link.
    pub(crate) fn open_lane(&self, lane: usize) -> Result {
        let bios = self.bios.get(lane).ok_or(EINVAL)?;
        if bios.as_ref().is_none() {
            bios.populate(Pool::new(self.queue_depth)?);
        }
        Ok(())
    }

    /// Sends I/O for `id` to `target`. I/O that has started is not waited for.
    pub(crate) fn set(&self, id: u32, target: Arc<Submitter<Target>>) -> Result {
        let (place, target) = (
            self.targets.get_or_grow(id)?,
            KBox::new(target, GFP_KERNEL)?,
        );
        target.data().flight.published.store(true, Release);
        place.replace(Some(target));
        Ok(())
    }

    /// Refuses I/O for `id`. I/O that has started is not waited for.
    pub(crate) fn clear(&self, id: u32) {
        if let Some(target) = self.targets.get(id).and_then(|place| place.replace(None)) {
            target.data().flight.published.store(false, Release);
        }
    }

    /// The age of the oldest I/O of the submitters that have that `owner`, or zero.
    pub(crate) fn oldest_ms(&self, owner: usize) -> u64 {
        let pools = self.bios.iter().filter_map(SetOnce::as_ref);
        pools.map(|bios| bios.oldest_ms(owner)).max().unwrap_or(0)
    }

    /// Carries out an I/O message.
    #[inline]
    pub(crate) fn start(&self, session: &Name, request: Request, message: &[u8]) {
        trace::io(session, &self.version, &request, message);
        match self.admit(&request, message) {
            Ok((claim, io, write_through)) => {
                let data = request.data().map(|(pages, at)| (pages.clone(), at));
                claim.submit(&self.bio_for(&io), write_through, data, Responder(request));
            }
            Err(refusal) => refuse(session, request, refusal),
        }
    }

    /// Returns the I/O's bio, the I/O, and whether it is to be written through.
    #[inline]
    fn admit(
        &self,
        request: &Request,
        message: &[u8],
    ) -> Result<(Claim<'_, Responder>, Io, bool), Refusal> {
        let io = Io::decode(message).map_err(Refusal::Malformed)?;
        let is_write = matches!(request.direction(), Direction::Write);
        io.check(is_write, request.data_len())
            .map_err(Refusal::Malformed)?;

        let target = self.targets.get(io.device).ok_or(Refusal::NotOpen)?;
        target.read(|target| {
            // Looked at with the target, so that replacing that waits for those who missed a bar.
            if request.is_barred() {
                return Err(Refusal::Barred);
            }
            let submitter = target.ok_or(Refusal::NotOpen)?;
            let target = submitter.data();
            if is_write && !target.writable {
                return Err(Refusal::ReadOnly);
            }
            // Reading first keeps the cache line shared between CPUs.
            let flight = &*target.flight;
            if is_write && (!flight.written.load(Relaxed) || flight.reopening.load(Relaxed)) {
                flight.written.store(true, Relaxed);
                flight.reopening.store(false, Relaxed);
            }
            if io.operation == Operation::Flush && flight.flush_failed.xchg(false, Relaxed) {
                return Err(Refusal::FlushFailed);
            }
            let bios = self.bios.get(request.lane()).and_then(SetOnce::as_ref);
            let claim = bios.and_then(|bios| bios.claim(request.id(), submitter));
            Ok((claim.ok_or(Refusal::IdInUse)?, io, target.write_through))
        })
    }

    #[inline]
    fn bio_for(&self, io: &Io) -> block::Io {
        block::Io {
            operation: match io.operation {
                Operation::Read => block::Operation::Read,
                Operation::Write => block::Operation::Write,
                Operation::Flush => block::Operation::Flush,
                Operation::Discard => block::Operation::Discard,
                Operation::SecureErase => block::Operation::SecureErase,
                Operation::WriteZeroes => block::Operation::WriteZeroes,
            },
            sector: io.sector,
            bytes: io.bytes,
            priority: match self.version.load(Relaxed) >= VERSION_WITH_PRIORITY.into() {
                true => io.priority,
                false => 0,
            },
            sync: io.flags & flag::SYNC != 0,
            fua: io.flags & flag::FUA != 0,
            preflush: io.flags & flag::PREFLUSH != 0,
            no_unmap: io.flags & flag::NO_UNMAP != 0,
        }
    }
}

#[cold]
fn refuse(session: &Name, request: Request, refusal: Refusal) {
    let (error, reason) = match refusal {
        Refusal::Malformed(malformed) => (EINVAL, malformed.reason()),
        Refusal::NotOpen => (ENOTCONN, "the device id is not open"),
        Refusal::ReadOnly => (EROFS, "the mapping is read-only"),
        Refusal::Barred => return request.abandon(),
        Refusal::IdInUse => (EIO, "the request id is in use"),
        Refusal::FlushFailed => (EIO, "an earlier flush has failed"),
    };
    base::err_limited!("{session}: I/O refused: {reason}\n");
    request.respond(Err(error));
}
