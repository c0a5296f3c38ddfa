// SPDX-License-Identifier: GPL-2.0

//! Stands in for `rtrs/common/mailbox.rs`. In place of the rings' memory, it tracks who owns it.

use crate::{
    fabric::{Body, Content, End, Packet, Tag},
    world::World,
    Invariant,
};
use rtrs_proto::{
    imm::Imm,
    mailbox::{Notice, Pacer, Rings, HEADER_LEN},
};
use std::{collections::VecDeque, mem, ops::Range};

/// A header, and what follows it.
pub(crate) type Record = ([u8; HEADER_LEN], Content);

pub(crate) struct Batch {
    /// Where the sender has put it.
    bytes: Range<usize>,
    pub(crate) records: Vec<Record>,
}

pub(crate) struct Mailbox {
    rings: Rings,
    pacer: Pacer,
    open: Vec<Record>,
    /// The batches in the peer's ring that the peer has not copied out.
    unread: VecDeque<Range<usize>>,
}

impl Mailbox {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            rings: Rings::new(size, size).unwrap(),
            pacer: Pacer::default(),
            open: Vec::new(),
            unread: VecDeque::new(),
        }
    }

    fn batch(&mut self, bytes: Range<usize>) -> Body {
        self.unread.push_back(bytes.clone());
        let records = mem::take(&mut self.open);
        Body::Batch(Batch { bytes, records })
    }
}

impl World<'_> {
    fn mailbox(&mut self, end: End) -> &mut Mailbox {
        self.queue_pair(end).mailbox.as_mut().unwrap()
    }

    fn reserve(&mut self, end: End, len: usize) -> bool {
        let size = self.setup.mailbox_size;
        let mailbox = self.mailbox(end);
        let Some(at) = mailbox.rings.reserve(len) else {
            return false;
        };
        let apart =
            |other: &Range<usize>| other.is_empty() || other.end <= at || at + len <= other.start;
        let free = at + len <= size && mailbox.unread.iter().all(apart);
        self.require(free, Invariant::OneOwner, "unread mail is overwritten");
        true
    }

    /// Adds a record of `len` bytes to the next batch, if there is room.
    pub(crate) fn mail(&mut self, end: End, record: Record, len: usize, others: usize) -> bool {
        let fits = self.reserve(end, len)
            || (self.mailbox(end).rings.open_len() != 0
                && self.send_batch(end, others)
                && self.reserve(end, len));
        match fits {
            true => self.mailbox(end).open.push(record),
            false => self.saw("waits for a mailbox"),
        }
        fits
    }

    /// Sends a reply with `len` bytes of data by itself, if it can.
    pub(crate) fn mail_lone(&mut self, end: End, id: u16, record: Record, len: usize) -> bool {
        if self.mailbox(end).rings.open_len() != 0
            || !self.has_room(end, 1)
            || (len != 0 && !self.reserve(end, len))
        {
            return false;
        }
        let mailbox = self.mailbox(end);
        mailbox.open.push(record);
        let (bytes, notice) = mailbox.rings.seal_lone();
        let body = mailbox.batch(bytes);
        self.send(end, Imm::LoneReply(id, notice), body);
        self.saw("lone replies");
        true
    }

    pub(crate) fn flush_mail(&mut self, end: End, others: usize, coming: Option<usize>) {
        if let Some(Mailbox { rings, pacer, .. }) = &self.queue_pair(end).mailbox {
            let cramped = !coming.is_some_and(|records| rings.has_room_for(records));
            if pacer.is_due(rings.open_len()) || (rings.owes_room() && cramped) {
                self.send_batch(end, others);
            }
        }
    }

    fn send_batch(&mut self, end: End, others: usize) -> bool {
        if !self.has_room(end, 1) {
            return false;
        }
        let mailbox = self.mailbox(end);
        let (bytes, notice) = mailbox.rings.seal();
        let tag = (!bytes.is_empty() && mailbox.pacer.leaves(others)).then_some(Tag::Mail);
        let packet = Packet::Message(Imm::Mail(notice).encode(), mailbox.batch(bytes));
        self.post(end, packet, tag);
        true
    }

    pub(crate) fn mail_completed(&mut self, end: End) {
        self.mailbox(end).pacer.completed();
    }

    /// Copies `batch` out of our ring, and returns its length.
    pub(crate) fn collect(&mut self, end: End, notice: Notice, batch: &Batch) -> Option<usize> {
        let arrived = self.mailbox(end).rings.arrived(notice);
        let bytes = self.honest(arrived)?;
        let found = bytes == batch.bytes || (bytes.is_empty() && batch.bytes.is_empty());
        self.require(found, Invariant::OneOwner, "mail is read from elsewhere");
        self.mailbox(end.peer()).unread.pop_front();
        self.mailbox(end).rings.consumed();
        Some(bytes.len())
    }
}
