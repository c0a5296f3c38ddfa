// SPDX-License-Identifier: GPL-2.0

//! Which parts of an RPC travel inline, and which in chunks.

use super::{terms::Terms, MAX_SEGMENTS, PLAIN_HEADER};
use core::ops::Range;

const READ_ENTRY: usize = 24;
const WRITE_ENTRY: usize = 16;

/// The sizes of a buffer's three parts. Offsets count through them in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// Contiguous memory.
    pub head: usize,
    /// Pages with no gap between them.
    pub pages: usize,
    /// Contiguous memory, which begins with the padding of the pages.
    pub tail: usize,
    /// The pages may travel apart from the rest.
    pub separable: bool,
}

impl Shape {
    /// All three parts.
    pub fn total(&self) -> usize {
        self.head + self.pages + self.tail
    }

    /// Where the pages' padding ends.
    fn padded_end(&self) -> usize {
        (self.head + self.pages.next_multiple_of(4)).min(self.total())
    }

    /// Cuts `range` where a part ends, and so that no piece is longer than `longest`.
    pub fn pieces(&self, range: Range<usize>, longest: usize) -> Pieces {
        Pieces {
            left: range,
            borders: [self.head, self.head + self.pages],
            longest: longest.max(1),
        }
    }
}

/// Ranges that each fit one memory region.
#[derive(Clone, Debug)]
pub struct Pieces {
    left: Range<usize>,
    borders: [usize; 2],
    longest: usize,
}

impl Iterator for Pieces {
    type Item = Range<usize>;

    fn next(&mut self) -> Option<Range<usize>> {
        let start = self.left.start;
        let most = self.left.end.min(start.saturating_add(self.longest));
        let later = self.borders.into_iter().filter(|&border| border > start);
        self.left.start = later.fold(most, usize::min);
        (start < most).then_some(start..self.left.start)
    }
}

/// How a reply comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyForm {
    /// All of it in a message.
    Inline,
    /// Its pages in a write chunk, and the rest in a message.
    WriteChunk,
    /// All of it in a reply chunk, unless the server finds that it fits a message.
    ReplyChunk,
}

/// How one RPC travels.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The parts of the call that follow the header. Both are empty in a long call.
    pub inline: [Range<usize>; 2],
    /// The parts of the call that the server reads.
    pub read: Pieces,
    /// How the reply comes.
    pub form: ReplyForm,
    /// The parts of the reply's buffer that the server may write.
    pub written: Pieces,
    /// How many pieces those two have.
    pub regions: usize,
}

impl Plan {
    /// Picks the cheapest forms that fit `terms`, for regions of up to `longest` bytes.
    ///
    /// There is none if a chunk would need more than [`MAX_SEGMENTS`].
    pub fn new(call: &Shape, reply: &Shape, terms: &Terms, longest: usize) -> Option<Self> {
        let count = |pieces: &Pieces| pieces.clone().take(MAX_SEGMENTS + 1).count();

        // Some servers write the padding too, so it is part of the chunk.
        let data = reply.pieces(reply.head..reply.padded_end(), longest);
        let write_list = || 8 + count(&data) * WRITE_ENTRY;
        let (form, written) = if PLAIN_HEADER + reply.total() <= terms.receive {
            (ReplyForm::Inline, reply.pieces(0..0, longest))
        } else if reply.separable
            && PLAIN_HEADER + write_list() + reply.head + reply.tail <= terms.receive
        {
            (ReplyForm::WriteChunk, data)
        } else {
            let whole = reply.pieces(0..reply.total(), longest);
            (ReplyForm::ReplyChunk, whole)
        };
        let writes = count(&written);
        let header = match form {
            ReplyForm::Inline => PLAIN_HEADER,
            ReplyForm::WriteChunk => PLAIN_HEADER + 8 + writes * WRITE_ENTRY,
            ReplyForm::ReplyChunk => PLAIN_HEADER + 4 + writes * WRITE_ENTRY,
        };

        let data = call.pieces(call.head..call.head + call.pages, longest);
        let rest = call.padded_end()..call.total();
        let (inline, read) = if header + call.total() <= terms.send {
            ([0..call.total(), 0..0], call.pieces(0..0, longest))
        } else if call.separable
            && call.head != 0
            && header + count(&data) * READ_ENTRY + call.head + rest.len() <= terms.send
        {
            ([0..call.head, rest], data)
        } else {
            ([0..0, 0..0], call.pieces(0..call.total(), longest))
        };
        let reads = count(&read);

        (reads.max(writes) <= MAX_SEGMENTS).then_some(Self {
            inline,
            read,
            form,
            written,
            regions: reads + writes,
        })
    }

    /// Where the read chunk belongs in the call. Zero means that it is the whole call.
    pub fn position(&self) -> usize {
        self.inline[0].end
    }
}
