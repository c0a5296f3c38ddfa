// SPDX-License-Identifier: GPL-2.0

//! One request id on one link, and the request that has it, whichever way that travels.

use crate::{
    by_chunk::{ByChunk, Chunk},
    by_mail::{ByMail, Mailer},
    request::{Envelope, Refusal, Step, Submission},
};
use base::{payload::Payload, prelude::*};
use rdma::{Completion, Handler, ProtectionDomain, Quiet, SendQueue};
use rtrs::{
    proto::{
        connect::Accept,
        imm::Geometry,
        io::{Direction, Message},
        mailbox::ReplyRecord,
        Violation,
    },
    Cause,
};

const STRAY: Violation = Violation("reply to no request");

enum Transfer {
    Mail(ByMail),
    Chunk(ByChunk),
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
    transfer: Option<Transfer>,
    /// That of the latest request.
    pub(crate) envelope: Envelope,
    pub(crate) chunk: Chunk,
}

impl Slot {
    pub(crate) fn new(chunk: Chunk) -> Self {
        Self {
            transfer: None,
            envelope: Envelope {
                cid: 0,
                direction: Direction::Read,
                message: Message::default(),
            },
            chunk,
        }
    }

    /// Takes in a request, and chooses its way.
    #[inline]
    pub(crate) fn fill(
        &mut self,
        domain: &ProtectionDomain,
        terms: &Accept,
        request: &Submission<'_>,
        payload: Payload,
    ) -> Result<(), (Refusal, Payload)> {
        if self.transfer.is_some() || self.envelope.message.set(request.message).is_err() {
            return Err((Refusal::Invalid, payload));
        }
        let (direction, sent) = (request.direction, false);
        let transfer = match ByMail::takes(terms, request, payload.len()) {
            true => Transfer::Mail(ByMail { payload, sent }),
            false => Transfer::Chunk(ByChunk::new(&mut self.chunk, domain, direction, payload)?),
        };
        self.transfer = Some(transfer);
        (self.envelope.cid, self.envelope.direction) = (request.cid, direction);
        Ok(())
    }

    /// Takes the step for which the request was queued.
    #[inline]
    pub(crate) fn advance(
        &mut self,
        id: u16,
        geometry: Geometry,
        queue: &mut SendQueue<'_>,
        mailer: Option<&mut Mailer>,
    ) -> Result<Step> {
        match &mut self.transfer {
            Some(Transfer::Mail(mail)) if !mail.sent => {
                mail.advance(id, &self.envelope, queue, mailer.ok_or(EINVAL)?)
            }
            Some(Transfer::Chunk(transfer)) => {
                transfer.advance(id, &self.envelope, queue, &mut self.chunk, geometry)
            }
            Some(Transfer::Mail(_)) | None => Err(EINVAL),
        }
    }

    /// A reply to a request in a chunk has come over connection `cid`.
    pub(crate) fn answer<H: Handler>(
        &mut self,
        completion: &Completion<'_, H>,
        cid: usize,
        errno: u16,
        new_key: Option<u32>,
    ) -> Result<Answered, Cause> {
        let Some(Transfer::Chunk(transfer)) = &mut self.transfer else {
            return Err(STRAY.into());
        };
        if !transfer.awaits_reply() || self.envelope.cid != cid {
            return Err(STRAY.into());
        }
        if let (Some(remote), Some(key)) = (&mut self.chunk.remote, new_key) {
            remote.key = key;
        }
        if transfer.answer(self.envelope.direction, errno) {
            return Ok(Answered::NeedsStep);
        }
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
        let Some(Transfer::Chunk(transfer)) = &mut self.transfer else {
            return None;
        };
        let ended = transfer.settle(&mut self.chunk, completion)?;
        self.transfer = None;
        Some(ended)
    }

    /// How much data comes by mail if the request succeeds.
    #[inline]
    pub(crate) fn mailed_reply_len(&self) -> usize {
        match (&self.transfer, self.envelope.direction) {
            (Some(Transfer::Mail(mail)), Direction::Read) => mail.payload.len(),
            (Some(Transfer::Chunk(_)) | None, _) | (_, Direction::Write) => 0,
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
        let expected = match reply.errno {
            0 => self.mailed_reply_len(),
            _ => 0,
        };
        let sent = matches!(&self.transfer, Some(Transfer::Mail(mail)) if mail.sent);
        if !sent || self.envelope.cid != cid {
            return Err(STRAY.into());
        }
        if usize::from(reply.data_len) != expected {
            return Err(Violation("reply of the wrong length").into());
        }
        match self.transfer.take() {
            Some(Transfer::Mail(mail)) => Ok(mail.payload),
            Some(Transfer::Chunk(_)) | None => Err(EINVAL.into()),
        }
    }

    /// Takes the request off a closed link, with its errno if it had been answered.
    pub(crate) fn evict(&mut self, quiet: &Quiet<'_>) -> Option<(Payload, Option<u16>)> {
        match self.transfer.take()? {
            Transfer::Mail(mail) => Some((mail.payload, None)),
            Transfer::Chunk(transfer) => transfer.evict(&mut self.chunk, quiet),
        }
    }
}
