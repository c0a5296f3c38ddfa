// SPDX-License-Identifier: GPL-2.0

//! The header of what we send.

use super::{
    plan::ReplyForm, Segment, ERR_CHUNK, MAX_SEGMENTS, PLAIN_HEADER, RDMA_ERROR, RDMA_MSG,
    RDMA_NOMSG, VERSION,
};

/// The size of the longest header.
pub const MAX_HEADER: usize = PLAIN_HEADER + 8 + MAX_SEGMENTS * (24 + 16);

/// Up to [`MAX_SEGMENTS`] segments.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chunk {
    segments: [Segment; MAX_SEGMENTS],
    count: usize,
}

impl Chunk {
    /// Adds a segment, if there is room.
    pub fn push(&mut self, segment: Segment) -> Option<()> {
        *self.segments.get_mut(self.count)? = segment;
        self.count += 1;
        Some(())
    }

    /// Removes all.
    pub fn clear(&mut self) {
        self.count = 0;
    }

    /// Those that have been added.
    pub fn segments(&self) -> &[Segment] {
        self.segments.get(..self.count).unwrap_or_default()
    }
}

/// The header of a call, or of the answer to a callback.
#[derive(Clone, Copy, Debug)]
pub struct Header<'a> {
    /// That of the RPC.
    pub xid: u32,
    /// How many a call asks for, or an answer grants.
    pub credits: u32,
    /// Where the read chunk belongs, and that chunk. At zero, it is the whole call.
    pub read: Option<(u32, &'a Chunk)>,
    /// The chunk for the reply.
    pub written: Option<(ReplyForm, &'a Chunk)>,
}

impl Header<'_> {
    /// Writes it to the start of `room`, and returns that part.
    pub fn encode<'a>(&self, room: &'a mut [u8; MAX_HEADER]) -> &'a [u8] {
        let mut writer = Writer(room);
        let kind = match self.read {
            Some((0, _)) => RDMA_NOMSG,
            Some(_) | None => RDMA_MSG,
        };
        writer.words([self.xid, VERSION, self.credits, kind]);
        if let Some((position, chunk)) = self.read {
            for segment in chunk.segments() {
                writer.words([1, position]);
                writer.segment(segment);
            }
        }
        writer.words([0]);
        match self.written {
            Some((ReplyForm::WriteChunk, chunk)) => {
                writer.chunk(chunk);
                writer.words([0, 0]);
            }
            Some((ReplyForm::ReplyChunk, chunk)) => {
                writer.words([0]);
                writer.chunk(chunk);
            }
            Some((ReplyForm::Inline, _)) | None => writer.words([0, 0]),
        }
        let len = MAX_HEADER - writer.0.len();
        room.get(..len).unwrap_or_default()
    }
}

/// The answer to callback `xid`, whose chunks we do not take. It grants that many `credits`.
pub fn chunk_error(xid: u32, credits: u32) -> [u8; 20] {
    let mut bytes = [0; 20];
    Writer(&mut bytes).words([xid, VERSION, credits, RDMA_ERROR, ERR_CHUNK]);
    bytes
}

/// The room that is left. Two full chunks fit, so no word is ever dropped.
struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    #[inline]
    fn words<const N: usize>(&mut self, words: [u32; N]) {
        if let Some((place, rest)) = core::mem::take(&mut self.0).split_at_mut_checked(4 * N) {
            place.copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
            self.0 = rest;
        }
    }

    fn segment(&mut self, &Segment { key, len, address }: &Segment) {
        self.words([key, len, (address >> 32) as u32, address as u32]);
    }

    fn chunk(&mut self, chunk: &Chunk) {
        self.words([1, chunk.count as u32]);
        for segment in chunk.segments() {
            self.segment(segment);
        }
    }
}
