// SPDX-License-Identifier: GPL-2.0

//! Extension: rings through which small requests and their replies travel in batches.
//!
//! Each end of a connection exposes one ring. The other end appends records and writes a run of
//! them with one RDMA write, whose immediate is a [`Notice`]. The owner copies the records out and
//! reports the room as free in a notice of its own.

use super::{
    ensure,
    io::{Direction, MAX_MESSAGE},
    Violation,
};
use core::{mem, ops::Range};
use zerocopy::{little_endian::U16, transmute};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// Records begin at multiples of this, and notices count in it.
pub const UNIT: usize = 64;
/// The most data in one record.
pub const MAX_DATA: usize = 8192;
/// The chunks that our server gives a client at first, and that our client always keeps.
pub const FIRST_CHUNKS: usize = 16;
/// The smallest ring. With less than a quarter unreported, the longest record still fits after
/// the longest gap at the ring's end.
pub const MIN_SIZE: usize = 32 << 10;
/// The largest ring.
pub const MAX_SIZE: usize = 256 << 10;
/// The length of a record's header.
pub const HEADER_LEN: usize = 8;

const COUNT_BITS: u32 = 13;
const MAX_COUNT: usize = (1 << COUNT_BITS) - 1;

const LONE_COUNT_BITS: u32 = 11;
const MAX_LONE_COUNT: u16 = (1 << LONE_COUNT_BITS) - 1;

/// The largest size for each of that many rings: together about 4 MiB.
pub fn size_for(rings: usize) -> usize {
    let share = (4 << 20) / rings.clamp(1, 4096).next_power_of_two();
    share.clamp(MIN_SIZE, MAX_SIZE)
}

/// The size that we give each of them, in a session with that `queue_depth`.
pub fn our_size(rings: usize, queue_depth: usize) -> usize {
    (queue_depth.saturating_mul(4096)).clamp(MIN_SIZE, size_for(rings))
}

/// Checks the size of a peer's ring.
pub fn check_size(size: usize) -> Result<(), Violation> {
    let good = (MIN_SIZE..=MAX_SIZE).contains(&size) && size % UNIT == 0;
    ensure(good, "mailbox size out of range")
}

/// Announces a batch, returns room, or both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notice {
    /// The batch begins at offset 0, not where the last one ended.
    pub wrapped: bool,
    /// The batch's length, in units.
    pub len: u16,
    /// Units of the sender's own ring that are free again.
    pub freed: u16,
}

impl Notice {
    #[inline]
    pub(super) fn encode(self) -> u32 {
        let count = |n: u16| u32::from(n) & MAX_COUNT as u32;
        (u32::from(self.wrapped) << COUNT_BITS | count(self.len)) << COUNT_BITS | count(self.freed)
    }

    #[inline]
    pub(super) fn decode(bits: u32) -> Self {
        let count = |bits: u32| (bits & MAX_COUNT as u32) as u16;
        Self {
            wrapped: bits >> (2 * COUNT_BITS) & 1 != 0,
            len: count(bits >> COUNT_BITS),
            freed: count(bits),
        }
    }

    #[inline]
    pub(super) fn encode_lone(self, id: u16) -> u32 {
        (u32::from(self.wrapped) << u16::BITS | u32::from(id)) << LONE_COUNT_BITS
            | u32::from(self.freed & MAX_LONE_COUNT)
    }

    #[inline]
    pub(super) fn decode_lone(bits: u32) -> (u16, Self) {
        let notice = Self {
            wrapped: bits >> (LONE_COUNT_BITS + u16::BITS) & 1 != 0,
            len: 0,
            freed: bits as u16 & MAX_LONE_COUNT,
        };
        ((bits >> LONE_COUNT_BITS) as u16, notice)
    }
}

/// One end's view of both rings of a connection. Fields count in units.
#[derive(Debug)]
pub struct Rings {
    out_size: usize,
    /// Where the next record goes.
    head: usize,
    /// The batch that has not been sealed ends at `head`.
    open: usize,
    open_wrapped: bool,
    /// The gap that precedes that batch.
    open_gap: usize,
    /// Sealed and not yet reported free.
    lent: usize,
    /// The longest batch of late.
    usual: usize,

    in_size: usize,
    /// Where the peer's next batch begins.
    cursor: usize,
    /// Announced by the peer and still being copied out.
    reading: usize,
    /// Copied out and not yet reported.
    owed: usize,
}

impl Rings {
    /// Starts with both rings empty. The sizes are in bytes.
    pub fn new(ours: usize, theirs: usize) -> Result<Self, Violation> {
        check_size(ours)?;
        check_size(theirs)?;
        Ok(Self {
            out_size: theirs / UNIT,
            head: 0,
            open: 0,
            open_wrapped: false,
            open_gap: 0,
            lent: 0,
            usual: 0,
            in_size: ours / UNIT,
            cursor: 0,
            reading: 0,
            owed: 0,
        })
    }

    /// Adds a record of `len` bytes to the open batch and returns its offset.
    ///
    /// `None` means that the open batch must be sealed first or, if there is none, that the peer
    /// must free some room.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<usize> {
        let units = len.div_ceil(UNIT);
        let free = self.out_size - self.lent - self.open_gap - self.open;
        let tail = self.out_size - self.head;
        if units > tail {
            if self.open != 0 || tail + units > free {
                return None;
            }
            (self.head, self.open_gap, self.open_wrapped) = (0, tail, true);
        } else if units > free {
            return None;
        } else if self.open == 0 && tail < self.usual && 2 * tail < free {
            // The end of the ring would cut this batch in two, and there is more room at its start.
            (self.head, self.open_gap, self.open_wrapped) = (0, tail, true);
        }
        let offset = self.head * UNIT;
        self.head += units;
        self.open += units;
        Some(offset)
    }

    /// The bytes in the open batch.
    #[inline]
    pub fn open_len(&self) -> usize {
        self.open * UNIT
    }

    /// Where the open batch begins, in bytes.
    #[inline]
    pub fn open_start(&self) -> usize {
        (self.head - self.open) * UNIT
    }

    /// Whether the peer must be told of free room even without a batch to carry the news.
    #[inline]
    pub fn owes_room(&self) -> bool {
        self.owed >= self.in_size / 4
    }

    /// Whether the peer can send that many `records` of any length, as things stand for it.
    #[inline]
    pub fn has_room_for(&self, records: usize) -> bool {
        // A header takes one unit more, and a gap may come before or among the records. If the
        // peer leaves a longer one, that is owed with its next batch.
        let units = records
            .saturating_add(2)
            .saturating_mul(MAX_DATA / UNIT + 1);
        units <= self.in_size.saturating_sub(self.owed)
    }

    /// Ends the open batch, which may be empty. Returns its bytes and the notice to send with it.
    #[inline]
    pub fn seal(&mut self) -> (Range<usize>, Notice) {
        let len = mem::take(&mut self.open);
        self.usual = len.max(self.usual - self.usual.div_ceil(16));
        self.lent += len + mem::take(&mut self.open_gap);
        let notice = Notice {
            wrapped: mem::take(&mut self.open_wrapped),
            len: len as u16,
            freed: mem::take(&mut self.owed) as u16,
        };
        ((self.head - len) * UNIT..self.head * UNIT, notice)
    }

    /// Like [`Rings::seal`], for a lone reply, whose notice can return less room.
    #[inline]
    pub fn seal_lone(&mut self) -> (Range<usize>, Notice) {
        let (bytes, mut notice) = self.seal();
        self.owed = notice.freed.saturating_sub(MAX_LONE_COUNT).into();
        notice.freed = notice.freed.min(MAX_LONE_COUNT);
        (bytes, notice)
    }

    /// Takes in the peer's notice and returns the bytes of its batch.
    #[inline]
    pub fn arrived(&mut self, notice: Notice) -> Result<Range<usize>, Violation> {
        let lent = (self.lent.checked_sub(notice.freed.into()))
            .ok_or(Violation("mailbox room freed twice"))?;
        let len = usize::from(notice.len);
        let (start, gap) = match notice.wrapped {
            true => (0, self.in_size - self.cursor),
            false => (self.cursor, 0),
        };
        ensure(start + len <= self.in_size, "batch runs past the mailbox")?;
        let unreported = self.owed + self.reading + gap + len;
        ensure(unreported <= self.in_size, "mailbox overrun")?;

        self.lent = lent;
        self.cursor = start + len;
        self.reading += gap + len;
        Ok(start * UNIT..self.cursor * UNIT)
    }

    /// Every batch that has arrived has been copied out.
    #[inline]
    pub fn consumed(&mut self) {
        self.owed += mem::take(&mut self.reading);
    }
}

/// Decides when the open batch leaves.
///
/// A quiet connection sends each record at once. A busy one asks for a completion with each batch
/// and gathers records until that comes, so batches grow with load and no timer is needed.
#[derive(Debug, Default)]
pub struct Pacer {
    awaited: usize,
    /// The most requests in progress of late. A batch of replies empties the connection for a
    /// moment, just before their successors come.
    load: usize,
}

impl Pacer {
    /// With this many other requests in progress, a connection is busy.
    const BUSY: usize = 3;
    /// A batch this long gains nothing by waiting.
    const FULL: usize = 128 << 10;

    /// Whether an open batch of `len` bytes should leave now.
    #[inline]
    pub fn is_due(&self, len: usize) -> bool {
        len != 0 && (self.awaited == 0 || len >= Self::FULL)
    }

    /// A batch leaves beside that many `others` in progress. Returns whether its completion must
    /// be reported to [`Pacer::completed`].
    #[inline]
    pub fn leaves(&mut self, others: usize) -> bool {
        self.load = others.max(self.load / 2);
        let busy = self.load >= Self::BUSY;
        self.awaited += usize::from(busy);
        busy
    }

    /// A batch has reached the peer.
    pub fn completed(&mut self) {
        self.awaited = self.awaited.saturating_sub(1);
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawRecord {
    id: U16,
    /// A request's direction; a reply's errno.
    code: U16,
    message_len: U16,
    data_len: U16,
}

/// The header of a request. The user message follows, then a write's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestRecord {
    /// The request's id.
    pub id: u16,
    /// Which way the data goes.
    pub direction: Direction,
    /// The length of the user message.
    pub message_len: u16,
    /// The length of the data, which for a read comes with the reply.
    pub data_len: u16,
}

impl RequestRecord {
    /// The offset of a write's data within the record.
    #[inline]
    pub fn data_at(&self) -> usize {
        HEADER_LEN + round_up(self.message_len.into(), 8)
    }

    /// The whole record's length.
    #[inline]
    pub fn size(&self) -> usize {
        let carried = match self.direction {
            Direction::Read => 0,
            Direction::Write => self.data_len.into(),
        };
        round_up(self.data_at() + carried, UNIT)
    }

    /// The header's bytes.
    #[inline]
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        transmute!(RawRecord {
            id: self.id.into(),
            code: u16::from(self.direction == Direction::Write).into(),
            message_len: self.message_len.into(),
            data_len: self.data_len.into(),
        })
    }

    /// Checks a header that lies `room` bytes before the end of its batch.
    #[inline]
    pub fn decode(bytes: [u8; HEADER_LEN], room: usize) -> Result<Self, Violation> {
        let raw: RawRecord = transmute!(bytes);
        let record = Self {
            id: raw.id.get(),
            direction: match raw.code.get() {
                0 => Direction::Read,
                1 => Direction::Write,
                _ => return Err(Violation("unknown type of record")),
            },
            message_len: raw.message_len.get(),
            data_len: raw.data_len.get(),
        };
        let message_len = usize::from(record.message_len);
        ensure(message_len <= MAX_MESSAGE, "user message is too long")?;
        check_record(record.data_len, record.size(), room)?;
        Ok(record)
    }
}

/// The header of a reply. A successful read's data follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplyRecord {
    /// The request's id.
    pub id: u16,
    /// A positive errno, or zero.
    pub errno: u16,
    /// The length of the data.
    pub data_len: u16,
}

impl ReplyRecord {
    /// The whole record's length.
    #[inline]
    pub fn size(&self) -> usize {
        round_up(HEADER_LEN + usize::from(self.data_len), UNIT)
    }

    /// The header's bytes.
    #[inline]
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        transmute!(RawRecord {
            id: self.id.into(),
            code: self.errno.into(),
            message_len: U16::ZERO,
            data_len: self.data_len.into(),
        })
    }

    /// Checks a header that lies `room` bytes before the end of its batch.
    #[inline]
    pub fn decode(bytes: [u8; HEADER_LEN], room: usize) -> Result<Self, Violation> {
        let raw: RawRecord = transmute!(bytes);
        let record = Self {
            id: raw.id.get(),
            errno: raw.code.get(),
            data_len: raw.data_len.get(),
        };
        check_record(record.data_len, record.size(), room)?;
        Ok(record)
    }
}

/// `next_multiple_of` for a power of two, which the compiler does not reduce to a mask.
#[inline(always)]
fn round_up(len: usize, unit: usize) -> usize {
    (len + unit - 1) & !(unit - 1)
}

#[inline]
fn check_record(data_len: u16, size: usize, room: usize) -> Result<(), Violation> {
    ensure(usize::from(data_len) <= MAX_DATA, "record is too long")?;
    ensure(size <= room, "record runs past its batch")
}
