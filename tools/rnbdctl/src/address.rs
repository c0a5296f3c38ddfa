// SPDX-License-Identifier: GPL-2.0

//! Paths as an admin writes them, and as the kernel takes them.

use std::{
    fmt,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    str::FromStr,
};

use serde::Deserialize;

use crate::{
    error::{bail, Error, Result},
    name::Name,
};

/// One end of a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub is_gid: bool,
    pub ip: IpAddr,
    /// The interface of a link-local address.
    pub scope: Option<String>,
}

impl Address {
    /// Parses an address with `gid:`, `ip:` or neither.
    pub fn parse(text: &str) -> Option<Self> {
        let (is_gid, text) = match text.split_once(':') {
            Some((kind, rest)) if kind.eq_ignore_ascii_case("gid") => (true, rest),
            Some((kind, rest)) if kind.eq_ignore_ascii_case("ip") => (false, rest),
            _ => (false, text),
        };
        let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
        let text = bare.unwrap_or(text);
        let (ip, scope) = match text.split_once('%') {
            Some((ip, scope)) => (ip, Some(scope.to_owned())),
            None => (text, None),
        };
        let ip: IpAddr = ip.parse().ok()?;
        let takes_scope = is_link_local(ip, is_gid);
        let scope_fits = scope.as_deref().is_none_or(|s| takes_scope && is_label(s));
        (scope_fits && (ip.is_ipv6() || !is_gid)).then_some(Self { is_gid, ip, scope })
    }

    /// Whether it means something only with an interface.
    pub fn needs_scope(&self) -> bool {
        is_link_local(self.ip, self.is_gid)
    }

    /// Whether sysfs, which leaves the scope out, would show it as `shown`.
    fn is(&self, shown: &str) -> bool {
        Self::parse(shown).is_some_and(|other| (other.is_gid, other.ip) == (self.is_gid, self.ip))
    }

    fn family(&self) -> (bool, bool) {
        (self.is_gid, self.ip.is_ipv4())
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        let scope = match socket {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => Some(v6.scope_id().to_string()),
            _ => None,
        };
        Self {
            is_gid: false,
            ip: socket.ip(),
            scope,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", if self.is_gid { "gid" } else { "ip" }, self.ip)?;
        self.scope
            .iter()
            .try_for_each(|scope| write!(f, "%{scope}"))
    }
}

fn is_link_local(ip: IpAddr, is_gid: bool) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local() && !is_gid)
}

fn is_label(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !text.is_empty() && text.bytes().all(allowed)
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum End {
    Address(Address),
    Host(String),
}

impl End {
    fn parse(text: &str) -> Result<Self> {
        // `ip address` prints each with the length of its network.
        let parts = text.split_once('/');
        let bare = parts.filter(|(_, length)| length.parse::<u8>().is_ok());
        if let Some(address) = Address::parse(bare.map_or(text, |(bare, _)| bare)) {
            return Ok(Self::Address(address));
        }
        // The resolver would read 10.1 and 010.0.0.1 as addresses that nobody meant.
        let last = text.trim_end_matches('.').rsplit('.').next().unwrap_or("");
        let numeric = last.bytes().all(|byte| byte.is_ascii_digit()) || last.starts_with("0x");
        if is_label(text) && !numeric {
            return Ok(Self::Host(text.to_owned()));
        }
        let shown = Name::new(text);
        match text.rsplit_once(':') {
            Some((_, port)) if port.parse::<u16>().is_ok() => {
                bail!("'{shown}' is neither an address nor a host name; give a port separately")
            }
            _ => bail!("'{shown}' is neither an address nor a host name"),
        }
    }

    fn resolve(&self) -> Result<Vec<Address>> {
        match self {
            Self::Address(address) => Ok(vec![address.clone()]),
            Self::Host(host) => match (host.as_str(), 0).to_socket_addrs() {
                Ok(sockets) => Ok(sockets.map(Address::from).collect()),
                Err(error) => bail!("cannot resolve {host}: {error}"),
            },
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Host(host) => host.fmt(f),
        }
    }
}

/// `[SOURCE@]DESTINATION`, each an address or a host name.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct PathSpec {
    source: Option<End>,
    destination: End,
}

impl PathSpec {
    /// The server as it was named, without `ip:` or `gid:`, and with the path's scope.
    pub fn server(&self) -> String {
        let server = match &self.destination {
            End::Address(address) => address.ip.to_string(),
            End::Host(host) => host.clone(),
        };
        let mut ends = [&self.destination].into_iter().chain(&self.source);
        let scope = ends.find_map(|end| match end {
            End::Address(address) => address.scope.as_ref(),
            End::Host(_) => None,
        });
        scope.map_or(server.clone(), |scope| format!("{server}%{scope}"))
    }

    pub fn resolve(&self) -> Result<Route> {
        let sources = self.source.as_ref().map(End::resolve).transpose()?;
        let mut choices = Vec::new();
        for destination in self.destination.resolve()? {
            match &sources {
                None => choices.push((None, destination)),
                Some(sources) => choices.extend(
                    sources
                        .iter()
                        .filter(|source| source.family() == destination.family())
                        .map(|source| (Some(source.clone()), destination.clone())),
                ),
            }
        }
        let Some((source, destination)) = choices.first().cloned() else {
            bail!("the ends of {self} have different kinds of address");
        };
        Ok(Route {
            source,
            destination,
            choices,
        })
    }
}

impl FromStr for PathSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (source, destination) = match text.split_once(['@', ',']) {
            Some((source, destination)) => (Some(source), destination),
            None => (None, text),
        };
        Ok(Self {
            source: source.map(|text| End::parse(text.trim())).transpose()?,
            destination: End::parse(destination.trim())?,
        })
    }
}

impl TryFrom<String> for PathSpec {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for PathSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.iter().try_for_each(|end| write!(f, "{end}@"))?;
        self.destination.fmt(f)
    }
}

/// A resolved path. It connects by the resolver's first choice, and is recognised by any.
#[derive(Clone, Debug)]
pub struct Route {
    pub source: Option<Address>,
    pub destination: Address,
    choices: Vec<(Option<Address>, Address)>,
}

impl Route {
    /// Whether it is the path whose ends sysfs shows so.
    pub fn matches(&self, source: &str, destination: &str) -> bool {
        self.choices.iter().any(|(from, to)| {
            to.is(destination) && from.as_ref().is_none_or(|from| from.is(source))
        })
    }

    /// The name or number of the interface, if an end is link-local and has one.
    pub fn scope(&self) -> Option<&str> {
        let mut ends = [&self.destination].into_iter().chain(&self.source);
        ends.find_map(|end| end.scope.as_deref())
    }

    pub fn leads_to(&self, destination: &str) -> bool {
        self.choices.iter().any(|(_, to)| to.is(destination))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.iter().try_for_each(|end| write!(f, "{end}@"))?;
        self.destination.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(text: &str) -> Route {
        text.parse::<PathSpec>().unwrap().resolve().unwrap()
    }

    #[test]
    fn addresses_take_the_kernels_form() {
        for (typed, sent) in [
            ("192.0.2.1", "ip:192.0.2.1"),
            ("IP:192.0.2.1, 192.0.2.2", "ip:192.0.2.1@ip:192.0.2.2"),
            ("192.0.2.1/24", "ip:192.0.2.1"),
            ("[2001:DB8:0::1]", "ip:2001:db8::1"),
            ("fe80::1%eth0", "ip:fe80::1%eth0"),
            ("gid:fe80::1@gid:fe80::2", "gid:fe80::1@gid:fe80::2"),
        ] {
            assert_eq!(route(typed).to_string(), sent);
        }
    }

    #[test]
    fn doubtful_addresses_are_refused() {
        for text in [
            "",
            "a@",
            "a@b@c",
            "a b",
            "10.1",
            "010.0.0.1",
            "0x7f000001",
            "192.0.2.256",
            "192.0.2.1:1234",
            "gid:192.0.2.1",
            "192.0.2.1%eth0",
            "fe80::1%a path=b",
        ] {
            assert!(text.parse::<PathSpec>().is_err(), "{text}");
        }
        let mixed: PathSpec = "192.0.2.1@2001:db8::1".parse().unwrap();
        assert!(mixed.resolve().is_err());
    }

    #[test]
    fn a_route_is_recognised_as_sysfs_shows_it() {
        let gid = "gid:fe80:0000:0000:0000:0000:0000:0000:0002";
        assert!(route("gid:fe80::2").matches("gid:fe80::1", gid));
        assert!(!route("fe80::2").matches("gid:fe80::1", gid));
        assert!(route("fe80::2%eth0").matches("ip:fe80::1", "ip:fe80::2"));
        assert!(!route("192.0.2.3@192.0.2.2").matches("ip:192.0.2.1", "ip:192.0.2.2"));
    }
}
