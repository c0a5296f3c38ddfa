// SPDX-License-Identifier: GPL-2.0

//! The checks of RDMA links, routes, and the way to a server.

#[allow(dead_code, reason = "most of the table is for the kernel")]
#[path = "../../../../bindings/rdma/drivers.rs"]
mod drivers;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use super::{Doctor, Verdict};
use crate::{
    address::{Address, PathSpec, Route},
    causes,
    discovery::NO_DEVICE,
    key::Key,
    map,
    name::Name,
    state::{Host, Path},
};
use drivers::{Unfit, DRIVERS};

const ADD_LINK: &str = "load the adapter's driver, or add Soft-RoCE: \
    `rdma link add rxe0 type rxe netdev INTERFACE`";

const OTHER_ADAPTER: &str = "use a path over InfiniBand or RoCE, with a driver that \
    Documentation/reference/adapters.md does not list as refused";

/// A port of an RDMA device.
pub struct Port {
    name: String,
    state: String,
    /// Only a RoCE port has its IP addresses among its GIDs.
    is_roce: bool,
    gids: Vec<Ipv6Addr>,
    /// Why the modules refuse it.
    unfit: Option<Unfit>,
}

impl Port {
    fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    fn is_usable(&self) -> bool {
        self.is_active() && self.unfit.is_none()
    }

    /// Its name, and its state or why that does not matter.
    fn describe(&self) -> String {
        match self.unfit {
            Some(unfit) => format!("{} cannot be used: {}", self.name, unfit.reason()),
            None => format!("{} is {}", self.name, self.state),
        }
    }
}

pub fn ports(host: &Host) -> Vec<Port> {
    let mut ports = Vec::new();
    for (device, dir) in host.sysfs.join("class/infiniband").children() {
        let is_iwarp = dir
            .text("node_type")
            .is_some_and(|kind| kind.ends_with("RNIC"));
        let parent = dir.join("device/driver").target();
        let is_listed = |parent| DRIVERS.iter().any(|driver| driver.parent == Some(parent));
        let unfit = match is_iwarp {
            true => Some(Unfit::Iwarp),
            false => parent
                .as_deref()
                .is_some_and(is_listed)
                .then_some(Unfit::Keys),
        };
        for (number, port) in dir.join("ports").children() {
            let (state, gids) = (port.text("state").unwrap_or_default(), port.join("gids"));
            let indices = gids.entries().into_iter();
            ports.push(Port {
                name: format!("{device}/{number}"),
                state: state.rsplit(' ').next().unwrap_or_default().into(),
                is_roce: !is_iwarp && port.text("link_layer").is_some_and(|l| l == "Ethernet"),
                gids: indices
                    .filter_map(|index| gids.text(&index)?.parse().ok())
                    .collect(),
                unfit,
            });
        }
    }
    ports
}

fn gid_of(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// The interface by which a RoCE path leaves, and its MTU.
pub fn mtu(host: &Host, path: &Path) -> Option<(String, u64)> {
    let (_, source) = path.source.split_once(':')?;
    let gid = gid_of(source.split('%').next()?.parse().ok()?);
    let port = format!("class/infiniband/{}/ports/{}", path.hca, path.hca_port);
    let port = host.sysfs.join(port);
    let gids = port.join("gids");
    let is_own = |index: &String| gids.text(index).is_some_and(|own| own.parse() == Ok(gid));
    let index = gids.entries().into_iter().find(is_own)?;
    let netdev = port.join("gid_attrs/ndevs").text(&index)?;
    let mtu = host.sysfs.join("class/net").join(&netdev).number("mtu")?;
    Some((netdev, mtu))
}

/// A host and port for the resolver, which knows how to read a scope.
fn socket(address: &Address, port: u16) -> (String, u16) {
    match &address.scope {
        Some(scope) => (format!("{}%{scope}", address.ip), port),
        None => (address.ip.to_string(), port),
    }
}

impl Doctor<'_> {
    pub fn links(&mut self) {
        if self.ports.is_empty() {
            self.fail("link", "there is no RDMA device", ADD_LINK);
        }
        // An adapter's second port is often unused.
        let useless = match self.ports.iter().any(Port::is_usable) {
            true => Verdict::Warn,
            false => Verdict::Fail,
        };
        let ports = self.ports.iter().map(|port| {
            let verdict = if port.is_usable() {
                Verdict::Ok
            } else {
                useless
            };
            (verdict, port.describe(), port.unfit.is_some())
        });
        for (verdict, detail, is_unfit) in ports.collect::<Vec<_>>() {
            let fix = "check the cable, and run `ip link set INTERFACE up`; \
                InfiniBand also needs a subnet manager";
            match is_unfit {
                true => self.note(verdict, "adapter", detail, OTHER_ADAPTER),
                false => self.note(verdict, "link", detail, fix),
            }
        }
    }

    /// Asks the routing table for the source address. No packet is sent.
    fn source(&mut self, route: &Route, port: u16) -> Option<IpAddr> {
        let bound = match (&route.source, route.destination.ip) {
            (Some(source), _) => UdpSocket::bind(socket(source, 0)),
            (None, IpAddr::V4(_)) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
            (None, IpAddr::V6(_)) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
        };
        let (error, fix) = match bound {
            Err(error) => (
                error,
                "give a source address of this host; `ip address` lists them",
            ),
            Ok(bound) => {
                let connected = bound.connect(socket(&route.destination, port));
                match connected.and_then(|()| bound.local_addr()) {
                    Ok(local) => return Some(local.ip()),
                    Err(error) => (
                        error,
                        "bring the interface up, or add a route; see `ip route`",
                    ),
                }
            }
        };
        self.fail("route", format_args!("{route}: {error}"), fix);
        None
    }

    /// Returns whether the route leaves by something that may be an RDMA port.
    fn route(&mut self, route: &Route, port: u16) -> bool {
        if route.destination.is_gid {
            return true;
        }
        let Some(source) = self.source(route, port) else {
            return false;
        };
        let gid = gid_of(source);
        let start = format!("{route} leaves from {source}");
        let owner = self.ports.iter().find(|port| port.gids.contains(&gid));
        if let Some(port) = owner.filter(|port| port.unfit.is_some()) {
            let detail = format!("{start}, but {}", port.describe());
            self.fail("route", detail, OTHER_ADAPTER);
            return false;
        }
        match owner.map(|port| (port.is_active(), port.name.clone())) {
            Some((true, name)) => self.ok("route", format_args!("{start}, by {name}")),
            Some((false, name)) => {
                let fix = "bring that link up";
                self.fail("route", format_args!("{start}, but {name} is down"), fix);
                return false;
            }
            None if self.ports.iter().all(|port| port.is_roce) => {
                let fix = format!("name another source as SOURCE@DESTINATION, {ADD_LINK}");
                self.fail(
                    "route",
                    format_args!("{start}, which no RDMA device has"),
                    &fix,
                );
                return false;
            }
            None => self.ok("route", start),
        }
        true
    }

    pub fn reach(&mut self, spec: &PathSpec, port: u16, key: Option<&Key>) {
        let route = match spec.resolve() {
            Ok(route) => route,
            Err(error) => return self.fail("route", error, "correct the name, or give an address"),
        };
        if !self.route(&route, port) || self.host.client_ctl().is_err() {
            return;
        }
        let server = format!("{route}, port {port}");
        let error = match map::probe(self.host, &route, port, key, &Name::new(NO_DEVICE)) {
            Err(error) if key.is_some() && error.is(libc::ENOKEY) => error,
            Err(error) if !causes::OPEN.iter().any(|(errno, _)| error.is(*errno)) => error,
            Err(error) if error.is(libc::EAGAIN) => {
                let detail = format!("{server} answers, but its allow-list is pending");
                return self.warn("server", detail, "run `rnbdctl doctor` there");
            }
            _ if key.is_some() => {
                return self.ok(
                    "server",
                    format_args!("{server} answers, and knows the key"),
                )
            }
            _ => return self.ok("server", format_args!("{server} answers")),
        };
        let text = error.to_string();
        let (cause, fix) = match error.errno {
            None => (&*text, "run `rnbdctl doctor` as root"),
            Some(libc::ECONNRESET) => (
                "the connection is refused",
                "run `modprobe rnbd_server` there, or give its port",
            ),
            Some(_) => text
                .split_once("; ")
                .unwrap_or((&text, "see `dmesg` on both hosts")),
        };
        self.fail("server", format_args!("{server}: {cause}"), fix);
    }
}
