// SPDX-License-Identifier: GPL-2.0

//! Extension: a small request that is copied through its connection's mailbox.

use crate::request::{Envelope, Step, Submission};
use base::{payload::Payload, prelude::*};
use rdma::SendQueue;
use rtrs::{
    proto::{
        connect::Accept,
        io::Direction,
        mailbox::{RequestRecord, HEADER_LEN},
    },
    Mailbox,
};

/// A connection's mailbox, and how many requests have gone through it and are unanswered.
pub(crate) struct Mailer {
    pub(crate) mailbox: Mailbox,
    pub(crate) unanswered: usize,
}

pub(crate) struct ByMail {
    pub(crate) payload: Payload,
    pub(crate) sent: bool,
}

impl ByMail {
    /// Whether `request`, with `len` bytes of data, can go this way.
    #[inline]
    pub(crate) fn takes(terms: &Accept, request: &Submission<'_>, len: usize) -> bool {
        terms.features.mailbox && request.cid != 0 && len <= terms.max_small_io_size()
    }

    #[inline]
    pub(crate) fn advance(
        &mut self,
        id: u16,
        envelope: &Envelope,
        queue: &mut SendQueue<'_>,
        mailer: &mut Mailer,
    ) -> Result<Step> {
        let message = envelope.message.as_bytes();
        let record = RequestRecord {
            id,
            direction: envelope.direction,
            message_len: message.len() as u16,
            data_len: self.payload.len() as u16,
        };
        let Some(span) = (mailer.mailbox).reserve(queue, record.size(), mailer.unanswered)? else {
            return Ok(Step::NoRoom);
        };
        let (pages, at) = span.pages();
        pages.write(at, &record.encode())?;
        pages.write(at + HEADER_LEN, message)?;
        if envelope.direction == Direction::Write {
            self.payload.copy_to(pages, at + record.data_at())?;
        }
        self.sent = true;
        mailer.unanswered += 1;
        Ok(Step::Taken)
    }
}
