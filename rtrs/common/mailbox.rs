// SPDX-License-Identifier: GPL-2.0

//! Extension: the memory and the posts behind [`proto::mailbox`](crate::proto::mailbox).

use crate::{
    proto::{
        imm::Imm,
        io::Descriptor,
        mailbox::{Notice, Pacer, Rings, MIN_SIZE},
    },
    Cause,
};
use base::prelude::*;
use core::ops::Range;
use rdma::{
    Direction, DmaBuffer, MemoryRegion, Piece, ProtectionDomain, Remote, SendQueue, Span, Tag,
};

/// The tag of a batch whose completion belongs in [`Mailbox::completed`]. It is above every id.
pub const MAIL_TAG: Tag = 1 << 16;

/// The most pieces that one work request of a batch gathers. More would double the size of
/// a send queue's entries.
pub const MAIL_SEGMENTS: usize = 18;
/// Less data than this is cheaper to copy than to gather.
const MIN_GATHERED: usize = 1024;

/// The ring that the peer writes to, during the handshake.
pub struct Inbox {
    /// The ring. The peer can change it at any time: copy, then check.
    pub buffer: DmaBuffer,
    region: MemoryRegion,
}

impl Inbox {
    /// Allocates a ring of `size` bytes, or of as many as the adapter's regions hold. Sleeps.
    pub fn new(domain: &ProtectionDomain, size: usize) -> Result<Self> {
        let most = domain.limits().region_pages.saturating_mul(4096);
        let size = size.min(most.max(MIN_SIZE));
        let buffer = DmaBuffer::new(domain, size, Direction::Incoming)?;
        let region = MemoryRegion::new(domain, &buffer)?;
        Ok(Self { buffer, region })
    }

    /// Opens the ring, with one work request, and describes it for the peer.
    pub fn open(&mut self, queue: &mut SendQueue<'_>) -> Result<Descriptor> {
        queue.register(&mut self.region)?;
        Ok(crate::describe(self.region.remote(), self.buffer.size()))
    }
}

/// One connection's two rings. It lives behind the send queue's lock.
///
/// Where a method takes `others`, that is how many more requests are in progress.
pub struct Mailbox {
    rings: Rings,
    pacer: Pacer,
    /// Mirrors the peer's ring, so room that the peer has freed is free here too.
    staging: DmaBuffer,
    peer: Remote,
    /// Once the open batch has data that is not in `staging`: the part of the ring that `pieces`
    /// will fill. What comes before it has been written, and what follows is in `staging`.
    gathered: Option<Range<usize>>,
    /// It never grows.
    pieces: KVec<Piece>,
}

impl Mailbox {
    /// Pairs our ring with the peer's. Sleeps.
    pub fn new(
        domain: &ProtectionDomain,
        ours: &Inbox,
        theirs: &Descriptor,
    ) -> Result<Self, Cause> {
        let size = theirs.len as usize;
        Ok(Self {
            rings: Rings::new(ours.buffer.size(), size)?,
            pacer: Pacer::default(),
            staging: DmaBuffer::new(domain, size, Direction::Outgoing)?,
            peer: crate::target(theirs),
            gathered: None,
            pieces: KVec::with_capacity(MAIL_SEGMENTS, GFP_KERNEL)?,
        })
    }

    /// Adds a record of `len` bytes to the next batch, for the caller to fill, if there is room.
    #[inline]
    pub fn reserve(
        &mut self,
        queue: &mut SendQueue<'_>,
        len: usize,
        others: usize,
    ) -> Result<Option<Span<'_>>> {
        let mut offset = self.rings.reserve(len);
        if offset.is_none() && self.rings.open_len() != 0 && self.send(queue, others)? {
            offset = self.rings.reserve(len);
        }
        offset.map(|at| self.staging.at(at, len)).transpose()
    }

    /// Puts `data` at offset `at` of the ring, within the latest record.
    ///
    /// The adapter may fetch it from where it is, so it should stay until the peer has the record.
    #[inline]
    pub fn fill(&mut self, queue: &mut SendQueue<'_>, at: usize, data: Span<'_>) -> Result {
        // It takes two pieces, and the end of the batch one more.
        let most = queue.max_segments().min(MAIL_SEGMENTS);
        let is_full = self.pieces.len() + 3 > most;
        if data.size() < MIN_GATHERED || most < 3 || (is_full && queue.room() == 0) {
            return self.staging.at(at, data.size())?.copy_from(data);
        }
        let start = self.rings.open_start();
        let mut gathered = self.gathered.take().unwrap_or(start..start);
        if is_full {
            // So the end of a batch needs one entry of the queue, however long that is.
            queue.write_pieces(&self.pieces, self.target(gathered.start), None, None)?;
            self.pieces.clear();
            gathered.start = gathered.end;
        }
        self.gather(queue, gathered.end..at)?;
        self.pieces.push_within_capacity(queue.piece(data)?)?;
        self.gathered = Some(gathered.start..at + data.size());
        Ok(())
    }

    #[inline(always)]
    fn gather(&mut self, queue: &SendQueue<'_>, staged: Range<usize>) -> Result {
        if !staged.is_empty() {
            let piece = queue.piece(self.staging.span(staged)?)?;
            self.pieces.push_within_capacity(piece)?;
        }
        Ok(())
    }

    /// Whether [`Mailbox::flush`] is sure to have nothing to send.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.rings.open_len() == 0 && !self.rings.owes_room()
    }

    /// Sends the next batch if its time has come, or the peer needs to hear of free room.
    ///
    /// A client knows how many records are `coming` before it next sends one itself.
    #[inline]
    pub fn flush(
        &mut self,
        queue: &mut SendQueue<'_>,
        others: usize,
        coming: Option<usize>,
    ) -> Result {
        let cramped = || !coming.is_some_and(|records| self.rings.has_room_for(records));
        if self.pacer.is_due(self.rings.open_len()) || (self.rings.owes_room() && cramped()) {
            self.send(queue, others)?;
        }
        Ok(())
    }

    /// Sends the success of request `id` and its `data`, if any, by themselves. With no header
    /// before it, a page of data fills a packet exactly and needs no copy.
    ///
    /// Returns false if a batch is open or there is no room.
    #[inline]
    pub fn send_lone(
        &mut self,
        queue: &mut SendQueue<'_>,
        id: u16,
        data: Option<Span<'_>>,
    ) -> Result<bool> {
        if self.rings.open_len() != 0 || queue.room() == 0 {
            return Ok(false);
        }
        if data.is_some_and(|data| self.rings.reserve(data.size()).is_none()) {
            return Ok(false);
        }
        let (bytes, notice) = self.rings.seal_lone();
        let immediate = Imm::LoneReply(id, notice).encode();
        queue.write(data, self.target(bytes.start), Some(immediate), None)?;
        Ok(true)
    }

    fn send(&mut self, queue: &mut SendQueue<'_>, others: usize) -> Result<bool> {
        if queue.room() == 0 {
            return Ok(false);
        }
        let (bytes, notice) = self.rings.seal();
        let tag = (!bytes.is_empty() && self.pacer.leaves(others)).then_some(MAIL_TAG);
        let immediate = Some(Imm::Mail(notice).encode());
        if let Some(gathered) = self.gathered.take() {
            self.gather(queue, gathered.end..bytes.end)?;
            queue.write_pieces(&self.pieces, self.target(gathered.start), immediate, tag)?;
            self.pieces.clear();
        } else {
            let target = self.target(bytes.start);
            queue.write(Some(self.staging.span(bytes)?), target, immediate, tag)?;
        }
        Ok(true)
    }

    #[inline]
    fn target(&self, offset: usize) -> Remote {
        Remote {
            address: self.peer.address.wrapping_add(offset as u64),
            ..self.peer
        }
    }

    /// Takes in the peer's notice, and returns where its batch lies in our ring.
    #[inline]
    pub fn arrived(&mut self, notice: Notice) -> Result<Range<usize>, Cause> {
        Ok(self.rings.arrived(notice)?)
    }

    /// That batch has been copied out.
    #[inline]
    pub fn consumed(&mut self) {
        self.rings.consumed();
    }

    /// A work request tagged [`MAIL_TAG`] has completed.
    #[inline]
    pub fn completed(&mut self) {
        self.pacer.completed();
    }
}
