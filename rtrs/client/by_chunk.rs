// SPDX-License-Identifier: GPL-2.0

//! A request that is written to the server's chunk, and whose pages the adapter uses itself.

use crate::request::{Class, Envelope, Refusal, Step};
use base::{payload::Payload, prelude::*};
use rdma::{Completion, DmaBuffer, DmaPayload, Handler, ProtectionDomain, Quiet, SendQueue};
use rtrs::proto::{
    imm::Geometry,
    io::{Descriptor, Direction, Header, MAX_HEADER, MAX_MESSAGE},
    mailbox::MAX_DATA,
};

pub(crate) const TRAILER_LEN: usize = MAX_MESSAGE + MAX_HEADER;

/// The server's chunk of one id, and what it takes to write there. It outlasts requests.
pub(crate) struct Chunk {
    /// None until the server has granted it.
    pub(crate) remote: Option<Descriptor>,
    /// Where the message and header are sent from.
    pub(crate) trailer: DmaBuffer,
    pub(crate) data: DmaPayload,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    ToPost,
    /// Waits for its chunk, on no list.
    Parked,
    Posted,
    /// Answered with this errno, but the payload is still open to the server.
    ToClose(u16),
    /// Answered with this errno; waits for the adapter to let go of the payload.
    Closing(u16),
}

pub(crate) struct ByChunk {
    phase: Phase,
    /// A payload without data, which cannot be mapped. Any other is in [`Chunk::data`].
    empty: Option<Payload>,
}

impl ByChunk {
    #[inline]
    pub(crate) fn new(
        chunk: &mut Chunk,
        domain: &ProtectionDomain,
        direction: Direction,
        payload: Payload,
    ) -> Result<Self, (Refusal, Payload)> {
        let direction = match direction {
            Direction::Read => rdma::Direction::Incoming,
            Direction::Write => rdma::Direction::Outgoing,
        };
        let empty = match payload.is_empty() {
            true => Some(payload),
            false => match chunk.data.load(domain, payload, direction) {
                Ok(()) => None,
                Err((error, payload)) if error == ENOMEM => return Err((Refusal::Busy, payload)),
                Err((_, payload)) => return Err((Refusal::Invalid, payload)),
            },
        };
        let phase = Phase::ToPost;
        Ok(Self { phase, empty })
    }

    pub(crate) fn advance(
        &mut self,
        id: u16,
        envelope: &Envelope,
        queue: &mut SendQueue<'_>,
        chunk: &mut Chunk,
        geometry: Geometry,
    ) -> Result<Step> {
        match self.phase {
            Phase::ToPost => (),
            Phase::ToClose(_) if queue.room() == 0 => return Ok(Step::NoRoom),
            Phase::ToClose(errno) => {
                chunk.data.close(queue, id.into())?;
                self.phase = Phase::Closing(errno);
                return Ok(Step::Taken);
            }
            Phase::Parked | Phase::Posted | Phase::Closing(_) => return Err(EINVAL),
        }
        let Some(remote) = chunk.remote else {
            self.phase = Phase::Parked;
            return Ok(Step::NoChunk);
        };
        let data_len = chunk.data.payload_len().unwrap_or(0);
        let writes = data_len != 0 && envelope.direction == Direction::Write;
        let reads = data_len != 0 && envelope.direction == Direction::Read;
        let cost = match writes {
            true => chunk.data.write_cost(queue),
            false => 1 + usize::from(reads),
        };
        if queue.room() < cost {
            return Ok(Step::NoRoom);
        }

        let message = envelope.message.as_bytes();
        let buffer = reads.then(|| chunk.data.open(queue)).transpose()?;
        let header = Header {
            direction: envelope.direction,
            message_len: message.len() as u16,
            buffer: buffer.map(|remote| rtrs::describe(remote, data_len)),
        };
        let (header, header_len) = header.encode();
        chunk.trailer.whole().write(message)?;
        (chunk.trailer.at(message.len(), MAX_HEADER)?).write(&header)?;
        let trailer = chunk.trailer.at(0, message.len() + header_len)?;

        let header_at = (data_len + message.len()) as u32;
        let immediate = geometry.announce(id, header_at).encode();
        let mut target = rtrs::target(&remote);
        if writes {
            (chunk.data).write(queue, trailer, target, immediate, id.into())?;
        } else {
            target.address = target.address.wrapping_add(data_len as u64);
            queue.write(Some(trailer), target, Some(immediate), None)?;
        }
        self.phase = Phase::Posted;
        Ok(Step::Taken)
    }

    /// The list for its first step.
    #[inline]
    pub(crate) fn class(chunk: &Chunk, direction: Direction) -> Class {
        match direction == Direction::Write && chunk.data.payload_len() > Some(MAX_DATA) {
            true => Class::Bulk,
            false => Class::Light,
        }
    }

    /// Returns whether it was waiting for its chunk, and must be queued again.
    pub(crate) fn unpark(&mut self) -> bool {
        let parked = self.phase == Phase::Parked;
        if parked {
            self.phase = Phase::ToPost;
        }
        parked
    }

    /// Whether it has not been sent, and is on a list.
    pub(crate) fn is_queued(&self) -> bool {
        self.phase == Phase::ToPost
    }

    /// The payload of an unanswered request, if no adapter can touch it.
    pub(crate) fn withdraw(&mut self, chunk: &mut Chunk, queue: &SendQueue<'_>) -> Option<Payload> {
        (self.empty.take()).or_else(|| chunk.data.unload_sent(queue))
    }

    pub(crate) fn awaits_reply(&self) -> bool {
        self.phase == Phase::Posted
    }

    /// Takes the reply. Returns whether [`ByChunk::advance`] must run once more.
    pub(crate) fn answer(&mut self, direction: Direction, errno: u16) -> bool {
        let open = direction == Direction::Read && self.empty.is_none();
        self.phase = match open {
            true => Phase::ToClose(errno),
            // A reply does not prove that the adapter has stopped reading: the server may be lying.
            false => Phase::Closing(errno),
        };
        open
    }

    /// The payload and errno of an answered request, if the adapter has let go of it.
    #[inline]
    pub(crate) fn settle<H: Handler>(
        &mut self,
        chunk: &mut Chunk,
        completion: &Completion<'_, H>,
    ) -> Option<(Payload, u16)> {
        let Phase::Closing(errno) = self.phase else {
            return None;
        };
        let payload = (self.empty.take()).or_else(|| chunk.data.unload(completion))?;
        Some((payload, errno))
    }

    pub(crate) fn evict(
        self,
        chunk: &mut Chunk,
        quiet: &Quiet<'_>,
    ) -> Option<(Payload, Option<u16>)> {
        let errno = match self.phase {
            Phase::ToPost | Phase::Parked | Phase::Posted => None,
            Phase::ToClose(errno) | Phase::Closing(errno) => Some(errno),
        };
        Some((self.empty.or_else(|| chunk.data.reclaim(quiet))?, errno))
    }
}
