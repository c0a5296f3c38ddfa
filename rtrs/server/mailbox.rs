// SPDX-License-Identifier: GPL-2.0

//! Extension: requests that come in batches through a connection's mailbox, and their replies.

use crate::slot::{Arrival, Incoming, MessageCopy, Reply, Storage, Via};
use base::prelude::*;
use core::ops::Range;
use rdma::{DmaBuffer, SendQueue, Span};
use rtrs::{
    proto::{
        io::Direction,
        mailbox::{ReplyRecord, RequestRecord, HEADER_LEN},
    },
    Cause, Mailbox,
};

/// The checked header of the first request in the part `rest` of the `inbox`.
#[inline(always)]
pub(crate) fn header(inbox: &DmaBuffer, rest: &Range<usize>) -> Result<RequestRecord, Cause> {
    let mut header = [0; HEADER_LEN];
    inbox.span(rest.clone())?.read(&mut header)?;
    Ok(RequestRecord::decode(header, rest.len())?)
}

/// The request from connection `cid` whose header, `record`, lies at `offset` in the `inbox`.
#[inline(always)]
pub(crate) fn read<'a>(
    inbox: &'a DmaBuffer,
    offset: usize,
    record: RequestRecord,
    cid: u16,
    copy: &'a mut MessageCopy,
) -> Result<Incoming<'a>, Cause> {
    let message = copy.room(record.message_len.into())?;
    (inbox.at(offset + HEADER_LEN, message.len())?).read(message)?;
    Ok(Incoming {
        arrival: Arrival {
            id: record.id,
            cid,
            direction: record.direction,
            data_len: record.data_len.into(),
            storage: Storage::Private,
            via: Via::Mailbox,
        },
        message,
        data: match record.direction {
            Direction::Write => Some(inbox.at(offset + record.data_at(), record.data_len.into())?),
            Direction::Read => None,
        },
    })
}

/// Adds a reply and its `data` to the next batch, beside that many `others` in progress, or sends
/// it at once if it is `alone`. Returns false if there is no room.
#[inline(always)]
pub(crate) fn reply(
    queue: &mut SendQueue<'_>,
    Reply { id, errno, .. }: Reply,
    data: Option<Span<'_>>,
    mailbox: &mut Mailbox,
    others: usize,
    alone: bool,
) -> Result<bool> {
    if alone && errno == 0 && mailbox.send_lone(queue, id, data)? {
        return Ok(true);
    }
    let record = ReplyRecord {
        id,
        errno,
        data_len: data.map_or(0, |data| data.size() as u16),
    };
    let Some(span) = mailbox.reserve(queue, record.size(), others)? else {
        return Ok(false);
    };
    let (pages, at) = span.pages();
    pages.write(at, &record.encode())?;
    if let Some(data) = data {
        // The client cannot use the id again, and so the buffer, before it has this reply.
        mailbox.fill(queue, at + HEADER_LEN, data)?;
    }
    Ok(true)
}
