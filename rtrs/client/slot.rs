// SPDX-License-Identifier: GPL-2.0

//! One request id on one link, and the request that has it, whichever way that travels.

use crate::{
    abandoned::{Abandoned, Stage},
    by_chunk::{ByChunk, Chunk},
    by_mail::{ByMail, Mailer},
    request::{Class, Envelope, Outcome, Refusal, Step, Submission},
};
use base::{payload::Payload, prelude::*};
use rdma::{Completion, DmaBuffer, Handler, ProtectionDomain, Quiet, SendQueue};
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
    Abandoned(Abandoned),
}

/// A request that was on a closed link.
pub(crate) enum Evicted {
    Unanswered(Payload),
    /// With this errno.
    Answered(Payload, u16),
    Abandoned(Option<Payload>),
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
    ) -> Result<Class, (Refusal, Payload)> {
        if self.transfer.is_some() || self.envelope.message.set(request.message).is_err() {
            return Err((Refusal::Invalid, payload));
        }
        let (direction, sent) = (request.direction, false);
        let (transfer, class) = if ByMail::takes(terms, request, payload.len()) {
            (Transfer::Mail(ByMail { payload, sent }), Class::Mail)
        } else {
            let transfer = ByChunk::new(&mut self.chunk, domain, direction, payload)?;
            (
                Transfer::Chunk(transfer),
                ByChunk::class(&self.chunk, direction),
            )
        };
        self.transfer = Some(transfer);
        (self.envelope.cid, self.envelope.direction) = (request.cid, direction);
        Ok(class)
    }

    /// Takes the step for which the request was queued.
    #[inline(always)]
    pub(crate) fn advance(
        &mut self,
        id: u16,
        (geometry, sink): (Geometry, &DmaBuffer),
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
            Some(Transfer::Abandoned(abandoned)) => {
                let step = abandoned.advance(id, queue, &mut self.chunk, sink)?;
                self.transfer.take_if(|_| matches!(step, Step::Dropped));
                Ok(step)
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
    ) -> Result<Outcome, Cause> {
        let outcome = match &mut self.transfer {
            _ if self.envelope.cid != cid => return Err(STRAY.into()),
            Some(Transfer::Chunk(transfer)) if transfer.awaits_reply() => {
                match transfer.answer(self.envelope.direction, errno) {
                    true => Outcome::NeedsStep,
                    false => self.settle(completion),
                }
            }
            Some(Transfer::Abandoned(it)) if !it.by_mail && it.awaits_reply() => it.answer(),
            Some(_) | None => return Err(STRAY.into()),
        };
        if let (Some(remote), Some(key)) = (&mut self.chunk.remote, new_key) {
            remote.key = key;
        }
        Ok(self.empty_after(outcome))
    }

    /// Ends an answered request if the adapter has let go of its payload.
    pub(crate) fn settle<H: Handler>(&mut self, completion: &Completion<'_, H>) -> Outcome {
        let outcome = match &mut self.transfer {
            Some(Transfer::Chunk(transfer)) => (transfer.settle(&mut self.chunk, completion))
                .map_or(Outcome::Pending, |(payload, errno)| {
                    Outcome::Ended(payload, errno)
                }),
            Some(Transfer::Abandoned(abandoned)) => abandoned.settle(&mut self.chunk, completion),
            Some(Transfer::Mail(_)) | None => Outcome::Pending,
        };
        self.empty_after(outcome)
    }

    #[inline]
    fn empty_after(&mut self, outcome: Outcome) -> Outcome {
        if let Outcome::Ended(..)
        | Outcome::Abandoned {
            needs_step: false, ..
        } = outcome
        {
            self.transfer = None;
        }
        outcome
    }

    /// How much data comes by mail if the request succeeds.
    #[inline]
    pub(crate) fn mailed_reply_len(&self) -> usize {
        match &self.transfer {
            _ if self.envelope.direction == Direction::Write => 0,
            Some(Transfer::Mail(mail)) => mail.payload.len(),
            Some(Transfer::Abandoned(abandoned)) if abandoned.by_mail => abandoned.len,
            Some(_) | None => 0,
        }
    }

    /// A reply has come through the mailbox of connection `cid`. Ends the request, but leaves it
    /// to the caller to copy the data. One that was abandoned has no payload.
    #[inline]
    pub(crate) fn answer_mail(
        &mut self,
        cid: usize,
        reply: &ReplyRecord,
    ) -> Result<Option<Payload>, Cause> {
        let expected = match reply.errno {
            0 => self.mailed_reply_len(),
            _ => 0,
        };
        let sent = match &self.transfer {
            Some(Transfer::Mail(mail)) => mail.sent,
            Some(Transfer::Abandoned(it)) => it.by_mail && it.awaits_reply(),
            Some(Transfer::Chunk(_)) | None => false,
        };
        if !sent || self.envelope.cid != cid {
            return Err(STRAY.into());
        }
        if usize::from(reply.data_len) != expected {
            return Err(Violation("reply of the wrong length").into());
        }
        Ok(match self.transfer.take() {
            Some(Transfer::Mail(mail)) => Some(mail.payload),
            Some(_) | None => None,
        })
    }

    /// If its request waits for its chunk, returns the list that it must now be put on.
    pub(crate) fn unpark(&mut self) -> Option<Class> {
        let Some(Transfer::Chunk(transfer)) = &mut self.transfer else {
            return None;
        };
        (transfer.unpark()).then(|| ByChunk::class(&self.chunk, self.envelope.direction))
    }

    /// Forgets the chunk, unless it is in use. Returns whether it has.
    pub(crate) fn forget_chunk(&mut self) -> bool {
        let unused = matches!(self.transfer, Some(Transfer::Mail(_)) | None);
        self.chunk.remote.take_if(|_| unused);
        unused
    }

    /// Whether it has a request's payload.
    pub(crate) fn has_payload(&self) -> bool {
        match &self.transfer {
            Some(Transfer::Abandoned(_)) => self.chunk.data.payload_len().is_some(),
            other => other.is_some(),
        }
    }

    /// Gives up on the request, whose connection has `queue`.
    ///
    /// Returns its payload, if that is free now, and whether it must be queued for a step.
    pub(crate) fn abandon(&mut self, queue: &SendQueue<'_>) -> (Option<Payload>, bool) {
        let len = self.chunk.data.payload_len().unwrap_or(0);
        let (payload, abandoned, needs_step) = match self.transfer.take() {
            Some(Transfer::Mail(ByMail { payload, sent })) => {
                let stage = if sent { Stage::Sent } else { Stage::Unsent };
                let abandoned = Abandoned::new(stage, true, payload.len());
                (Some(payload), abandoned, false)
            }
            Some(Transfer::Chunk(it)) if it.awaits_reply() && self.chunk.data.is_open() => {
                (None, Abandoned::new(Stage::ToClose, false, len), true)
            }
            Some(Transfer::Chunk(mut it)) => {
                let parked = it.unpark();
                let stage = if it.is_queued() {
                    Stage::Unsent
                } else {
                    Stage::Sent
                };
                // An answered one ends by itself, and a write may not have left yet.
                let unanswered = it.is_queued() || it.awaits_reply();
                match unanswered
                    .then(|| it.withdraw(&mut self.chunk, queue))
                    .flatten()
                {
                    Some(payload) => (Some(payload), Abandoned::new(stage, false, len), parked),
                    None => {
                        self.transfer = Some(Transfer::Chunk(it));
                        return (None, parked);
                    }
                }
            }
            Some(Transfer::Abandoned(abandoned)) => (None, abandoned, false),
            None => return (None, false),
        };
        self.transfer = Some(Transfer::Abandoned(abandoned));
        (payload, needs_step)
    }

    /// The same on a closed link. The request keeps its id until it is evicted.
    pub(crate) fn abandon_closed(&mut self, quiet: &Quiet<'_>) -> Option<Payload> {
        let payload = match self.evict(quiet)? {
            Evicted::Unanswered(payload) | Evicted::Answered(payload, _) => Some(payload),
            Evicted::Abandoned(payload) => payload,
        };
        self.transfer = Some(Transfer::Abandoned(Abandoned::new(Stage::Sent, false, 0)));
        payload
    }

    /// Takes the request off a closed link.
    pub(crate) fn evict(&mut self, quiet: &Quiet<'_>) -> Option<Evicted> {
        Some(match self.transfer.take()? {
            Transfer::Mail(mail) => Evicted::Unanswered(mail.payload),
            Transfer::Chunk(transfer) => match transfer.evict(&mut self.chunk, quiet)? {
                (payload, None) => Evicted::Unanswered(payload),
                (payload, Some(errno)) => Evicted::Answered(payload, errno),
            },
            Transfer::Abandoned(_) => Evicted::Abandoned(self.chunk.data.reclaim(quiet)),
        })
    }
}
