// SPDX-License-Identifier: GPL-2.0

//! One request id on one link: its buffers, and the work requests that it needs.

use crate::Direction;
use base::linux::{
    prelude::*,
    sync::{new_spinlock_irq, SetOnce, SpinLockIrq},
};
use rdma::{DmaBuffer, MemoryRegion, Remote, SendQueue, Span};
use rtrs::{
    proto::{
        connect::Accept,
        imm::Imm,
        io::{Descriptor, Message, NewKey},
        mailbox::{ReplyRecord, HEADER_LEN},
        Violation,
    },
    Cause, Mailbox,
};

/// The most work requests in a reply: data, registration and the new key.
pub(crate) const MAX_REPLY_COST: usize = 3;

/// The checked copy of a request's header.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) id: u16,
    pub(crate) cid: u16,
    pub(crate) direction: Direction,
    pub(crate) data_len: u32,
    /// It came through the mailbox, and so does its reply.
    pub(crate) by_mail: bool,
    /// Its data is in the slot's private buffer, not in the chunk.
    pub(crate) private: bool,
    /// Where a read's data goes, unless by mail.
    pub(crate) target: Remote,
    /// How much of the chunk it occupies.
    pub(crate) chunk_used: u32,
}

impl Arrival {
    /// Whether the chunk is closed to the client while the request is served.
    #[inline]
    pub(crate) fn closes_chunk(&self, terms: &Accept) -> bool {
        terms.new_keys && !self.private
    }
}

/// What else is going on on a reply's connection.
#[derive(Clone, Copy)]
pub(crate) struct Company {
    /// Requests that have not been answered.
    pub(crate) serving: usize,
    /// No other reply is in sight.
    pub(crate) alone: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Waits at the gate.
    Held,
    /// Holds the gate, and waits for the chunk's key to be invalidated.
    Invalidating,
    /// Holds the gate, and waits for the link's worker.
    Queued,
    /// Belongs to the session's handler, or waits for its reply to be sent.
    Served,
}

pub(crate) struct State {
    pub(crate) request: Option<(Phase, Arrival)>,
    /// The message of a request that could not be served at once.
    pub(crate) message: Message,
    exposure: Option<MemoryRegion>,
}

#[pin_data]
pub(crate) struct Slot {
    /// Memory that the client writes to. Each link has its own, so that no late packet of a lost
    /// path can land in a request that came over another.
    chunk: SetOnce<DmaBuffer>,
    /// Small requests are served from here, out of the client's reach.
    private: Option<DmaBuffer>,
    /// Where a new key or a grant is sent from.
    note: DmaBuffer,
    #[pin]
    pub(crate) state: SpinLockIrq<State>,
}

impl Slot {
    pub(crate) fn new(private: Option<DmaBuffer>, note: DmaBuffer) -> Result<Pin<KBox<Self>>> {
        let state = State {
            request: None,
            message: Message::default(),
            exposure: None,
        };
        let slot = pin_init!(Self {
            chunk: SetOnce::new(),
            private,
            note,
            state <- new_spinlock_irq!(state),
        });
        KBox::pin_init(slot, GFP_KERNEL)
    }

    /// The private buffer or the chunk.
    #[inline]
    pub(crate) fn buffer(&self, private: bool) -> Result<&DmaBuffer, Violation> {
        let buffer = match private {
            true => self.private.as_ref(),
            false => self.chunk.as_ref(),
        };
        buffer.ok_or(Violation("request in a chunk that was not granted"))
    }

    /// Opens a new chunk, with one work request, and describes it.
    pub(crate) fn open_chunk(
        &self,
        queue: &mut SendQueue<'_>,
        (chunk, mut exposure): (DmaBuffer, MemoryRegion),
    ) -> Result<Descriptor> {
        queue.register(&mut exposure)?;
        let descriptor = rtrs::describe(exposure.remote(), chunk.size());
        self.state.lock().exposure = Some(exposure);
        self.chunk.populate(chunk);
        Ok(descriptor)
    }

    /// Tells the client of chunk `id`, with one work request.
    pub(crate) fn grant(&self, queue: &mut SendQueue<'_>, id: u16, chunk: &Descriptor) -> Result {
        self.send_note(queue, &chunk.encode(), Imm::Grant(id.into()))
    }

    fn send_note(&self, queue: &mut SendQueue<'_>, bytes: &[u8], immediate: Imm) -> Result {
        let note = self.note.at(0, bytes.len())?;
        note.write(bytes)?;
        queue.send(note, Some(immediate.encode()))
    }

    /// Closes the chunk; the completion is tagged with `id`. Returns false if there is no room.
    pub(crate) fn invalidate(&self, queue: &mut SendQueue<'_>, id: u16) -> Result<bool, Cause> {
        if queue.room() == 0 {
            return Ok(false);
        }
        queue.invalidate(
            self.state.lock().exposure.as_ref().ok_or(EINVAL)?,
            id.into(),
        )?;
        Ok(true)
    }

    /// Sends the reply and frees the slot. Returns false if there is no room for all of it.
    #[inline(always)]
    pub(crate) fn reply(
        &self,
        queue: &mut SendQueue<'_>,
        mailbox: Option<&mut Mailbox>,
        company: Company,
        terms: &Accept,
        errno: u16,
    ) -> Result<bool, Cause> {
        let mut state = self.state.lock();
        let (_, arrival) = state.request.ok_or(EINVAL)?;
        let data = match (arrival.direction, errno, arrival.data_len as usize) {
            (Direction::Read, 0, len @ 1..) => Some(self.buffer(arrival.private)?.at(0, len)?),
            _ => None,
        };
        let sent = match mailbox.filter(|_| arrival.by_mail) {
            Some(mailbox) => Self::mail(queue, mailbox, company, &arrival, data, errno)?,
            None => self.post(queue, &mut state, terms, &arrival, data, errno)?,
        };
        if sent {
            state.request = None;
        }
        Ok(sent)
    }

    #[inline]
    fn mail(
        queue: &mut SendQueue<'_>,
        mailbox: &mut Mailbox,
        company: Company,
        arrival: &Arrival,
        data: Option<Span<'_>>,
        errno: u16,
    ) -> Result<bool> {
        if company.alone && errno == 0 && mailbox.send_lone(queue, arrival.id, data)? {
            return Ok(true);
        }
        let record = ReplyRecord {
            id: arrival.id,
            errno,
            data_len: data.map_or(0, |_| arrival.data_len as u16),
        };
        let Some(span) = mailbox.reserve(queue, record.size(), company.serving)? else {
            return Ok(false);
        };
        let (pages, at) = span.pages();
        pages.write(at, &record.encode())?;
        if let Some((source, from)) = data.map(|data| data.pages()) {
            pages.copy_from(at + HEADER_LEN, source, from, record.data_len.into())?;
        }
        Ok(true)
    }

    #[inline(always)]
    fn post(
        &self,
        queue: &mut SendQueue<'_>,
        state: &mut State,
        terms: &Accept,
        arrival: &Arrival,
        data: Option<Span<'_>>,
        errno: u16,
    ) -> Result<bool, Cause> {
        let (id, reopens) = (arrival.id, arrival.closes_chunk(terms));
        // Without a key to return, the reply rides on the data.
        let cost = 1 + usize::from(terms.new_keys && data.is_some()) + usize::from(reopens);
        if queue.room() < cost {
            return Ok(false);
        }
        let used = self.buffer(false)?.at(0, arrival.chunk_used as usize)?;
        used.sync_for_device(queue.domain())?;

        let reply = Imm::Reply {
            id: id.into(),
            errno,
        };
        if !terms.new_keys {
            let target = data.map_or(Remote::default(), |_| arrival.target);
            queue.write(data, target, Some(reply.encode()), None)?;
            return Ok(true);
        }
        if data.is_some() {
            queue.write(data, arrival.target, None, None)?;
        }
        let exposure = state.exposure.as_mut().ok_or(EINVAL)?;
        if reopens {
            queue.register(exposure)?;
        }
        let key = exposure.remote().key;
        self.send_note(queue, &NewKey { id, key }.encode(), reply)?;
        Ok(true)
    }
}
