// SPDX-License-Identifier: GPL-2.0

//! Addresses as an admin writes and reads them.

use core::{
    fmt,
    net::{Ipv4Addr, Ipv6Addr},
    str,
};

/// One end of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Address {
    /// An IPv4 address.
    V4([u8; 4]),
    /// An IPv6 address.
    V6([u8; 16]),
    /// An InfiniBand global identifier.
    Gid([u8; 16]),
}

impl Address {
    /// Parses `ip:ADDRESS` or `gid:GID`, without an interface.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let end = End::parse(text).ok()?;
        end.interface.is_none().then_some(end.address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::V4(octets) => write!(f, "ip:{}", Ipv4Addr::from(octets)),
            Self::V6(octets) => write!(f, "ip:{}", Ipv6Addr::from(octets)),
            Self::Gid(octets) => {
                f.write_str("gid")?;
                let groups = Ipv6Addr::from(octets).segments();
                groups
                    .iter()
                    .try_for_each(|group| write!(f, ":{group:04x}"))
            }
        }
    }
}

/// Why a path could not be parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressError {
    /// The destination starts with neither `ip:` nor `gid:`.
    UnknownFamily,
    /// Anything else.
    Malformed,
}

/// An address with the interface, by name or number, that scopes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End<'a> {
    /// The address.
    pub address: Address,
    /// What followed `%` in an IPv6 address.
    pub interface: Option<&'a str>,
}

impl<'a> End<'a> {
    fn parse(text: &'a [u8]) -> Result<Self, AddressError> {
        use AddressError::{Malformed, UnknownFamily};

        let text = str::from_utf8(text).map_err(|_| Malformed)?;
        let (family, rest) = text.split_once(':').ok_or(UnknownFamily)?;
        let (digits, interface) = match rest.split_once('%') {
            Some((digits, interface)) => (digits, Some(interface)),
            None => (rest, None),
        };
        let long = || digits.parse::<Ipv6Addr>().map(|ip| ip.octets());
        let address = if family.eq_ignore_ascii_case("gid") {
            long().map(Address::Gid)
        } else if family.eq_ignore_ascii_case("ip") {
            let short = digits.parse::<Ipv4Addr>();
            short
                .map(|ip| Address::V4(ip.octets()))
                .or_else(|_| long().map(Address::V6))
        } else {
            return Err(UnknownFamily);
        };
        match (address, interface) {
            (Ok(address), None) => Ok(Self { address, interface }),
            (Ok(address @ Address::V6(_)), Some(name)) if !name.is_empty() => {
                Ok(Self { address, interface })
            }
            _ => Err(Malformed),
        }
    }
}

/// Parses `DST`, `SRC,DST` or `SRC@DST` into source and destination.
pub fn parse_path(text: &[u8]) -> Result<(Option<End<'_>>, End<'_>), AddressError> {
    let mut ends = text.trim_ascii().splitn(2, |c| matches!(c, b',' | b'@'));
    let first = ends.next().unwrap_or_default();
    match ends.next() {
        None => Ok((None, End::parse(first)?)),
        Some(second) => {
            let source = End::parse(first).map_err(|_| AddressError::Malformed)?;
            Ok((Some(source), End::parse(second)?))
        }
    }
}
