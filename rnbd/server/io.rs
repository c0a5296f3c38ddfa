// SPDX-License-Identifier: GPL-2.0

//! The I/O path of one session.

use crate::{
    proto::{
        io::{flag, Io, Operation},
        message::VERSION_WITH_PRIORITY,
        name::Name,
        wire::Malformed,
    },
    table::Table,
    trace,
};
use base::prelude::*;
use block::{
    bio::{Claim, Completion, Pool},
    device::BlockDevice,
};
use rtrs_server::{Direction, Request};

/// What I/O to one device id may do. To change it is to replace it.
pub(crate) struct Target {
    pub(crate) device: Arc<BlockDevice>,
    pub(crate) writable: bool,
    /// The client sends no flushes.
    pub(crate) write_through: bool,
    /// Set before the first write.
    pub(crate) written: Arc<Atomic<bool>>,
}

struct Responder(Request);

impl Completion for Responder {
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
}

pub(crate) struct Dispatcher {
    targets: Table<Target>,
    /// One for each request id.
    bios: Pool<Responder>,
    /// The protocol version that was agreed on.
    pub(crate) version: Atomic<u32>,
}

impl Dispatcher {
    pub(crate) fn new(queue_depth: usize) -> Result<Self> {
        Ok(Self {
            targets: Table::new()?,
            bios: Pool::new(queue_depth)?,
            version: Atomic::new(0),
        })
    }

    /// Sends I/O for `id` to `target`. I/O that has started is not waited for.
    pub(crate) fn set(&self, id: u32, target: Target) -> Result {
        let target = KBox::new(target, GFP_KERNEL)?;
        self.targets.get_or_grow(id)?.replace(Some(target));
        Ok(())
    }

    /// Refuses I/O for `id`. I/O that has started is not waited for.
    pub(crate) fn clear(&self, id: u32) {
        if let Some(target) = self.targets.get(id) {
            target.replace(None);
        }
    }

    /// Waits for the I/O to `device` that has started.
    ///
    /// An I/O claims its bio while it still reads its target, so after [`Self::set`] or
    /// [`Self::clear`] this covers all that the old target let through.
    pub(crate) fn drain(&self, device: &BlockDevice) {
        self.bios.wait_for(device);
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
            let target = target.ok_or(Refusal::NotOpen)?;
            if is_write && !target.writable {
                return Err(Refusal::ReadOnly);
            }
            // Reading first keeps the cache line shared between CPUs.
            if is_write && !target.written.load(Relaxed) {
                target.written.store(true, Relaxed);
            }
            let claim = self.bios.claim(request.id(), &target.device);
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
    };
    base::err_limited!("{session}: I/O refused: {reason}\n");
    request.respond(Err(error));
}
