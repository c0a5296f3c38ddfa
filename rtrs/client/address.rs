// SPDX-License-Identifier: GPL-2.0

//! The addresses of a path, as an admin gives them.

use base::prelude::*;
use core::{
    fmt,
    net::{Ipv6Addr, SocketAddrV6},
};
use rdma::SocketAddress;
use rtrs::{
    proto::address::{parse_path, Address, AddressError, End},
    Ends,
};

/// Where a path leads, and perhaps where it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathAddress {
    pub(crate) source: Option<SocketAddress>,
    pub(crate) destination: SocketAddress,
}

impl PathAddress {
    /// Parses `DST`, `SRC,DST` or `SRC@DST`, where each is `ip:ADDRESS` or `gid:GID`.
    ///
    /// A destination of neither kind gives `EPROTONOSUPPORT`, any other mistake `EINVAL`.
    pub fn parse(text: &[u8], port: u16) -> Result<Self> {
        let (source, destination) = parse_path(text).map_err(|error| match error {
            AddressError::UnknownFamily => EPROTONOSUPPORT,
            AddressError::Malformed => EINVAL,
        })?;
        Ok(Self {
            source: source.map(|end| socket(end, 0)).transpose()?,
            destination: socket(destination, port)?,
        })
    }
}

fn socket(end: End<'_>, port: u16) -> Result<SocketAddress> {
    Ok(match end.address {
        Address::V4(octets) => SocketAddress::Ip((octets, port).into()),
        Address::V6(octets) => {
            let ip = Ipv6Addr::from(octets);
            let scope = match end.interface {
                None => 0,
                Some(name) if ip.is_unicast_link_local() => {
                    let index = base::net::interface_index(name.as_bytes());
                    index.or_else(|| name.parse().ok()).ok_or(EINVAL)?
                }
                Some(_) => return Err(EINVAL),
            };
            SocketAddress::Ip(SocketAddrV6::new(ip, port, 0, scope).into())
        }
        Address::Gid(gid) => SocketAddress::Gid(gid, port),
    })
}

impl fmt::Display for PathAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(source) = self.source {
            write!(f, "{}@", Ends::address(source))?;
        }
        write!(f, "{}", Ends::address(self.destination))
    }
}

base::display!(PathAddress);
