// SPDX-License-Identifier: GPL-2.0

//! The header of a request in a chunk, and the small messages that travel by SEND.

use super::{ensure, is_later, take, Uuid, Violation};
use zerocopy::{
    little_endian::{U16, U32, U64},
    transmute,
};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// The longest user message.
pub const MAX_MESSAGE: usize = 288;
/// The longest header.
pub const MAX_HEADER: usize = 24;

const WRITE: u16 = 2;
const READ: u16 = 3;
const NEW_KEY: u16 = 4;

/// Which way a request's data goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the server to the client.
    Read,
    /// From the client to the server.
    Write,
}

/// Memory that the other end may write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Descriptor {
    /// Its first byte's address.
    pub address: u64,
    /// The key that opens it.
    pub key: u32,
    /// Its size.
    pub len: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawDescriptor {
    address: U64,
    key: U32,
    len: U32,
}

impl Descriptor {
    /// Its size on the wire.
    pub const LEN: usize = 16;

    /// The descriptor's bytes.
    pub fn encode(&self) -> [u8; Self::LEN] {
        transmute!(RawDescriptor {
            address: self.address.into(),
            key: self.key.into(),
            len: self.len.into(),
        })
    }

    /// Checks the descriptor at the front of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let (raw, _) = take::<RawDescriptor>(bytes, "short descriptor")?;
        let (address, key, len) = (raw.address.get(), raw.key.get(), raw.len.get());
        let end = address.checked_add(len.into());
        ensure(end.is_some(), "descriptor wraps around")?;
        Ok(Self { address, key, len })
    }
}

/// A private copy of a user message.
#[derive(Clone)]
pub struct Message {
    len: usize,
    bytes: [u8; MAX_MESSAGE],
}

impl Default for Message {
    fn default() -> Self {
        Self {
            len: 0,
            bytes: [0; MAX_MESSAGE],
        }
    }
}

impl Message {
    /// Makes it a copy of `bytes`.
    #[inline]
    pub fn set(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        let room = self.bytes.get_mut(..bytes.len());
        (room.ok_or(Violation("user message is too long"))?).copy_from_slice(bytes);
        self.len = bytes.len();
        Ok(())
    }

    /// Its bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHeader {
    kind: U16,
    message_len: U16,
    flags: U16,
    count: U16,
    buffer: [u8; Descriptor::LEN],
}

/// What follows the data and the user message in a chunk.
///
/// A read's flag that asks for remote invalidation is neither sent nor obeyed: it costs a message,
/// and a client invalidates its key itself after a plain reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Which way the data goes.
    pub direction: Direction,
    /// The length of the user message.
    pub message_len: u16,
    /// Where a read's data goes.
    pub buffer: Option<Descriptor>,
}

/// Where the parts of a request lie in its chunk. The data begins at 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The length of the data.
    pub data_len: u32,
    /// The offset of the user message.
    pub message_at: u32,
}

impl Header {
    /// The header's bytes, and how many of them count.
    #[inline]
    pub fn encode(&self) -> ([u8; MAX_HEADER], usize) {
        let (kind, len) = match (self.direction, self.buffer) {
            (Direction::Write, _) => (WRITE, 4),
            (Direction::Read, None) => (READ, 8),
            (Direction::Read, Some(_)) => (READ, MAX_HEADER),
        };
        let raw = RawHeader {
            kind: kind.into(),
            message_len: self.message_len.into(),
            flags: U16::ZERO,
            count: u16::from(self.buffer.is_some()).into(),
            buffer: self.buffer.unwrap_or_default().encode(),
        };
        (transmute!(raw), len)
    }

    /// Checks a copy of the header at `offset`. `bytes` must end where the chunk does, or later
    /// than the header.
    #[inline]
    pub fn decode(bytes: &[u8], offset: u32) -> Result<(Self, Layout), Violation> {
        const SHORT: &str = "header runs past its chunk";

        let ([kind, message_len], rest) = take::<[U16; 2]>(bytes, SHORT)?;
        let message_len = message_len.get();
        let message_at = (offset.checked_sub(message_len.into()))
            .ok_or(Violation("user message starts before its chunk"))?;
        let (direction, buffer, data_len) = match kind.get() {
            WRITE => (Direction::Write, None, message_at),
            READ => match take::<[U16; 2]>(rest, SHORT)? {
                ([_, count], _) if count.get() == 0 => (Direction::Read, None, 0),
                ([_, count], rest) if count.get() == 1 => {
                    let buffer = Descriptor::decode(rest)?;
                    let fits = buffer.len == message_at;
                    ensure(fits, "read buffer and data differ in length")?;
                    (Direction::Read, Some(buffer), buffer.len)
                }
                _ => return Err(Violation("read with several buffers")),
            },
            _ => return Err(Violation("unknown type of request")),
        };
        let header = Self {
            direction,
            message_len,
            buffer,
        };
        let layout = Layout {
            data_len,
            message_at,
        };
        Ok((header, layout))
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawNewKey {
    kind: U16,
    id: U16,
    key: U32,
}

/// The body of a reply under `always_invalidate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewKey {
    /// The chunk.
    pub id: u16,
    /// The key for its next use.
    pub key: u32,
}

impl NewKey {
    /// Its size on the wire.
    pub const LEN: usize = 8;

    /// The message's bytes.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        transmute!(RawNewKey {
            kind: NEW_KEY.into(),
            id: self.id.into(),
            key: self.key.into(),
        })
    }

    /// Checks the body of the reply to request `id`.
    #[inline]
    pub fn decode(bytes: &[u8], id: u32) -> Result<Self, Violation> {
        let (raw, _) = take::<RawNewKey>(bytes, "reply lacks its key")?;
        ensure(raw.kind.get() == NEW_KEY, "unknown type of reply")?;
        ensure(u32::from(raw.id) == id, "reply holds another chunk's key")?;
        Ok(Self {
            id: raw.id.get(),
            key: raw.key.get(),
        })
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawFence {
    path: Uuid,
    attempt: U16,
}

/// Extension: asks the server to start no more requests from a path that the client has lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence {
    /// The path.
    pub path: Uuid,
    /// Its last attempt that the fence covers.
    pub attempt: u16,
}

impl Fence {
    /// Its size on the wire.
    pub const LEN: usize = 18;

    /// The message's bytes.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        transmute!(RawFence {
            path: self.path,
            attempt: self.attempt.into(),
        })
    }

    /// Checks the message.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let (raw, _) = take::<RawFence>(bytes, "short fence")?;
        Ok(Self {
            path: raw.path,
            attempt: raw.attempt.get(),
        })
    }

    /// Whether it covers that attempt of that path.
    pub fn covers(&self, path: &Uuid, attempt: u16) -> bool {
        self.path == *path && !is_later(attempt, self.attempt)
    }
}
