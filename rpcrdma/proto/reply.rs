// SPDX-License-Identifier: GPL-2.0

//! What the server sends, and where its bytes belong.

use super::{
    call::Chunk,
    ensure,
    plan::{ReplyForm, Shape},
    Violation, ERR_CHUNK, ERR_VERS, RDMA_ERROR, RDMA_MSG, RDMA_NOMSG, VERSION,
};

/// The second word of an RPC message says which way it goes.
const RPC_CALL: u32 = 0;
/// A key, a length and an address.
const SEGMENT_LEN: usize = 16;

#[derive(Clone, Copy, Debug)]
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline(always)]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Violation> {
        let (bytes, rest) = (self.0.split_first_chunk()).ok_or(Violation("short header"))?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline(always)]
    fn word(&mut self) -> Result<u32, Violation> {
        self.bytes().map(u32::from_be_bytes)
    }

    fn present(&mut self) -> Result<bool, Violation> {
        match self.word()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Violation("malformed chunk list")),
        }
    }

    /// Passes over a write chunk or a reply chunk.
    fn skip_chunk(&mut self) -> Option<()> {
        let len = (self.word().ok()? as usize).checked_mul(SEGMENT_LEN)?;
        self.0 = self.0.get(len..)?;
        Some(())
    }

    /// Reads a chunk that is being returned, and says how many bytes were written to its start.
    #[inline(always)]
    fn chunk(&mut self, offered: Option<&Chunk>) -> Result<usize, Violation> {
        let offered = offered.ok_or(Violation("chunk that was not offered"))?;
        let segments = offered.segments().get(..self.word()? as usize);
        let (mut written, mut full) = (0, true);
        for segment in segments.ok_or(Violation("more segments than were offered"))? {
            let (key, len) = (self.word()?, self.word()?);
            let address = u64::from_be_bytes(self.bytes()?);
            let same = (key, address) == (segment.key, segment.address);
            ensure(same || len == 0, "segment that was not offered")?;
            ensure(len <= segment.len, "segment is longer than was offered")?;
            ensure(full || len == 0, "chunk has a gap")?;
            full = len == segment.len;
            written += len as usize;
        }
        Ok(written)
    }
}

/// A call by the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callback<'a> {
    /// Its RPC message.
    Inline(&'a [u8]),
    /// It must be answered with [`chunk_error`](super::call::chunk_error).
    WithChunks,
}

/// A message whose first four words are good.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// That of its RPC.
    pub xid: u32,
    /// How many a reply grants, unchecked.
    pub credits: u32,
    kind: u32,
    rest: Reader<'a>,
}

impl<'a> Message<'a> {
    /// An error here is the connection's, since no RPC can be blamed.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Violation> {
        let mut rest = Reader(bytes);
        let [xid, version, credits, kind] =
            [rest.word()?, rest.word()?, rest.word()?, rest.word()?];
        ensure(version == VERSION || kind == RDMA_ERROR, "unknown version")?;
        Ok(Self {
            xid,
            credits,
            kind,
            rest,
        })
    }

    /// What it is, if it is a call by the server. Its xid says nothing: each end chooses its own.
    pub fn callback(&self) -> Option<Callback<'a>> {
        let mut rest = self.rest;
        if self.kind == RDMA_NOMSG {
            // Only a call has a read chunk, which at position zero holds all of it.
            let is_long_call = (rest.word(), rest.word()) == (Ok(1), Ok(0));
            return is_long_call.then_some(Callback::WithChunks);
        }
        let lists_len = rest.0.len();
        while rest.present().ok()? {
            rest.bytes::<{ 4 + SEGMENT_LEN }>().ok()?;
        }
        while rest.present().ok()? {
            rest.skip_chunk()?;
        }
        if rest.present().ok()? {
            rest.skip_chunk()?;
        }
        let body = rest.0;
        let is_call = (rest.word(), rest.word()) == (Ok(self.xid), Ok(RPC_CALL));
        (self.kind == RDMA_MSG && is_call).then_some(match lists_len - body.len() {
            12 => Callback::Inline(body),
            _ => Callback::WithChunks,
        })
    }

    /// Checks it as the reply to a call that offered `chunk` in that `form`, and returns its
    /// inline part and where everything goes. An error here fails that RPC.
    pub fn reply(
        &self,
        shape: &Shape,
        form: ReplyForm,
        chunk: &Chunk,
    ) -> Result<(&'a [u8], Placement), Violation> {
        let mut rest = self.rest;
        if self.kind == RDMA_ERROR {
            return Err(Violation(match rest.word()? {
                ERR_VERS => "the server does not speak RPC-over-RDMA version 1",
                ERR_CHUNK => "the server could not use the call's chunks",
                _ => "the server reports an unknown error",
            }));
        }
        ensure(matches!(self.kind, RDMA_MSG | RDMA_NOMSG), "unknown type")?;
        ensure(!rest.present()?, "reply has a read list")?;

        let offered = |wanted| (form == wanted).then_some(chunk);
        let (mut data, mut whole) = (0, 0);
        if rest.present()? {
            data = rest.chunk(offered(ReplyForm::WriteChunk))?;
            ensure(!rest.present()?, "reply has a second write chunk")?;
        }
        if rest.present()? {
            whole = rest.chunk(offered(ReplyForm::ReplyChunk))?;
        }

        if self.kind == RDMA_NOMSG {
            ensure(whole != 0, "reply is neither inline nor in its chunk")?;
            return Ok((&[], Placement::new(shape, 0, 0, whole)));
        }
        ensure(whole == 0, "reply is both inline and in its chunk")?;
        let inline = rest.0;
        let same = inline.starts_with(&self.xid.to_be_bytes());
        ensure(same, "reply holds another RPC")?;
        let placement = match data {
            0 => Placement::new(shape, inline.len(), 0, inline.len()),
            _ => {
                // The head's size is an estimate, which the inline part may fall short of.
                let (head, data) = (shape.head.min(inline.len()), data.next_multiple_of(4));
                let shape = Shape { head, ..*shape };
                Placement::new(&shape, head, data, inline.len() + data)
            }
        };
        Ok((inline, placement))
    }
}

/// How a reply's inline part and its chunk make up the RPC message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// What the buffer's head must first be shortened to.
    pub head: usize,
    /// The length of the message. As over TCP, what the buffer has no room for is left out.
    pub len: usize,
    /// After this many inline bytes come `gap` bytes that are in place already.
    split: usize,
    gap: usize,
}

impl Placement {
    #[inline(always)]
    fn new(shape: &Shape, split: usize, gap: usize, len: usize) -> Self {
        Self {
            head: shape.head,
            len: len.min(shape.total()),
            split,
            gap,
        }
    }

    /// The pieces of `inline` to copy, each with its offset in the buffer. Either may be empty.
    #[inline]
    pub fn copies<'a>(&self, inline: &'a [u8]) -> [(usize, &'a [u8]); 2] {
        let (front, back) = inline.split_at(self.split.min(inline.len()));
        let fitting = |at: usize, bytes: &'a [u8]| {
            let at = at.min(self.len);
            (at, bytes.get(..self.len - at).unwrap_or(bytes))
        };
        [fitting(0, front), fitting(self.split + self.gap, back)]
    }
}
