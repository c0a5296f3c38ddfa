// SPDX-License-Identifier: GPL-2.0

//! Who is connected to whom, and over which adapter.

use crate::proto::address::Address;
use base::prelude::*;
use core::{fmt, net::IpAddr};
use rdma::{ProtectionDomain, SocketAddress};

/// The addresses of a path, and the local port that it runs over.
#[derive(Clone, Copy)]
pub struct Ends {
    /// The client's address.
    pub client: Address,
    /// The server's address.
    pub server: Address,
    /// The number of the adapter's port.
    pub port: u32,
    adapter: [u8; 64],
}

impl Ends {
    /// Describes a path that runs in `domain`.
    pub fn new(client: SocketAddress, server: SocketAddress, domain: &ProtectionDomain) -> Self {
        Self {
            client: Self::address(client),
            server: Self::address(server),
            port: domain.port(),
            adapter: domain.device_name(),
        }
    }

    /// An address without its port and scope.
    pub fn address(socket: SocketAddress) -> Address {
        match socket {
            SocketAddress::Ip(socket) => match socket.ip() {
                IpAddr::V4(ip) => Address::V4(ip.octets()),
                IpAddr::V6(ip) => Address::V6(ip.octets()),
            },
            SocketAddress::Gid(gid, _) => Address::Gid(gid),
        }
    }

    /// The adapter's name.
    pub fn adapter(&self) -> base::text::Escaped<'_> {
        base::text::Escaped(self.adapter.split(|c| *c == 0).next().unwrap_or_default())
    }

    /// The name of the path's directory.
    pub fn name(&self) -> Result<CString> {
        CString::try_from_fmt(fmt!("{}", self))
    }
}

impl fmt::Display for Ends {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.client, self.server)
    }
}

base::display!(Ends);
