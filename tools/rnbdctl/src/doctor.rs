// SPDX-License-Identifier: GPL-2.0

//! The `doctor` command.

use std::{
    ffi::OsStr,
    fmt::Display,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use serde::Serialize;

use crate::{
    address::{Address, PathSpec, Route},
    causes, config, disk,
    error::{Result, Status},
    map,
    name::Name,
    output::{self, Format},
    state::{Client, Disk, Host, Server, Session},
    values::DEFAULT_PORT,
};

/// A server that answers that it has no such device has been reached.
const NO_DEVICE: &str = "rnbdctl-probe-no-such-device";

const ADD_LINK: &str = "load the adapter's driver, or add Soft-RoCE: \
    `rdma link add rxe0 type rxe netdev INTERFACE`";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Verdict,
    detail: String,
    fix: Option<String>,
}

/// A port of an RDMA device.
struct Port {
    name: String,
    state: String,
    /// Only a RoCE port has its IP addresses among its GIDs.
    is_roce: bool,
    gids: Vec<Ipv6Addr>,
}

impl Port {
    fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }
}

fn ports(host: &Host) -> Vec<Port> {
    let mut ports = Vec::new();
    for (device, dir) in host.sysfs.join("class/infiniband").children() {
        let is_iwarp = dir
            .text("node_type")
            .is_some_and(|kind| kind.ends_with("RNIC"));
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
            });
        }
    }
    ports
}

/// A host and port for the resolver, which knows how to read a scope.
fn socket(address: &Address, port: u16) -> (String, u16) {
    match &address.scope {
        Some(scope) => (format!("{}%{scope}", address.ip), port),
        None => (address.ip.to_string(), port),
    }
}

struct Doctor<'a> {
    host: &'a Host,
    ports: Vec<Port>,
    findings: Vec<Finding>,
}

impl Doctor<'_> {
    fn note(&mut self, status: Verdict, check: &'static str, detail: impl Display, fix: &str) {
        self.findings.push(Finding {
            check,
            status,
            detail: detail.to_string(),
            fix: (status != Verdict::Ok).then(|| fix.into()),
        });
    }

    fn ok(&mut self, check: &'static str, detail: impl Display) {
        self.note(Verdict::Ok, check, detail, "");
    }

    fn fail(&mut self, check: &'static str, detail: impl Display, fix: &str) {
        self.note(Verdict::Fail, check, detail, fix);
    }

    fn module(&mut self, end: &str, loaded: bool, needed: bool) {
        let module = format!("rnbd_{end}");
        if loaded {
            let implementation = self.host.implementation(&module).as_str();
            self.ok(
                "modules",
                format_args!("{module} is loaded ({implementation})"),
            );
        } else if needed {
            let fix = format!("on a {end}, run `modprobe {module}`");
            self.fail("modules", format_args!("{module} is not loaded"), &fix);
        }
    }

    fn links(&mut self) {
        if self.ports.is_empty() {
            self.fail("link", "there is no RDMA device", ADD_LINK);
        }
        // An adapter's second port is often unused.
        let down = match self.ports.iter().any(Port::is_active) {
            true => Verdict::Warn,
            false => Verdict::Fail,
        };
        let ports = self.ports.iter().map(|port| {
            let verdict = if port.is_active() { Verdict::Ok } else { down };
            (verdict, format!("{} is {}", port.name, port.state))
        });
        for (verdict, detail) in ports.collect::<Vec<_>>() {
            let fix = "check the cable, and run `ip link set INTERFACE up`; \
                InfiniBand also needs a subnet manager";
            self.note(verdict, "link", detail, fix);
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
        let gid = match source {
            IpAddr::V4(source) => source.to_ipv6_mapped(),
            IpAddr::V6(source) => source,
        };
        let start = format!("{route} leaves from {source}");
        let owner = self.ports.iter().find(|port| port.gids.contains(&gid));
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

    fn reach(&mut self, spec: &PathSpec, port: u16) {
        let route = match spec.resolve() {
            Ok(route) => route,
            Err(error) => return self.fail("route", error, "correct the name, or give an address"),
        };
        if !self.route(&route, port) || self.host.client_ctl().is_err() {
            return;
        }
        let server = format!("{route}, port {port}");
        let error = match map::probe(self.host, &route, port, &Name::new(NO_DEVICE)) {
            Err(error) if !causes::OPEN.iter().any(|(errno, _)| error.is(*errno)) => error,
            Err(error) if error.is(libc::EAGAIN) => {
                let detail = format!("{server} answers, but its allow-list is pending");
                return self.note(Verdict::Warn, "server", detail, "run `rnbdctl apply` there");
            }
            _ => return self.ok("server", format_args!("{server} answers")),
        };
        let text = error.to_string();
        let (cause, fix) = match error.errno {
            None => (&*text, "run `rnbdctl doctor` as root"),
            Some(libc::ECONNRESET) => (
                "the connection is refused",
                "run `modprobe rnbd_server` there, or give its port_nr as the port",
            ),
            Some(_) => text
                .split_once("; ")
                .unwrap_or((&text, "see `dmesg` on both hosts")),
        };
        self.fail("server", format_args!("{server}: {cause}"), fix);
    }

    fn client(&mut self, client: &Client) {
        for session in &client.sessions {
            let recover = format!("`rnbdctl recover {}`", session.name);
            for path in &session.paths {
                let detail = format!("{} of {} is {}", path.label(), session.name, path.state);
                if path.is_up() {
                    self.ok("path", detail);
                    continue;
                }
                let why = path.last_error.as_ref().map(|why| format!(": {why}"));
                let fix = format!(
                    "run {recover}; if that fails, `rnbdctl doctor {}`",
                    path.label()
                );
                self.fail("path", detail + &why.unwrap_or_default(), &fix);
            }
            for disk in &session.disks {
                let name = format!("{} ({})", disk.node, disk.label());
                let verdict = if disk.is_open() {
                    Verdict::Ok
                } else {
                    Verdict::Fail
                };
                self.note(
                    verdict,
                    "disk",
                    format_args!("{name} is {}", disk.state),
                    &format!("run {recover}"),
                );
                if disk.lost_writes == Some(true) {
                    self.fail(
                        "disk",
                        format_args!("{name}: {}", disk::LOST_WRITES),
                        &disk::lost_fix(disk),
                    );
                }
            }
        }
    }

    fn server(&mut self, server: &Server) {
        if let Some(search_path) = &server.search_path {
            let fixed = search_path.as_bytes().split(|&byte| byte == b'%').next();
            if !Path::new(OsStr::from_bytes(fixed.unwrap_or_default())).is_dir() {
                let detail = format!("dev_search_path {search_path} is not a directory");
                self.fail("export", detail, "create it, and link the devices there");
            }
        }
        let from_start = self
            .host
            .sysfs
            .text("module/rnbd_server/parameters/access_control");
        let (verdict, detail, fix) = match (server.access_control.as_deref(), from_start.as_deref())
        {
            (Some("on"), Some("Y")) => (Verdict::Ok, "the allow-list is on", ""),
            (Some("on"), _) => (
                Verdict::Warn,
                "the allow-list is on, but was off when the module was loaded",
                "put `options rnbd_server access_control=Y` in /etc/modprobe.d/rnbd.conf",
            ),
            (Some("pending"), _) => (
                Verdict::Fail,
                "the allow-list is pending, so clients are told to wait",
                "give the configuration file a [server] table, and run `rnbdctl apply`",
            ),
            (Some(_), _) => (
                Verdict::Warn,
                "anybody may open any device beneath dev_search_path",
                "list the clients in the configuration file, and run `rnbdctl apply`",
            ),
            (None, _) => (
                Verdict::Warn,
                "anybody may open any device beneath dev_search_path",
                "the C server has no allow-list; keep the search path narrow",
            ),
        };
        self.note(verdict, "access", detail, fix);
    }

    /// Checks the file's disks, and those of its paths that no session has.
    fn configured(&mut self, wanted: &config::Session, disks: &[Disk]) {
        let live = self.host.session_among(&wanted.name, disks);
        for spec in &wanted.paths {
            let has = |live: &Session| spec.resolve().is_ok_and(|route| live.has(&route));
            if !live.as_ref().is_some_and(has) {
                self.reach(spec, wanted.options.port.unwrap_or(DEFAULT_PORT));
                if live.is_some() {
                    let detail = format!("{} lacks the path {spec}", wanted.name);
                    self.fail("path", detail, "run `rnbdctl apply`");
                }
            }
        }
        for config::Disk { device, .. } in &wanted.disks {
            if map::mapped(disks, &wanted.name, device).is_none() {
                let detail = format!("{device}@{} is not mapped", wanted.name);
                self.fail("disk", detail, "run `rnbdctl apply`");
            }
        }
    }

    fn whole_host(&mut self, file: &Path) {
        let config = file.exists().then(|| config::read(file)).transpose();
        let config = config.unwrap_or_else(|error| {
            self.fail(
                "config",
                error,
                "correct the file, and check it with `rnbdctl apply --dry-run`",
            );
            None
        });
        let (sessions, rules) = config.map_or((Vec::new(), None), |c| (c.sessions, c.rules));
        let (client, server) = (self.host.client(), self.host.server());
        let no_role =
            client.is_none() && server.is_none() && sessions.is_empty() && rules.is_none();
        self.module("client", client.is_some(), no_role || !sessions.is_empty());
        self.module("server", server.is_some(), no_role || rules.is_some());
        self.links();
        client.iter().for_each(|client| self.client(client));
        let disks = self.host.disks();
        for session in &sessions {
            self.configured(session, &disks);
        }
        server.iter().for_each(|server| self.server(server));
    }
}

pub fn run(
    host: &Host,
    paths: &[PathSpec],
    port: u16,
    file: &Path,
    format: Format,
) -> Result<Status> {
    let mut doctor = Doctor {
        host,
        ports: ports(host),
        findings: Vec::new(),
    };
    if paths.is_empty() {
        doctor.whole_host(file);
    } else {
        doctor.module("client", host.client_ctl().is_ok(), true);
        doctor.links();
        paths.iter().for_each(|path| doctor.reach(path, port));
    }

    match format {
        Format::Json => output::json(&doctor.findings)?,
        Format::Text => {
            for Finding {
                check,
                status,
                detail,
                fix,
            } in &doctor.findings
            {
                let status = match status {
                    Verdict::Ok => "ok",
                    Verdict::Warn => "warn",
                    Verdict::Fail => "FAIL",
                };
                output::line(format_args!("{status:<5} {check:<8} {detail}"))?;
                if let Some(fix) = fix {
                    output::line(format_args!("{:<5} {:<8} {fix}", "", "fix:"))?;
                }
            }
        }
    }
    let failed = doctor
        .findings
        .iter()
        .any(|finding| finding.status == Verdict::Fail);
    Ok(if failed {
        Status::Failure
    } else {
        Status::Success
    })
}
