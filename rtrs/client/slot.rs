// SPDX-License-Identifier: GPL-2.0

//! One request id on one link: what is kept for the request, and the steps that it goes through.

use crate::{transport::Order, Direction, Refusal};
use base::linux::prelude::*;
use base::payload::Payload;
use rdma::{Completion, DmaBuffer, DmaPayload, Handler, ProtectionDomain, Quiet, SendQueue};
use rtrs::{
    proto::{
        imm::Geometry,
        io::{Descriptor, Header, Message, MAX_HEADER, MAX_MESSAGE},
        mailbox::{ReplyRecord, RequestRecord, HEADER_LEN},
        Violation,
    },
    Cause, Mailbox,
};

/// The size of a slot's window.
pub(crate) const TRAILER_LEN: usize = MAX_MESSAGE + MAX_HEADER;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Free,
    /// Waits to go through the mailbox.
    ToMail,
    Mailed,
    /// Waits to go to the server's chunk.
    ToPost,
    Posted,
    /// Answered with this errno, but the payload is still open to the server.
    ToClose(u16),
    /// Answered with this errno; waits for the adapter to let go of the payload.
    Closing(u16),
}

/// What became of an attempt to take a request's next step.
pub(crate) enum Step {
    Mailed,
    Posted,
    /// The send queue or the mailbox is full.
    NoRoom,
    /// The server has not granted the request's chunk yet.
    NoChunk,
}

/// What a reply leads to.
pub(crate) enum Answered {
    /// The request has ended, with this errno.
    Ended(Payload, u16),
    /// [`Slot::advance`] must run once more.
    NeedsStep,
    /// The completion that is tagged with the id will end it.
    Pending,
}

pub(crate) struct Slot {
    phase: Phase,
    pub(crate) cid: usize,
    pub(crate) direction: Direction,
    /// Kept for a resend.
    pub(crate) message: Message,
    pub(crate) chunk: Option<Descriptor>,
    /// Where the message and header are sent from.
    trailer: DmaBuffer,
    /// Holds a payload that the adapter reads or writes itself.
    carrier: DmaPayload,
    /// Holds one that is copied, or empty.
    unmapped: Option<Payload>,
}

impl Slot {
    pub(crate) fn new(trailer: DmaBuffer, carrier: DmaPayload) -> Self {
        Self {
            phase: Phase::Free,
            cid: 0,
            direction: Direction::Read,
            message: Message::default(),
            chunk: None,
            trailer,
            carrier,
            unmapped: None,
        }
    }

    /// Takes in a request.
    #[inline]
    pub(crate) fn fill(
        &mut self,
        domain: &ProtectionDomain,
        order: &Order<'_>,
        payload: Payload,
        by_mail: bool,
    ) -> Result<(), (Refusal, Payload)> {
        if self.phase != Phase::Free || self.message.set(order.message).is_err() {
            return Err((Refusal::Invalid, payload));
        }
        if by_mail || payload.is_empty() {
            self.unmapped = Some(payload);
        } else {
            let direction = match order.direction {
                Direction::Read => rdma::Direction::Incoming,
                Direction::Write => rdma::Direction::Outgoing,
            };
            match self.carrier.load(domain, payload, direction) {
                Ok(()) => (),
                Err((error, payload)) if error == ENOMEM => return Err((Refusal::Busy, payload)),
                Err((_, payload)) => return Err((Refusal::Invalid, payload)),
            }
        }
        (self.cid, self.direction) = (order.cid, order.direction);
        self.phase = if by_mail {
            Phase::ToMail
        } else {
            Phase::ToPost
        };
        Ok(())
    }

    /// Takes the step for which the request was queued.
    #[inline]
    pub(crate) fn advance(
        &mut self,
        id: u16,
        geometry: Geometry,
        queue: &mut SendQueue<'_>,
        mailbox: Option<&mut Mailbox>,
        others: usize,
    ) -> Result<Step> {
        match self.phase {
            Phase::ToMail => self.mail(id, queue, mailbox.ok_or(EINVAL)?, others),
            Phase::ToPost => self.post(id, geometry, queue),
            Phase::ToClose(_) if queue.room() == 0 => Ok(Step::NoRoom),
            Phase::ToClose(errno) => {
                self.carrier.close(queue, id.into())?;
                self.phase = Phase::Closing(errno);
                Ok(Step::Posted)
            }
            Phase::Free | Phase::Mailed | Phase::Posted | Phase::Closing(_) => Err(EINVAL),
        }
    }

    #[inline]
    fn mail(
        &mut self,
        id: u16,
        queue: &mut SendQueue<'_>,
        mailbox: &mut Mailbox,
        others: usize,
    ) -> Result<Step> {
        let (payload, message) = (
            self.unmapped.as_ref().ok_or(EINVAL)?,
            self.message.as_bytes(),
        );
        let record = RequestRecord {
            id,
            direction: self.direction,
            message_len: message.len() as u16,
            data_len: payload.len() as u16,
        };
        let Some(span) = mailbox.reserve(queue, record.size(), others)? else {
            return Ok(Step::NoRoom);
        };
        let (pages, at) = span.pages();
        pages.write(at, &record.encode())?;
        pages.write(at + HEADER_LEN, message)?;
        if self.direction == Direction::Write {
            payload.copy_to(pages, at + record.data_at())?;
        }
        self.phase = Phase::Mailed;
        Ok(Step::Mailed)
    }

    fn post(&mut self, id: u16, geometry: Geometry, queue: &mut SendQueue<'_>) -> Result<Step> {
        let Some(chunk) = self.chunk else {
            return Ok(Step::NoChunk);
        };
        let data_len = self.carrier.payload_len().unwrap_or(0);
        let writes = data_len != 0 && self.direction == Direction::Write;
        let reads = data_len != 0 && self.direction == Direction::Read;
        let cost = match writes {
            true => self.carrier.write_cost(queue),
            false => 1 + usize::from(reads),
        };
        if queue.room() < cost {
            return Ok(Step::NoRoom);
        }

        let message = self.message.as_bytes();
        let buffer = reads.then(|| self.carrier.open(queue)).transpose()?;
        let header = Header {
            direction: self.direction,
            message_len: message.len() as u16,
            buffer: buffer.map(|remote| rtrs::describe(remote, data_len)),
        };
        let (header, header_len) = header.encode();
        self.trailer.whole().write(message)?;
        self.trailer.at(message.len(), MAX_HEADER)?.write(&header)?;
        let trailer = self.trailer.at(0, message.len() + header_len)?;

        let header_at = (data_len + message.len()) as u32;
        let immediate = geometry.announce(id, header_at).encode();
        let mut target = rtrs::target(&chunk);
        if writes {
            (self.carrier).write(queue, trailer, target, immediate, id.into())?;
        } else {
            target.address = target.address.wrapping_add(data_len as u64);
            queue.write(Some(trailer), target, Some(immediate), None)?;
        }
        self.phase = Phase::Posted;
        Ok(Step::Posted)
    }

    /// A reply to a request in a chunk has come over connection `cid`.
    pub(crate) fn answer<H: Handler>(
        &mut self,
        completion: &Completion<'_, H>,
        cid: usize,
        errno: u16,
        new_key: Option<u32>,
    ) -> Result<Answered, Cause> {
        if self.phase != Phase::Posted || self.cid != cid {
            return Err(Violation("reply to no request").into());
        }
        if let (Some(chunk), Some(key)) = (&mut self.chunk, new_key) {
            chunk.key = key;
        }
        if self.direction == Direction::Read && self.unmapped.is_none() {
            self.phase = Phase::ToClose(errno);
            return Ok(Answered::NeedsStep);
        }
        // A reply does not prove that the adapter has stopped reading: the server may be lying.
        self.phase = Phase::Closing(errno);
        Ok(match self.settle(completion) {
            Some((payload, errno)) => Answered::Ended(payload, errno),
            None => Answered::Pending,
        })
    }

    /// Ends an answered request if the adapter has let go of its payload.
    pub(crate) fn settle<H: Handler>(
        &mut self,
        completion: &Completion<'_, H>,
    ) -> Option<(Payload, u16)> {
        let Phase::Closing(errno) = self.phase else {
            return None;
        };
        let payload = (self.unmapped.take()).or_else(|| self.carrier.unload(completion))?;
        self.phase = Phase::Free;
        Some((payload, errno))
    }

    /// How much data comes by mail if the request succeeds.
    #[inline]
    pub(crate) fn mailed_reply_len(&self) -> usize {
        match (&self.unmapped, self.direction) {
            (Some(payload), Direction::Read) => payload.len(),
            (None, _) | (_, Direction::Write) => 0,
        }
    }

    /// A reply has come through the mailbox of connection `cid`. Ends the request, but leaves it
    /// to the caller to copy the data.
    #[inline]
    pub(crate) fn answer_mail(
        &mut self,
        cid: usize,
        reply: &ReplyRecord,
    ) -> Result<Payload, Cause> {
        let expected = if reply.errno == 0 {
            self.mailed_reply_len()
        } else {
            0
        };
        if self.phase != Phase::Mailed || self.cid != cid {
            return Err(Violation("reply to no request").into());
        }
        if usize::from(reply.data_len) != expected {
            return Err(Violation("reply of the wrong length").into());
        }
        self.phase = Phase::Free;
        Ok(self.unmapped.take().ok_or(EINVAL)?)
    }

    /// Takes the request off a closed link, with its errno if it had been answered.
    pub(crate) fn evict(&mut self, quiet: &Quiet<'_>) -> Option<(Payload, Option<u16>)> {
        let errno = match core::mem::replace(&mut self.phase, Phase::Free) {
            Phase::Free => return None,
            Phase::ToMail | Phase::Mailed | Phase::ToPost | Phase::Posted => None,
            Phase::ToClose(errno) | Phase::Closing(errno) => Some(errno),
        };
        let payload = (self.unmapped.take()).or_else(|| self.carrier.reclaim(quiet))?;
        Some((payload, errno))
    }
}
