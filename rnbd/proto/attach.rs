// SPDX-License-Identifier: GPL-2.0

//! The extension's messages: an open that says why it is made, and an answer that says what the
//! device is and whether the mapping may have it.

use super::{
    digest::Digest,
    identity::Marks,
    message::{Open, OpenReply, OPEN_LEN, OPEN_REPLY_LEN},
    wire::{Call, Kind, Malformed, Reply},
};
use zerocopy::{little_endian::U32, FromBytes as _};

/// Why a client asks for a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// An admin maps it, and may take it from a writer whose session has ended.
    Map = 0,
    /// A program maps it, and may take it only from an earlier session of this host.
    MapIfFree = 1,
    /// An admin has a stopped disk go on, whatever has happened. It acts like [`Self::Map`].
    Force = 2,
    /// A disk goes on after an outage, and a server that keeps a record must know it.
    Resume = 3,
    /// The same, but the disk's last server kept no record.
    Adopt = 4,
}

/// Asks for a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attach {
    /// Which device, and for what access.
    pub open: Open,
    /// Why.
    pub intent: Intent,
}

impl Call for Attach {
    type Bytes = [u8; OPEN_LEN];
    type Reply = AttachReply;

    fn encode(&self) -> Self::Bytes {
        self.open.encode_as(Kind::Attach, self.intent as u8)
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        use Intent::*;

        let (open, code) = Open::decode_as(Kind::Attach, message)?;
        let mut intents = [Map, MapIfFree, Force, Resume, Adopt].into_iter();
        let intent = intents.find(|&intent| intent as u8 == code);
        Ok(Self {
            open,
            intent: intent.ok_or(Malformed::Intent)?,
        })
    }
}

/// Why a mapping may not go on writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bar {
    /// Another mapping has had the device for writing.
    AnotherWriter = 1,
    /// The server itself has, or may have.
    LocalWriter = 2,
    /// The record cannot show that nobody has.
    NoRecord = 3,
}

impl Bar {
    /// The cause in words.
    pub fn reason(self) -> &'static str {
        match self {
            Self::AnotherWriter => "another mapping has had the device for writing",
            Self::LocalWriter => "the device was released on the server, or written there",
            Self::NoRecord => "the server's record cannot show that nobody else has written",
        }
    }
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct ReplyWire {
    open: [u8; OPEN_REPLY_LEN],
    bar: u8,
    keeps_record: u8,
    shared: u8,
    padding: u8,
    failed_flushes: U32,
    boot: [u8; 16],
    instance: [u8; 16],
    identity: [u8; 16],
}

/// The answer to [`Attach`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttachReply {
    /// The device's id and limits. With a `bar`, the id means nothing.
    pub open: OpenReply,
    /// What the device is.
    pub marks: Marks,
    /// Whether the server's record of writers outlasts a reboot.
    pub keeps_record: bool,
    /// Whether the device has another writer. If not, none is let in without this client's consent.
    pub shared: bool,
    /// Present if the device was not opened.
    pub bar: Option<Bar>,
}

impl Reply for AttachReply {
    const NAME: &'static str = "open";
    type Bytes = [u8; size_of::<ReplyWire>()];

    fn encode(&self) -> Self::Bytes {
        zerocopy::transmute!(ReplyWire {
            open: self.open.encode(),
            bar: self.bar.map_or(0, |bar| bar as u8),
            keeps_record: self.keeps_record.into(),
            shared: self.shared.into(),
            padding: 0,
            failed_flushes: self.marks.failed_flushes.into(),
            boot: self.marks.boot.0,
            instance: self.marks.instance.0,
            identity: self.marks.identity.unwrap_or_default().0,
        })
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let (wire, _) = ReplyWire::read_from_prefix(message).map_err(|_| Malformed::Short)?;
        Ok(Self {
            open: OpenReply::decode(&wire.open)?,
            marks: Marks {
                boot: Digest(wire.boot),
                instance: Digest(wire.instance),
                identity: Digest::unless_zero(wire.identity),
                failed_flushes: wire.failed_flushes.get(),
            },
            keeps_record: wire.keeps_record != 0,
            shared: wire.shared != 0,
            bar: match wire.bar {
                0 => None,
                1 => Some(Bar::AnotherWriter),
                2 => Some(Bar::LocalWriter),
                // A reason that is not known here still bars.
                _ => Some(Bar::NoRecord),
            },
        })
    }
}
