// SPDX-License-Identifier: GPL-2.0

//! Immediate data: the 32 bits that announce each message.

use super::{ensure, mailbox::Notice, Violation};

const PAYLOAD_BITS: u32 = 28;
const PAYLOAD: u32 = (1 << PAYLOAD_BITS) - 1;
const REPLY_ID_BITS: u32 = 19;
/// A bit of a heartbeat's payload, all of which peers that do not know it ignore.
const NEWS: u32 = 1;
const EIO: u16 = 5;

/// An immediate, in host byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Imm {
    /// A request lies in a chunk; [`Geometry`] says where.
    Request(u32),
    /// A request has ended.
    Reply {
        /// The request.
        id: u32,
        /// A positive errno, or zero.
        errno: u16,
    },
    /// Are you there?
    Heartbeat,
    /// The answer to [`Imm::Heartbeat`].
    HeartbeatAck,
    /// Extension: a heartbeat that also tells the client to look at its session again.
    News,
    /// Extension: a batch lies in the mailbox, or room in the other one is free again.
    Mail(Notice),
    /// Extension: the client wants this many chunks in all.
    Grow(u32),
    /// Extension: the client keeps this many chunks, and has forgotten the others.
    Shrink(u32),
    /// Extension: the message is the descriptor of this chunk.
    Grant(u32),
    /// Extension: the message is a [`Fence`](super::io::Fence).
    Fence,
    /// Extension: the fence stands.
    Fenced,
    /// Extension: a request that came by mail has succeeded, and the batch is only its data. The
    /// notice's length is not sent, since the client knows it.
    LoneReply(u16, Notice),
}

impl Imm {
    /// The immediate's value.
    #[inline]
    pub fn encode(self) -> u32 {
        let (kind, payload) = match self {
            Self::Request(place) => (0, place),
            Self::Reply { id, errno } => {
                // Cut to nine bits, a larger errno would read as another one, or as success.
                let errno = if errno < 512 { errno } else { EIO };
                let id = id & ((1 << REPLY_ID_BITS) - 1);
                (1, u32::from(errno) << REPLY_ID_BITS | id)
            }
            Self::Shrink(chunks) => (7, chunks),
            Self::Heartbeat => (8, 0),
            Self::News => (8, NEWS),
            Self::HeartbeatAck => (9, 0),
            Self::Mail(notice) => (10, notice.encode()),
            Self::Grow(chunks) => (11, chunks),
            Self::Grant(id) => (12, id),
            Self::Fence => (13, 0),
            Self::Fenced => (14, 0),
            Self::LoneReply(id, notice) => (15, notice.encode_lone(id)),
        };
        kind << PAYLOAD_BITS | payload & PAYLOAD
    }

    /// Splits an immediate.
    #[inline]
    pub fn decode(value: u32) -> Result<Self, Violation> {
        let payload = value & PAYLOAD;
        Ok(match value >> PAYLOAD_BITS {
            0 => Self::Request(payload),
            // Type 2 claims that the client's key is invalid. Only the adapter can prove that.
            1 | 2 => Self::Reply {
                id: payload & ((1 << REPLY_ID_BITS) - 1),
                errno: (payload >> REPLY_ID_BITS) as u16,
            },
            7 => Self::Shrink(payload),
            8 if payload & NEWS != 0 => Self::News,
            8 => Self::Heartbeat,
            9 => Self::HeartbeatAck,
            10 => Self::Mail(Notice::decode(payload)),
            11 => Self::Grow(payload),
            12 => Self::Grant(payload),
            13 => Self::Fence,
            14 => Self::Fenced,
            15 => {
                let (id, notice) = Notice::decode_lone(payload);
                Self::LoneReply(id, notice)
            }
            _ => return Err(Violation("unknown type of immediate")),
        })
    }
}

/// How many chunks a server has and how large each is.
///
/// # Invariants
///
/// There is a chunk, and a chunk's id and an offset in it fit an immediate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    queue_depth: u16,
    chunk_size: u32,
    offset_bits: u32,
}

impl Geometry {
    /// Checks that the two go together.
    pub fn new(queue_depth: u32, chunk_size: u32) -> Result<Self, Violation> {
        let queue_depth = u16::try_from(queue_depth).unwrap_or(0);
        ensure(queue_depth != 0, "queue depth is not within 1 to 65535")?;
        let offset_bits = PAYLOAD_BITS - u32::from(queue_depth).next_power_of_two().ilog2();
        ensure(
            (1..=1 << offset_bits).contains(&chunk_size),
            "queue depth and chunk size need more than 28 bits",
        )?;
        Ok(Self {
            queue_depth,
            chunk_size,
            offset_bits,
        })
    }

    /// The number of chunks, and so of requests in flight.
    pub const fn queue_depth(self) -> u16 {
        self.queue_depth
    }

    /// The bytes in a chunk.
    pub const fn chunk_size(self) -> u32 {
        self.chunk_size
    }

    /// Announces a request whose header lies at `offset` in chunk `id`.
    #[inline]
    pub fn announce(self, id: u16, offset: u32) -> Imm {
        Imm::Request(u32::from(id) << self.offset_bits | offset)
    }

    /// The chunk and header offset in the payload of an [`Imm::Request`].
    #[inline]
    pub fn locate(self, place: u32) -> Result<(u16, u32), Violation> {
        let id = place >> self.offset_bits;
        let offset = place & ((1 << self.offset_bits) - 1);
        ensure(id < self.queue_depth.into(), "chunk id out of range")?;
        ensure(offset < self.chunk_size, "header offset out of range")?;
        Ok((id as u16, offset))
    }
}
