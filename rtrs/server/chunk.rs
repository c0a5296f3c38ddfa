// SPDX-License-Identifier: GPL-2.0

//! Requests that the client writes into a chunk, and their replies.

use crate::slot::{Arrival, ByChunk, Incoming, Reply, Slot, Storage, Via};
use base::prelude::*;
use rdma::{MemoryRegion, ProtectionDomain, Remote, SendQueue};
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
    slot: &'a Slot,
    (id, offset): (u16, u32),
    cid: u16,
    terms: &Accept,
    domain: &ProtectionDomain,
) -> Result<Incoming<'a>, Cause> {
    let chunk = slot.buffer(Storage::OpenChunk)?;
    let end = chunk.size().min(offset as usize + MAX_HEADER);
    let mut bytes = [0; MAX_HEADER];
    let span = chunk.span(offset as usize..end)?;
    let bytes = bytes.get_mut(..span.size()).ok_or(ERANGE)?;
    span.sync_for_cpu(domain)?;
    span.read(bytes)?;
    let (header, layout) = Header::decode(bytes, offset)?;
    let message = chunk.span(layout.message_at as usize..offset as usize)?;

    let storage = match terms.new_keys {
        false => Storage::OpenChunk,
        // For little data, a copy costs less than invalidating the key and registering a new one.
        true if layout.data_len as usize <= terms.max_small_io_size() => Storage::Private,
        true => Storage::ClosedChunk,
    };
    let data = chunk.at(0, layout.data_len as usize)?;
    let writes = header.direction == Direction::Write && layout.data_len != 0;
    // The data lies just before the message. That of a chunk which will be closed is synced then.
    match writes && storage != Storage::ClosedChunk {
        true => chunk.at(0, offset as usize)?.sync_for_cpu(domain)?,
        false => message.sync_for_cpu(domain)?,
    }
    let target = (header.buffer.as_ref()).map_or(Remote::default(), rtrs::target);
    let used = end as u32;
    Ok(Incoming {
        arrival: Arrival {
            id,
            cid,
            direction: header.direction,
            data_len: layout.data_len,
            storage,
            via: Via::Chunk(ByChunk { target, used }),
        },
        message,
        data: (writes && storage == Storage::Private).then_some(data),
    })
}

/// Closes the chunk; the completion is tagged with `id`. Returns false if there is no room.
pub(crate) fn invalidate(queue: &mut SendQueue<'_>, slot: &Slot, id: u16) -> Result<bool, Cause> {
    if queue.room() == 0 {
        return Ok(false);
    }
    queue.invalidate(slot.state.lock().region.as_ref().ok_or(EINVAL)?, id.into())?;
    Ok(true)
}

/// Sends `reply`, and gives the chunk back. Returns false if there is no room for all of that.
#[inline(always)]
pub(crate) fn reply(
    queue: &mut SendQueue<'_>,
    Reply { id, errno, data }: Reply<'_>,
    (ByChunk { target, used }, storage): (ByChunk, Storage),
    slot: &Slot,
    region: Option<&mut MemoryRegion>,
) -> Result<bool, Cause> {
    let sends_key = storage != Storage::OpenChunk;
    let reopens = storage == Storage::ClosedChunk;
    // Without a key to return, the reply rides on the data.
    let cost = 1 + usize::from(sends_key && data.is_some()) + usize::from(reopens);
    if queue.room() < cost {
        return Ok(false);
    }
    let used = slot.buffer(Storage::OpenChunk)?.at(0, used as usize)?;
    used.sync_for_device(queue.domain())?;

    let reply = Imm::Reply {
        id: id.into(),
        errno,
    };
    if !sends_key {
        let target = data.map_or(Remote::default(), |_| target);
        queue.write(data, target, Some(reply.encode()), None)?;
        return Ok(true);
    }
    if data.is_some() {
        queue.write(data, target, None, None)?;
    }
    let region = region.ok_or(EINVAL)?;
    if reopens {
        queue.register(region)?;
    }
    let key = region.remote().key;
    send_note(queue, slot, &NewKey { id, key }.encode(), reply)?;
    Ok(true)
}

/// Sends a new key or a grant, with one work request.
pub(crate) fn send_note(queue: &mut SendQueue<'_>, slot: &Slot, bytes: &[u8], imm: Imm) -> Result {
    let note = slot.note.at(0, bytes.len())?;
    note.write(bytes)?;
    queue.send(note, Some(imm.encode()))
}
