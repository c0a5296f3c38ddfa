// SPDX-License-Identifier: GPL-2.0

//! The admin messages: session info, open and close, and those that share their layouts.
//!
//! C clients leave padding and reserved bytes uninitialised, so decoders never look at those in a
//! request. Encoders clear them.

use super::{
    access::AccessMode,
    name::{self, Name},
    wire::{Call, Header, Kind, Malformed, Reply},
};
use zerocopy::little_endian::{U16, U32, U64};

/// The protocol's major version.
pub const VERSION: u8 = 2;
/// The first version in which an I/O's priority counts.
pub const VERSION_WITH_PRIORITY: u8 = 2;
pub(super) const OPEN_LEN: usize = 264;
pub(super) const OPEN_REPLY_LEN: usize = 56;
const SESSION_INFO_LEN: usize = 36;

/// Announces that the server takes the extension's messages.
const MAGIC: [u8; 8] = *b"RNBD-ID3";
const CACHE_FUA: u8 = 1;
const CACHE_WRITE_BACK: u8 = 2;

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct SessionInfoWire {
    header: Header,
    version: u8,
    reserved: [u8; 7],
    magic: [u8; 8],
    unused: [u8; 16],
}

impl SessionInfoWire {
    fn encode(kind: Kind, version: u8, extended: bool) -> [u8; SESSION_INFO_LEN] {
        zerocopy::transmute!(Self {
            header: Header::new(kind),
            version,
            reserved: [0; 7],
            magic: if extended { MAGIC } else { [0; 8] },
            unused: [0; 16],
        })
    }
}

/// A client's greeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionInfo {
    /// The client's major version.
    pub version: u8,
}

impl Call for SessionInfo {
    type Bytes = [u8; SESSION_INFO_LEN];
    type Reply = SessionInfoReply;

    fn encode(&self) -> Self::Bytes {
        SessionInfoWire::encode(Kind::SessionInfo, self.version, false)
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let SessionInfoWire { version, .. } = Kind::SessionInfo.read(message)?;
        Ok(Self { version })
    }
}

/// The answer to [`SessionInfo`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionInfoReply {
    /// The lower of the two ends' versions.
    pub version: u8,
    /// Whether the server takes the extension's messages.
    pub extended: bool,
}

impl Reply for SessionInfoReply {
    const NAME: &'static str = "session info";
    type Bytes = [u8; SESSION_INFO_LEN];

    fn encode(&self) -> Self::Bytes {
        SessionInfoWire::encode(Kind::SessionInfoReply, self.version, self.extended)
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let wire: SessionInfoWire = Kind::SessionInfoReply.read(message)?;
        Ok(Self {
            version: wire.version,
            extended: wire.magic == MAGIC,
        })
    }
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct OpenWire {
    header: Header,
    mode: u8,
    /// Reserved in a plain open.
    intent: u8,
    name: [u8; name::MAX_LEN + 1],
    padding: [u8; 3],
}

/// Asks for a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Open {
    /// The access wanted.
    pub mode: AccessMode,
    /// The device's name beneath the server's search path.
    pub name: Name,
}

impl Open {
    pub(super) fn encode_as(&self, kind: Kind, intent: u8) -> [u8; OPEN_LEN] {
        zerocopy::transmute!(OpenWire {
            header: Header::new(kind),
            mode: self.mode as u8,
            intent,
            name: self.name.to_wire(),
            padding: [0; 3],
        })
    }

    pub(super) fn decode_as(kind: Kind, message: &[u8]) -> Result<(Self, u8), Malformed> {
        let wire: OpenWire = kind.read(message)?;
        let open = Self {
            mode: AccessMode::from_wire(wire.mode).ok_or(Malformed::Mode)?,
            name: Name::from_wire(&wire.name).ok_or(Malformed::Name)?,
        };
        Ok((open, wire.intent))
    }
}

impl Call for Open {
    type Bytes = [u8; OPEN_LEN];
    type Reply = OpenReply;

    fn encode(&self) -> Self::Bytes {
        self.encode_as(Kind::Open, 0)
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let (open, _) = Self::decode_as(Kind::Open, message)?;
        (open.mode != AccessMode::Shared)
            .then_some(open)
            .ok_or(Malformed::Mode)
    }
}

/// Extension: gives a device back whose id the client does not have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leave {
    /// The name by which it was opened.
    pub name: Name,
}

impl Call for Leave {
    type Bytes = [u8; OPEN_LEN];
    type Reply = ();

    fn encode(&self) -> Self::Bytes {
        let (mode, name) = (AccessMode::ReadOnly, self.name.clone());
        Open { mode, name }.encode_as(Kind::Leave, 0)
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let (Open { name, .. }, _) = Open::decode_as(Kind::Leave, message)?;
        Ok(Self { name })
    }
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct OpenReplyWire {
    header: Header,
    device: U32,
    sectors: U64,
    max_hw_sectors: U32,
    max_write_zeroes_sectors: U32,
    max_discard_sectors: U32,
    discard_granularity: U32,
    discard_alignment: U32,
    physical_block_size: U16,
    logical_block_size: U16,
    max_segments: U16,
    secure_erase: U16,
    obsolete: u8,
    cache: u8,
    reserved: [u8; 10],
}

/// The answer to [`Open`]: the device's id and its queue's limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpenReply {
    /// Names the device in I/O and close messages, until the session loses its last path.
    pub device: u32,
    /// The size.
    pub sectors: u64,
    /// The backing queue's largest request. Clients need not obey it.
    pub max_hw_sectors: u32,
    /// The largest write-zeroes request, or 0.
    pub max_write_zeroes_sectors: u32,
    /// The largest discard, or 0.
    pub max_discard_sectors: u32,
    /// In bytes.
    pub discard_granularity: u32,
    /// In bytes.
    pub discard_alignment: u32,
    /// In bytes.
    pub physical_block_size: u16,
    /// In bytes.
    pub logical_block_size: u16,
    /// The backing queue's segment limit. Clients need not obey it.
    pub max_segments: u16,
    /// Whether secure erase works.
    pub secure_erase: bool,
    /// Whether acknowledged writes are volatile until a flush.
    pub write_cache: bool,
    /// Whether the device does FUA by itself.
    pub fua: bool,
}

impl OpenReply {
    /// Reads the id alone, to close a device whose limits [`Self::decode`] refuses.
    pub fn device_of(message: &[u8]) -> Option<u32> {
        let wire: OpenReplyWire = Kind::OpenReply.read(message).ok()?;
        Some(wire.device.get())
    }
}

impl Reply for OpenReply {
    const NAME: &'static str = "open";
    type Bytes = [u8; OPEN_REPLY_LEN];

    fn encode(&self) -> Self::Bytes {
        zerocopy::transmute!(OpenReplyWire {
            header: Header::new(Kind::OpenReply),
            device: self.device.into(),
            sectors: self.sectors.into(),
            max_hw_sectors: self.max_hw_sectors.into(),
            max_write_zeroes_sectors: self.max_write_zeroes_sectors.into(),
            max_discard_sectors: self.max_discard_sectors.into(),
            discard_granularity: self.discard_granularity.into(),
            discard_alignment: self.discard_alignment.into(),
            physical_block_size: self.physical_block_size.into(),
            logical_block_size: self.logical_block_size.into(),
            max_segments: self.max_segments.into(),
            secure_erase: u16::from(self.secure_erase).into(),
            obsolete: 0,
            cache: (u8::from(self.fua) * CACHE_FUA)
                | (u8::from(self.write_cache) * CACHE_WRITE_BACK),
            reserved: [0; 10],
        })
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let wire: OpenReplyWire = Kind::OpenReply.read(message)?;
        let logical_block_size = wire.logical_block_size.get();
        if logical_block_size < 512 || !logical_block_size.is_power_of_two() {
            return Err(Malformed::BlockSize);
        }
        Ok(Self {
            device: wire.device.get(),
            sectors: wire.sectors.get(),
            max_hw_sectors: wire.max_hw_sectors.get(),
            max_write_zeroes_sectors: wire.max_write_zeroes_sectors.get(),
            max_discard_sectors: wire.max_discard_sectors.get(),
            discard_granularity: wire.discard_granularity.get(),
            discard_alignment: wire.discard_alignment.get(),
            physical_block_size: wire.physical_block_size.get(),
            logical_block_size,
            max_segments: wire.max_segments.get(),
            secure_erase: wire.secure_erase.get() != 0,
            write_cache: wire.cache & CACHE_WRITE_BACK != 0,
            fua: wire.cache & CACHE_FUA != 0,
        })
    }
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct CloseWire {
    header: Header,
    device: U32,
}

/// Gives a device back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Close {
    /// The id from the open reply.
    pub device: u32,
}

impl Call for Close {
    type Bytes = [u8; 8];
    type Reply = ();

    fn encode(&self) -> Self::Bytes {
        zerocopy::transmute!(CloseWire {
            header: Header::new(Kind::Close),
            device: self.device.into(),
        })
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let device = Kind::Close.read::<CloseWire>(message)?.device.get();
        Ok(Self { device })
    }
}

/// Extension: asks whether a device is still open as it was. If it is closed, the errno says why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Check {
    /// The id from the open reply.
    pub device: u32,
    /// The client lets another writer in: all its writes are durable, and will be when they end.
    pub consents: bool,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct DeviceCallWire {
    header: Header,
    device: U32,
    value: u8,
    padding: [u8; 3],
}

impl DeviceCallWire {
    fn encode(kind: Kind, device: u32, value: u8) -> [u8; size_of::<Self>()] {
        zerocopy::transmute!(Self {
            header: Header::new(kind),
            device: device.into(),
            value,
            padding: [0; 3],
        })
    }
}

impl Call for Check {
    type Bytes = [u8; size_of::<DeviceCallWire>()];
    type Reply = CheckReply;

    fn encode(&self) -> Self::Bytes {
        DeviceCallWire::encode(Kind::Check, self.device, self.consents.into())
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let wire: DeviceCallWire = Kind::Check.read(message)?;
        Ok(Self {
            device: wire.device.get(),
            consents: wire.value != 0,
        })
    }
}

/// How a mapping stands to a device that it has open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has no other writer, or the mapping is not one.
    Alone = 0,
    /// It has another writer, or one that waits, or may have at any time.
    Shared = 1,
    /// It was opened for writes, which are refused.
    ReadOnly = 2,
}

/// The answer to [`Check`] for a device that is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckReply {
    /// Its present size.
    pub sectors: u64,
    /// How the mapping stands.
    pub standing: Standing,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct CheckReplyWire {
    header: Header,
    standing: u8,
    padding: [u8; 3],
    sectors: U64,
}

impl Reply for CheckReply {
    const NAME: &'static str = "check";
    type Bytes = [u8; size_of::<CheckReplyWire>()];

    fn encode(&self) -> Self::Bytes {
        zerocopy::transmute!(CheckReplyWire {
            header: Header::new(Kind::Check),
            standing: self.standing as u8,
            padding: [0; 3],
            sectors: self.sectors.into(),
        })
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let wire: CheckReplyWire = Kind::Check.read(message)?;
        Ok(Self {
            sectors: wire.sectors.get(),
            standing: match wire.standing {
                0 => Standing::Alone,
                2 => Standing::ReadOnly,
                // To keep no copies is safe whatever is meant.
                _ => Standing::Shared,
            },
        })
    }
}

/// Extension: changes from one mode that writes to another. The I/O goes on meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SetMode {
    /// The id from the open reply.
    pub device: u32,
    /// The new mode.
    pub mode: AccessMode,
}

impl Call for SetMode {
    type Bytes = [u8; size_of::<DeviceCallWire>()];
    type Reply = ();

    fn encode(&self) -> Self::Bytes {
        DeviceCallWire::encode(Kind::SetMode, self.device, self.mode as u8)
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let wire: DeviceCallWire = Kind::SetMode.read(message)?;
        let mode = AccessMode::from_wire(wire.value).filter(|mode| mode.writes());
        Ok(Self {
            device: wire.device.get(),
            mode: mode.ok_or(Malformed::Mode)?,
        })
    }
}
