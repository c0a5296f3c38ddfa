// SPDX-License-Identifier: GPL-2.0

//! What all messages share: the header, and the pairing of each call with its reply.

use zerocopy::{little_endian::U16, FromBytes};

/// An admin message.
pub trait Call: Sized {
    /// The message on the wire.
    type Bytes: AsRef<[u8]>;
    /// What the server sends back if the call succeeds.
    type Reply: Reply;

    /// Encodes the message.
    fn encode(&self) -> Self::Bytes;
    /// Decodes the message.
    fn decode(message: &[u8]) -> Result<Self, Malformed>;
}

/// The answer to a [`Call`]. It is all the data of an RTRS read, or `()` for an RTRS write.
pub trait Reply: Sized {
    /// What the log calls it.
    const NAME: &'static str;
    /// The reply on the wire.
    type Bytes: AsRef<[u8]> + AsMut<[u8]> + FromBytes;

    /// Encodes the reply.
    fn encode(&self) -> Self::Bytes;
    /// Decodes the reply.
    fn decode(message: &[u8]) -> Result<Self, Malformed>;
}

impl Reply for () {
    const NAME: &'static str = "empty";
    type Bytes = [u8; 0];

    fn encode(&self) -> Self::Bytes {
        []
    }

    fn decode(_: &[u8]) -> Result<Self, Malformed> {
        Ok(())
    }
}

/// What is wrong with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// It ends early.
    Short,
    /// Its type is unknown, or not the expected one.
    Kind,
    /// Its access mode is unknown.
    Mode,
    /// Its intent is unknown.
    Intent,
    /// Its name has no terminator.
    Name,
    /// Its operation is unknown.
    Operation,
    /// It came as an RTRS read where a write is due, or the reverse.
    Direction,
    /// Its length does not fit its operation or its data.
    Length,
    /// It has flush flags on something that is not a write.
    Flags,
    /// Its logical block size is impossible.
    BlockSize,
}

impl Malformed {
    /// The cause in words.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Short => "the message is too short",
            Self::Kind => "unexpected message type",
            Self::Mode => "unknown access mode",
            Self::Intent => "unknown intent",
            Self::Name => "the device name has no terminator",
            Self::Operation => "unknown operation",
            Self::Direction => "the transfer goes the wrong way",
            Self::Length => "the length does not match the data",
            Self::Flags => "FUA or preflush on something other than a write",
            Self::BlockSize => "impossible logical block size",
        }
    }
}

/// A message's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// [`SessionInfo`](super::message::SessionInfo).
    SessionInfo = 0,
    /// [`SessionInfoReply`](super::message::SessionInfoReply).
    SessionInfoReply = 1,
    /// [`Open`](super::message::Open).
    Open = 2,
    /// [`OpenReply`](super::message::OpenReply).
    OpenReply = 3,
    /// [`Io`](super::io::Io).
    Io = 4,
    /// [`Close`](super::message::Close).
    Close = 5,
    /// Extension: [`Attach`](super::attach::Attach).
    Attach = 0x101,
    /// Extension: [`Leave`](super::message::Leave).
    Leave = 0x102,
    /// Extension: [`Check`](super::message::Check).
    Check = 0x103,
    /// Extension: [`SetMode`](super::message::SetMode).
    SetMode = 0x104,
    /// Extension: [`List`](super::list::List).
    List = 0x105,
}

impl Kind {
    /// Reads the type of `message`.
    #[inline]
    pub fn of(message: &[u8]) -> Result<Self, Malformed> {
        let (header, _) = Header::read_from_prefix(message).map_err(|_| Malformed::Short)?;
        Ok(match header.kind.get() {
            0 => Self::SessionInfo,
            1 => Self::SessionInfoReply,
            2 => Self::Open,
            3 => Self::OpenReply,
            4 => Self::Io,
            5 => Self::Close,
            0x101 => Self::Attach,
            0x102 => Self::Leave,
            0x103 => Self::Check,
            0x104 => Self::SetMode,
            0x105 => Self::List,
            _ => return Err(Malformed::Kind),
        })
    }

    pub(super) fn read<T: FromBytes>(self, message: &[u8]) -> Result<T, Malformed> {
        if Self::of(message)? != self {
            return Err(Malformed::Kind);
        }
        let (wire, _) = T::read_from_prefix(message).map_err(|_| Malformed::Short)?;
        Ok(wire)
    }
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
pub(super) struct Header {
    kind: U16,
    padding: [u8; 2],
}

impl Header {
    #[inline]
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            kind: (kind as u16).into(),
            padding: [0; 2],
        }
    }
}
