// SPDX-License-Identifier: GPL-2.0

//! The server's allow-list. The order of its rules does not matter.

use super::{access::AccessMode, name::Name, text};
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
    bits: u128,
    len: u8,
}

impl Clients {
    /// Every client.
    pub const ALL: Self = Self {
        family: None,
        bits: 0,
        len: 0,
    };

    fn one(family: Family, bits: u128) -> Self {
        Self {
            family: Some(family),
            bits,
            len: family.width(),
        }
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
        (clients.bits & !clients.mask() == 0).then_some(clients)
    }

    /// One address as the claims file holds it: its family, and then its bits.
    pub(super) fn to_stored(self) -> [u8; 17] {
        let mut bytes = [self.family.map_or(0, |family| family as u8); 17];
        bytes[1..].copy_from_slice(&self.bits.to_be_bytes());
        bytes
    }

    pub(super) fn from_stored([code, bits @ ..]: [u8; 17]) -> Option<Self> {
        let mut families = [Family::V4, Family::V6, Family::Gid].into_iter();
        let family = families.find(|&family| family as u8 == code)?;
        Some(Self::one(family, u128::from_be_bytes(bits)))
    }

    /// The length of its prefix.
    pub fn prefix_len(&self) -> u8 {
        self.len
    }

    /// The set of its family that contains it and has a prefix of `len` bits, if there is one.
    pub fn widened(&self, len: u8) -> Option<Self> {
        let mut wider = Self { len, ..*self };
        wider.bits &= wider.mask();
        (len <= self.len).then_some(wider)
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
                && other.bits & self.mask() == self.bits)
    }
}

impl fmt::Display for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(family) = self.family else {
            return f.write_str("*");
        };
        match family {
            Family::V4 => write!(f, "ip:{}", Ipv4Addr::from((self.bits >> 96) as u32))?,
            Family::V6 => write!(f, "ip:{}", Ipv6Addr::from(self.bits))?,
            Family::Gid => write!(f, "gid:{}", Ipv6Addr::from(self.bits))?,
        }
        if self.len < family.width() {
            write!(f, "/{}", self.len)?;
        }
        Ok(())
    }
}

/// What a client may do. The greater includes the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    /// Nothing. A rule with it cuts its subject out of wider rules.
    None,
    /// Map `ro`.
    Read,
    /// Map in any mode.
    Write,
}

impl Right {
    /// The right that a mapping in `mode` needs.
    pub fn needed_for(mode: AccessMode) -> Self {
        match mode.writes() {
            true => Self::Write,
            false => Self::Read,
        }
    }

    /// The right's name in a rule.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Read => "ro",
            Self::Write => "rw",
        }
    }
}

/// The best right that `rules` give all of `client` on the device called `name`.
///
/// A rule with [`Right::None`] cancels each grant but those that lie within its own subject.
pub fn right<'a>(
    rules: impl IntoIterator<Item = &'a Rule> + Clone,
    client: &Clients,
    name: &Name,
) -> Right {
    let matching = || {
        (rules.clone().into_iter())
            .filter(|rule| rule.subject.clients.contains(client) && rule.subject.covers(name))
    };
    let stands = |grant: &&Rule| {
        matching()
            .filter(|rule| rule.right == Right::None)
            .all(|cut| cut.subject.contains(&grant.subject) && cut.subject != grant.subject)
    };
    let rights = matching().filter(stands).map(|rule| rule.right);
    rights.max().unwrap_or(Right::None)
}

/// What is wrong with a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadRule {
    /// Too few or too many words.
    Words,
    /// The first word.
    Clients,
    /// The second word.
    Device,
    /// The third word.
    Right,
}

impl BadRule {
    /// The cause in words.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Words => "wrong number of words",
            Self::Clients => "the client is not *, an address or an exact prefix",
            Self::Device => "the device name is too long or contains \"..\"",
            Self::Right => "the right is not ro, rw or none",
        }
    }
}

/// Whom and what a rule is about. A list has one rule for each.
#[derive(Clone, Debug)]
pub struct Subject {
    /// The clients.
    pub clients: Clients,
    /// The device's name as clients send it. `None` stands for every name.
    pub device: Option<Name>,
}

impl Subject {
    /// Parses `<client> <device>`.
    pub fn parse(line: &[u8]) -> Result<Self, BadRule> {
        let mut words = text::words(line);
        match [words.next(), words.next(), words.next()] {
            [Some(clients), Some(device), None] => Self::new(clients, device),
            _ => Err(BadRule::Words),
        }
    }

    fn new(clients: &[u8], device: &[u8]) -> Result<Self, BadRule> {
        Ok(Self {
            clients: Clients::parse(clients).ok_or(BadRule::Clients)?,
            device: match device {
                b"*" => None,
                _ if device.windows(2).any(|pair| pair == b"..") => return Err(BadRule::Device),
                _ => Some(Name::new(device).ok_or(BadRule::Device)?),
            },
        })
    }

    /// Whether it is about the device called `name`.
    pub fn covers(&self, name: &Name) -> bool {
        self.device.as_ref().is_none_or(|own| own.same_path(name))
    }

    /// Whether it is about every client and name that `other` is about.
    pub fn contains(&self, other: &Self) -> bool {
        self.clients.contains(&other.clients) && self.has_names_of(other)
    }

    /// Whether both are about some one client and name.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.clients.overlaps(&other.clients)
            && (self.has_names_of(other) || other.has_names_of(self))
    }

    fn has_names_of(&self, other: &Self) -> bool {
        (other.device.as_ref()).map_or(self.device.is_none(), |name| self.covers(name))
    }
}

impl PartialEq for Subject {
    fn eq(&self, other: &Self) -> bool {
        self.clients == other.clients
            && match (&self.device, &other.device) {
                (Some(own), Some(other)) => own.same_path(other),
                (own, other) => own == other,
            }
    }
}

/// One line of the list.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// Whom and what it is about.
    pub subject: Subject,
    /// What it grants.
    pub right: Right,
}

impl Rule {
    /// Parses `<client> <device> <ro|rw|none>`.
    pub fn parse(line: &[u8]) -> Result<Self, BadRule> {
        let mut words = text::words(line);
        let [Some(clients), Some(device), Some(right), None] = [(); 4].map(|()| words.next())
        else {
            return Err(BadRule::Words);
        };
        Ok(Self {
            subject: Subject::new(clients, device)?,
            right: [Right::None, Right::Read, Right::Write]
                .into_iter()
                .find(|known| right.eq_ignore_ascii_case(known.keyword().as_bytes()))
                .ok_or(BadRule::Right)?,
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (clients, right) = (self.subject.clients, self.right.keyword());
        match &self.subject.device {
            Some(device) => write!(f, "{clients} {device} {right}"),
            None => write!(f, "{clients} * {right}"),
        }
    }
}
