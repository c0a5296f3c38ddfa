// SPDX-License-Identifier: GPL-2.0

//! Requests that the client writes into a chunk, and their replies.

use crate::slot::{
    Arrival, ByChunk, Incoming, MessageCopy, Private, Reply, Slot, State, Storage, Via,
};
use base::prelude::*;
use rdma::{ProtectionDomain, Remote, SendQueue};
use rtrs::{
    proto::{
        connect::Accept,
        imm::Imm,
        io::{Direction, Header, NewKey, MAX_HEADER},
    },
    Cause,
};

/// The most work requests in a reply: data, registration and the new key.
pub(crate) const MAX_REPLY_COST: usize = 3;

/// The request from connection `cid` whose header lies at `offset` in chunk `id`, that of `slot`.
#[inline(always)]
pub(crate) fn read<'a>(
    slot: &Slot,
    (id, offset): (u16, u32),
    cid: u16,
    terms: &Accept,
    domain: &ProtectionDomain,
    copy: &'a mut MessageCopy,
) -> Result<Incoming<'a>, Cause> {
    let mut state = slot.state.lock();
    state.expect_free()?;
    let (chunk, at) = (state.chunk()?, offset as usize);
    let end = chunk.memory().size().min(at + MAX_HEADER);
    let mut bytes = [0; MAX_HEADER];
    let bytes = bytes.get_mut(..end.saturating_sub(at)).ok_or(ERANGE)?;
    chunk.sync_for_cpu(at..end, domain)?;
    chunk.memory().read(at, bytes)?;
    let (header, layout) = Header::decode(bytes, offset)?;
    let (message_at, data_len) = (layout.message_at as usize, layout.data_len as usize);

    let fits = |private: &Private| data_len <= private.buffer.size();
    let storage = match terms.new_keys {
        false => Storage::OpenChunk,
        // For little data, a copy costs less than invalidating the key and registering a new one.
        true if data_len <= terms.max_small_io_size() => Storage::Private,
        // A read needs no copy at all.
        true if header.direction == Direction::Read && slot.private().is_ok_and(fits) => {
            Storage::Private
        }
        true => Storage::ClosedChunk,
    };
    let writes = header.direction == Direction::Write && layout.data_len != 0;
    // The data lies just before the message. That of a chunk which will be closed is synced then.
    let early = writes && storage != Storage::ClosedChunk;
    chunk.sync_for_cpu(if early { 0 } else { message_at }..at, domain)?;
    let message = copy.room(header.message_len.into())?;
    chunk.memory().read(message_at, message)?;
    if writes && storage == Storage::Private {
        let (pages, start) = slot.private()?.buffer.at(0, data_len)?.pages();
        chunk.memory().copy_to(pages, start, data_len)?;
    }
    let target = (header.buffer.as_ref()).map_or(Remote::default(), rtrs::target);
    let used = end as u32;
    let keeps_key = storage == Storage::Private && terms.features.mailbox;
    let sends_key = terms.new_keys && !keeps_key;
    Ok(Incoming {
        arrival: Arrival {
            id,
            cid,
            direction: header.direction,
            data_len: layout.data_len,
            storage,
            via: Via::Chunk(ByChunk {
                target,
                used,
                sends_key,
            }),
        },
        message,
        data: None,
    })
}

/// Sends `reply` to the request `arrival`, and gives the chunk back. Returns false if there is no
/// room for all of that.
#[inline(always)]
pub(crate) fn reply(
    queue: &mut SendQueue<'_>,
    Reply { id, errno, len }: Reply,
    (arrival, by): (&Arrival, ByChunk),
    slot: &Slot,
    State { chunk, sent, .. }: &mut State,
) -> Result<bool, Cause> {
    let (chunk, cid) = (chunk.as_mut().ok_or(EINVAL)?, arrival.cid.into());
    let is_private = arrival.storage == Storage::Private;
    let ByChunk {
        target,
        used,
        sends_key,
    } = by;
    let reopens = arrival.storage == Storage::ClosedChunk;
    let target_at = |offset: usize| Remote {
        address: target.address.wrapping_add(offset as u64),
        ..target
    };
    // A chunk that is not contiguous may have more pieces than the send queue has entries.
    while !is_private && chunk.contiguous(*sent..len) < len - *sent {
        if queue.room() == 0 {
            return Ok(false);
        }
        let piece = *sent..*sent + chunk.contiguous(*sent..len);
        chunk.write(queue, cid, piece.clone(), target_at(*sent), None)?;
        *sent = piece.end;
    }
    // Without a key to return, the reply rides on the data.
    let cost = 1 + usize::from(sends_key && len != 0) + usize::from(reopens);
    if queue.room() < cost {
        return Ok(false);
    }
    let rest = core::mem::take(sent)..len;
    let untouched = match is_private && arrival.direction == Direction::Read {
        true => arrival.data_len as usize,
        false => rest.start,
    };
    chunk.sync_for_device(untouched..used as usize, queue.domain())?;

    let reply = Imm::Reply {
        id: id.into(),
        errno,
    };
    let (target, immediate) = (target_at(rest.start), (!sends_key).then(|| reply.encode()));
    match len {
        0 if sends_key => (),
        0 => queue.write(None, Remote::default(), immediate, None)?,
        _ if is_private => queue.write(
            Some(slot.private()?.buffer.at(0, len)?),
            target,
            immediate,
            None,
        )?,
        _ => chunk.write(queue, cid, rest, target, immediate)?,
    }
    if reopens {
        chunk.register(queue, cid)?;
    }
    if sends_key {
        let key = chunk.remote().key;
        send_note(queue, slot, &NewKey { id, key }.encode(), reply)?;
    }
    Ok(true)
}

/// Sends a new key or a grant, with one work request.
pub(crate) fn send_note(queue: &mut SendQueue<'_>, slot: &Slot, bytes: &[u8], imm: Imm) -> Result {
    let note = slot.note.at(0, bytes.len())?;
    note.write(bytes)?;
    queue.send(note, Some(imm.encode()))
}
