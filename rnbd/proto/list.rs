// SPDX-License-Identifier: GPL-2.0

//! The extension's message by which a client finds out what it may map, one device at a time.

use super::{
    access::AccessMode,
    allow::Right,
    clients::Clients,
    message::{Open, OPEN_LEN},
    name::{self, Name},
    wire::{Call, Header, Kind, Malformed, Reply},
};
use zerocopy::little_endian::{U16, U64};

/// The most addresses that a server gives as its own.
pub const MAX_SERVER_ADDRESSES: usize = 16;

/// Asks about a device that the client may map. `ENOENT` if there is none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum List {
    /// The first, in an order of the server's.
    First,
    /// The next.
    After(Name),
    /// This one, and who has it.
    Only(Name),
}

impl Call for List {
    type Bytes = [u8; OPEN_LEN];
    type Reply = Listed;

    fn encode(&self) -> Self::Bytes {
        let (code, name) = match self {
            Self::First => (0, Name::default()),
            Self::After(name) => (1, name.clone()),
            Self::Only(name) => (2, name.clone()),
        };
        let mode = AccessMode::ReadOnly;
        Open { mode, name }.encode_as(Kind::List, code)
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        match Open::decode_as(Kind::List, message)? {
            (_, 0) => Ok(Self::First),
            (open, 1) => Ok(Self::After(open.name)),
            (open, 2) => Ok(Self::Only(open.name)),
            _ => Err(Malformed::Intent),
        }
    }
}

/// One of a device's writers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The server's name for its session.
    pub session: Name,
    /// Its latest address.
    pub address: Clients,
    /// How it has the device.
    pub mode: AccessMode,
}

/// The answer to [`List`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// What to map.
    pub name: Name,
    /// Its size.
    pub sectors: u64,
    /// What the client may do with it.
    pub right: Right,
    /// How many claims stand on it.
    pub writers: u16,
    /// Another session's, for [`List::Only`] from a client that may write.
    pub holder: Option<Holder>,
    /// How many sessions have it open in any mode, on the same terms, and otherwise 0.
    pub sessions: u8,
    /// Where the server can be reached.
    pub addresses: [Option<Clients>; MAX_SERVER_ADDRESSES],
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct ListedWire {
    header: Header,
    right: u8,
    holder_mode: u8,
    writers: U16,
    sectors: U64,
    name: [u8; name::MAX_LEN + 1],
    holder_session: [u8; name::MAX_LEN + 1],
    holder_address: [u8; 17],
    addresses: [[u8; 17]; MAX_SERVER_ADDRESSES],
    sessions: u8,
}

impl Reply for Listed {
    const NAME: &'static str = "list";
    type Bytes = [u8; size_of::<ListedWire>()];

    fn encode(&self) -> Self::Bytes {
        let holder = self.holder.as_ref();
        let address = |address: Option<Clients>| address.map_or([0; 17], Clients::to_stored);
        zerocopy::transmute!(ListedWire {
            header: Header::new(Kind::List),
            right: self.right as u8,
            holder_mode: holder.map_or(0, |holder| holder.mode as u8),
            writers: self.writers.into(),
            sectors: self.sectors.into(),
            name: self.name.to_wire(),
            holder_session: holder.map_or([0; name::MAX_LEN + 1], |it| it.session.to_wire()),
            holder_address: address(holder.map(|holder| holder.address)),
            addresses: self.addresses.map(address),
            sessions: self.sessions,
        })
    }

    fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let wire: ListedWire = Kind::List.read(message)?;
        let holder = Clients::from_stored(wire.holder_address).map(|address| {
            Ok(Holder {
                session: Name::from_wire(&wire.holder_session).ok_or(Malformed::Name)?,
                address,
                mode: AccessMode::from_wire(wire.holder_mode).ok_or(Malformed::Mode)?,
            })
        });
        let name = Name::from_wire(&wire.name).filter(|name| *name != Name::default());
        Ok(Self {
            name: name.ok_or(Malformed::Name)?,
            sectors: wire.sectors.get(),
            right: *(Right::ALL.get(usize::from(wire.right))).ok_or(Malformed::Mode)?,
            writers: wire.writers.get(),
            holder: holder.transpose()?,
            sessions: wire.sessions,
            addresses: wire.addresses.map(Clients::from_stored),
        })
    }
}
