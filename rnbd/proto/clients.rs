// SPDX-License-Identifier: GPL-2.0

//! Who a client is, and whom a rule means: addresses, or a host that has proved its name.

use super::{host::Host, text};
use core::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

/// The kinds of address. An IPv6 address never matches a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    V4 = 1,
    V6 = 2,
    Gid = 3,
}

impl Family {
    fn width(self) -> u8 {
        match self {
            Self::V4 => 32,
            Self::V6 | Self::Gid => 128,
        }
    }
}

/// A set of client addresses: one, a prefix, or all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Clients {
    /// `None` stands for every family.
    family: Option<Family>,
    /// The prefix, in the most significant `len` bits. The rest are zero.
    ///
    /// As a `u128` it would need padding, and lists of these are kept on the stack.
    bytes: [u8; 16],
    len: u8,
}

impl Clients {
    /// Every client.
    pub const ALL: Self = Self {
        family: None,
        bytes: [0; 16],
        len: 0,
    };

    fn one(family: Family, bits: u128) -> Self {
        Self {
            family: Some(family),
            bytes: bits.to_be_bytes(),
            len: family.width(),
        }
    }

    fn bits(&self) -> u128 {
        u128::from_be_bytes(self.bytes)
    }

    /// Without the bits beyond its length.
    fn masked(self) -> Self {
        let bytes = (self.bits() & self.mask()).to_be_bytes();
        Self { bytes, ..self }
    }

    /// One IPv4 address.
    pub fn v4(address: [u8; 4]) -> Self {
        Self::one(Family::V4, u128::from(u32::from_be_bytes(address)) << 96)
    }

    /// One IPv6 address. An IPv4-mapped one is that IPv4 address.
    pub fn v6(address: [u8; 16]) -> Self {
        match Ipv6Addr::from(address).to_ipv4_mapped() {
            Some(mapped) => Self::v4(mapped.octets()),
            None => Self::one(Family::V6, u128::from_be_bytes(address)),
        }
    }

    /// One GID.
    pub fn gid(address: [u8; 16]) -> Self {
        Self::one(Family::Gid, u128::from_be_bytes(address))
    }

    /// Parses `*`, or `ip:` or `gid:` with an address and an optional `/length`.
    ///
    /// An address with bits beyond its prefix length is ambiguous, and refused.
    pub fn parse(word: &[u8]) -> Option<Self> {
        if word == b"*" {
            return Some(Self::ALL);
        }
        let (address, len) = match text::split_once(word, b'/') {
            Some((address, len)) => (address, Some(text::decimal(len).ok()?)),
            None => (word, None),
        };
        let ip = |text| core::str::from_utf8(text).ok()?.parse::<IpAddr>().ok();
        let mut clients = match text::strip_keyword(address, b"gid:") {
            Some(gid) => match ip(gid)? {
                IpAddr::V4(_) => return None,
                IpAddr::V6(gid) => Self::gid(gid.octets()),
            },
            None => match ip(text::strip_keyword(address, b"ip:")?)? {
                IpAddr::V4(address) => Self::v4(address.octets()),
                IpAddr::V6(address) => Self::v6(address.octets()),
            },
        };
        if let Some(len) = len {
            clients.len = u8::try_from(len).ok().filter(|&len| len <= clients.len)?;
        }
        (clients.masked() == clients).then_some(clients)
    }

    /// One address as the claims file and the wire hold it: its family, and then its bits.
    pub(super) fn to_stored(self) -> [u8; 17] {
        let mut bytes = [self.family.map_or(0, |family| family as u8); 17];
        bytes[1..].copy_from_slice(&self.bytes);
        bytes
    }

    pub(super) fn from_stored([code, bits @ ..]: [u8; 17]) -> Option<Self> {
        let mut families = [Family::V4, Family::V6, Family::Gid].into_iter();
        let family = families.find(|&family| family as u8 == code)?;
        Some(Self::one(family, u128::from_be_bytes(bits)).masked())
    }

    /// Whether it is a single address.
    pub fn is_one(&self) -> bool {
        self.family.is_some_and(|family| self.len == family.width())
    }

    /// The length of its prefix.
    pub fn prefix_len(&self) -> u8 {
        self.len
    }

    /// The set of its family that contains it and has a prefix of `len` bits, if there is one.
    pub fn widened(&self, len: u8) -> Option<Self> {
        (len <= self.len).then(|| Self { len, ..*self }.masked())
    }

    fn mask(&self) -> u128 {
        !u128::MAX.checked_shr(self.len.into()).unwrap_or(0)
    }

    /// Whether any address is in both sets.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.contains(other) || other.contains(self)
    }

    /// Whether every address of `other` is in this set.
    pub fn contains(&self, other: &Self) -> bool {
        self.family.is_none()
            || (self.family == other.family
                && self.len <= other.len
                && other.bits() & self.mask() == self.bits())
    }
}

impl fmt::Display for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(family) = self.family else {
            return f.write_str("*");
        };
        match family {
            Family::V4 => write!(f, "ip:{}", Ipv4Addr::from((self.bits() >> 96) as u32))?,
            Family::V6 => write!(f, "ip:{}", Ipv6Addr::from(self.bytes))?,
            Family::Gid => write!(f, "gid:{}", Ipv6Addr::from(self.bytes))?,
        }
        if self.len < family.width() {
            write!(f, "/{}", self.len)?;
        }
        Ok(())
    }
}

/// The other end of one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Client {
    /// Its address.
    pub address: Clients,
    /// The name that it has proved, if any.
    pub host: Option<Host>,
}

impl From<Clients> for Client {
    fn from(address: Clients) -> Self {
        let host = None;
        Self { address, host }
    }
}

/// Whom a rule is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Who {
    /// Whoever comes from there, with a name or without.
    Addresses(Clients),
    /// That host, from any address.
    Host(Host),
}

impl Who {
    /// Every client.
    pub const ALL: Self = Self::Addresses(Clients::ALL);

    /// Parses `host:` with a name, or what [`Clients::parse`] takes.
    pub fn parse(word: &[u8]) -> Option<Self> {
        match text::strip_keyword(word, b"host:") {
            Some(name) => Host::new(name).map(Self::Host),
            None => Clients::parse(word).map(Self::Addresses),
        }
    }

    /// Whether `client` is among them.
    pub fn includes(&self, client: &Client) -> bool {
        match self {
            Self::Addresses(set) => set.contains(&client.address),
            Self::Host(host) => client.host.as_ref() == Some(host),
        }
    }

    /// Whether all of `other` are sure to be among them.
    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Addresses(own), Self::Addresses(other)) => own.contains(other),
            _ => *self == Self::ALL || self == other,
        }
    }

    /// Whether some client is sure to be in both. Nobody knows where a host may come from.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.contains(other) || other.contains(self)
    }
}

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addresses(set) => set.fmt(f),
            Self::Host(host) => write!(f, "host:{host}"),
        }
    }
}
