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

    /// How much of the tail pads the pages.
    fn padding(&self) -> usize {
        (self.pages.wrapping_neg() % 4).min(self.tail)
    }

    /// Cuts all three parts, so that no piece is longer than `longest`.
    pub fn whole(&self, longest: usize) -> Pieces {
        Pieces::new(0, [self.head, self.pages, self.tail], longest)
    }
}

/// Ranges that each fit one memory region, and lie within one part of their buffer.
#[derive(Clone, Debug, Default)]
pub struct Pieces {
    start: usize,
    /// What is left of each part.
    parts: [usize; 3],
    longest: usize,
    count: usize,
}

impl Pieces {
    #[inline(always)]
    fn new(start: usize, parts: [usize; 3], longest: usize) -> Self {
        let longest = longest.max(1);
        let cut = |len: usize| match len <= longest {
            true => usize::from(len != 0),
            false => len.div_ceil(longest),
        };
        Self {
            start,
            parts,
            longest,
            count: cut(parts[0]) + cut(parts[1]) + cut(parts[2]),
        }
    }
}

impl Iterator for Pieces {
    type Item = Range<usize>;

    #[inline]
    fn next(&mut self) -> Option<Range<usize>> {
        self.count = self.count.checked_sub(1)?;
        let part = self.parts.iter_mut().find(|len| **len != 0)?;
        let (start, len) = (self.start, self.longest.min(*part));
        *part -= len;
        self.start += len;
        Some(start..self.start)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

impl ExactSizeIterator for Pieces {}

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
}

impl Plan {
    /// Picks the cheapest forms that fit `terms`, for regions of up to `longest` bytes.
    ///
    /// There is none if a chunk would need more than [`MAX_SEGMENTS`].
    #[inline]
    pub fn new(call: &Shape, reply: &Shape, terms: &Terms, longest: usize) -> Option<Self> {
        // Some servers write the padding too, so it is part of the chunk.
        let data = Pieces::new(reply.head, [reply.pages, reply.padding(), 0], longest);
        let with_write_list = PLAIN_HEADER + 8 + data.count * WRITE_ENTRY;
        let (form, header, written) = if PLAIN_HEADER + reply.total() <= terms.receive {
            (ReplyForm::Inline, PLAIN_HEADER, Pieces::default())
        } else if reply.separable && with_write_list + reply.head + reply.tail <= terms.receive {
            (ReplyForm::WriteChunk, with_write_list, data)
        } else {
            let whole = reply.whole(longest);
            let header = PLAIN_HEADER + 4 + whole.count * WRITE_ENTRY;
            (ReplyForm::ReplyChunk, header, whole)
        };

        let (inline, read) = if header + call.total() <= terms.send {
            ([0..call.total(), 0..0], Pieces::default())
        } else {
            let data = Pieces::new(call.head, [call.pages, 0, 0], longest);
            let rest = call.head + call.pages + call.padding()..call.total();
            let message = header + data.count * READ_ENTRY + call.head + rest.len();
            match call.separable && call.head != 0 && message <= terms.send {
                true => ([0..call.head, rest], data),
                false => ([0..0, 0..0], call.whole(longest)),
            }
        };

        (read.count.max(written.count) <= MAX_SEGMENTS).then_some(Self {
            inline,
            read,
            form,
            written,
        })
    }

    /// How many memory regions it takes.
    #[inline]
    pub fn regions(&self) -> usize {
        self.read.count + self.written.count
    }

    /// Where the read chunk belongs in the call. Zero means that it is the whole call.
    pub fn position(&self) -> usize {
        self.inline[0].end
    }
}
