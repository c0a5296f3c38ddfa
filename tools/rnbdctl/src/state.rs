// SPDX-License-Identifier: GPL-2.0

//! What the modules show, read into values. Whatever the C modules lack is optional.

mod server;

use std::{collections::BTreeMap, fs, path};

use serde::Serialize;

use crate::{
    address::{PathSpec, Route},
    advice,
    error::{bail, Result},
    name::Name,
    scope::Scope,
    sysfs::Dir,
};
pub use server::{Export, NamedExport, Server, ServerSession};

pub const SECTOR: u64 = 512;

/// This machine.
pub struct Host {
    pub sysfs: Dir,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Implementation {
    Rust,
    C,
}

impl Implementation {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::C => "c",
        }
    }
}

#[derive(Serialize)]
pub struct Client {
    pub implementation: Implementation,
    pub sessions: Vec<Session>,
}

#[derive(Serialize)]
pub struct Session {
    pub name: Name,
    pub policy: String,
    /// Whose key it has.
    pub host: Option<String>,
    /// Those of its one or two keys, the newer first.
    pub fingerprints: Vec<String>,
    pub disks: Vec<Disk>,
    pub paths: Vec<Path>,
    #[serde(skip)]
    pub dir: Dir,
}

#[derive(Clone, Serialize)]
pub struct Disk {
    pub node: String,
    pub session: Name,
    pub device: Name,
    pub mode: String,
    pub state: String,
    pub size_bytes: u64,
    /// The identity of its device, which is the same on every host.
    pub serial: Option<String>,
    pub no_path_timeout: Option<String>,
    pub io_timeout: Option<u64>,
    pub lost_writes: Option<bool>,
    pub io: Option<String>,
    /// The keyword for why it cannot do all of its I/O.
    pub cause: Option<String>,
    /// The same as a sentence.
    pub reason: Option<String>,
    pub next_step: Option<String>,
    /// The age of the oldest request if that is overdue, or else 0.
    pub stalled_ms: Option<u64>,
    pub failed_requests: Option<FailedRequests>,
    pub losses: Option<u64>,
    pub protection: Option<Protection>,
    /// What keeps acknowledged writes safe, and the reason if they are written through.
    pub writes: Option<String>,
    pub copied_bytes: Option<u64>,
    pub replays: Option<u64>,
    /// `/sys/block/rnbdN`.
    #[serde(skip)]
    pub dir: Dir,
}

#[derive(Clone, Copy, Serialize)]
pub struct FailedRequests {
    pub reads: u64,
    pub writes: u64,
    pub others: u64,
}

/// What the server still knows after a reboot.
#[derive(Clone, Copy, Serialize)]
pub struct Protection {
    /// Who has had the device for writing.
    pub record: bool,
    /// Which device it is.
    pub identity: bool,
}

#[derive(Serialize)]
pub struct Path {
    pub source: String,
    pub destination: String,
    pub state: String,
    pub hca: String,
    pub hca_port: u64,
    pub extensions: Option<String>,
    pub last_error: Option<String>,
    pub round_trip_ns: Option<u64>,
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub write_bytes: u64,
    pub in_flight: Option<u64>,
    pub failovers: Option<u64>,
    pub reconnects: Option<u64>,
    pub failed_reconnects: Option<u64>,
    /// The interface that its addresses are on, if they are link-local and it is connected.
    pub interface: Option<Scope>,
    #[serde(skip)]
    pub dir: Dir,
}

impl Host {
    /// The directory that sysfs is mounted in, which also has `proc` and `lib/modules`.
    pub fn root(&self) -> Dir {
        let sysfs = self.sysfs.path();
        Dir::new(sysfs.parent().unwrap_or(sysfs).into())
    }

    /// What `uname -r` prints.
    pub fn release(&self) -> Option<String> {
        self.root().text("proc/sys/kernel/osrelease")
    }

    /// The `ctl` directory of `client` or `server`.
    fn ctl(&self, end: &str) -> Result<Dir> {
        let dir = self.sysfs.join(format!("class/rnbd-{end}/ctl"));
        if !dir.exists() {
            bail!("rnbd_{end} is not loaded; run `modprobe rnbd_{end}`");
        }
        Ok(dir)
    }

    pub fn client_ctl(&self) -> Result<Dir> {
        self.ctl("client")
    }

    pub fn server_ctl(&self) -> Result<Dir> {
        self.ctl("server")
    }

    pub fn implementation(&self, module: &str) -> Implementation {
        match self.sysfs.text(&format!("module/{module}/version")) {
            Some(version) if version.contains("rust") => Implementation::Rust,
            _ => Implementation::C,
        }
    }

    pub fn client_has(&self, feature: &str) -> bool {
        let features = self.client_ctl().ok().and_then(|ctl| ctl.text("features"));
        features.is_some_and(|all| all.split(' ').any(|word| word == feature))
    }

    pub fn disks(&self) -> Vec<Disk> {
        let links = self.sysfs.join("block").entries().into_iter();
        let mut names: Vec<_> = links.filter(|name| name.starts_with("rnbd")).collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names.iter().filter_map(|name| self.disk(name)).collect()
    }

    /// The disk that the kernel calls `name`.
    pub fn disk(&self, name: &str) -> Option<Disk> {
        Disk::read(name, self.sysfs.join("block").join(name))
    }

    /// The disk that `session` has mapped under exactly that name. It reads no other.
    pub fn disk_of(&self, session: &Name, device: &Name) -> Option<Disk> {
        let link = [device.as_bytes(), b"@", session.as_bytes()].concat();
        let link: Vec<_> = link
            .into_iter()
            .map(|byte| if byte == b'/' { b'!' } else { byte })
            .collect();
        let links = self.client_ctl().ok()?.join("devices");
        self.disk(&links.child(&link)?.target()?)
            .filter(|disk| disk.session == *session && disk.device == *device)
    }

    /// Finds a disk by its node or a link to that, by `DEVICE@SESSION`, or by `DEVICE`.
    pub fn find_disk(&self, wanted: &str) -> Result<Disk> {
        self.client_ctl()?;
        let given = path::Path::new("/dev").join(wanted);
        let node = fs::canonicalize(&given).unwrap_or(given);
        let mut disks = self.disks();
        if let Some(disk) = disks.iter().find(|disk| node.as_os_str() == &*disk.node) {
            return Ok(disk.clone());
        }
        let name = Name::unescape(wanted);
        disks.retain(|disk| disk.is_called(wanted));
        match disks.as_slice() {
            [] => bail!("{name} is not a mapped disk; `rnbdctl list` shows them"),
            [disk] => Ok(disk.clone()),
            _ => {
                let all: Vec<_> = disks.iter().map(Disk::label).collect();
                bail!("{name} is ambiguous: {}", all.join(", "))
            }
        }
    }

    /// Only a disk tells which session it belongs to, so whoever looks up many sessions reads the
    /// disks once.
    pub fn disks_by_session(&self) -> BTreeMap<Name, Vec<Disk>> {
        by_session(self.disks(), |disk| &disk.session)
    }

    pub fn sessions(&self) -> Vec<Session> {
        let mut disks = self.disks_by_session();
        let sessions = self.sysfs.join("class/rtrs-client").children().into_iter();
        let sessions = sessions.map(|(name, dir)| {
            let own = disks.remove(&name).unwrap_or_default();
            Session::read(self, name, dir, own)
        });
        sessions.collect()
    }

    pub fn session(&self, name: &Name) -> Option<Session> {
        let mut session = self.session_without_disks(name)?;
        session.disks = self.disks_by_session().remove(name).unwrap_or_default();
        Some(session)
    }

    pub fn session_without_disks(&self, name: &Name) -> Option<Session> {
        let sessions = self.sysfs.join("class/rtrs-client");
        let dir = sessions.child(name.as_bytes())?;
        Some(Session::read(self, name.clone(), dir, Vec::new()))
    }

    pub fn find_session(&self, name: &Name) -> Result<Session> {
        self.client_ctl()?;
        match self.session(name) {
            Some(session) => Ok(session),
            None => bail!("this client has no session {name}; `rnbdctl list` shows them"),
        }
    }

    pub fn client(&self) -> Option<Client> {
        self.client_ctl().ok()?;
        Some(Client {
            implementation: self.implementation("rnbd_client"),
            sessions: self.sessions(),
        })
    }
}

impl Session {
    fn read(host: &Host, name: Name, dir: Dir, disks: Vec<Disk>) -> Self {
        let key = dir.text("key").unwrap_or_default();
        let (owner, fingerprints) = key.split_once(' ').unzip();
        let fingerprints = fingerprints.unwrap_or_default().split_whitespace();
        Self {
            host: owner.map(String::from),
            fingerprints: fingerprints.map(String::from).collect(),
            policy: setting(&dir, "mpath_policy").unwrap_or_default(),
            disks,
            paths: paths(host, &dir),
            name,
            dir,
        }
    }

    pub fn has(&self, route: &Route) -> bool {
        self.paths.iter().any(|path| path.is(route))
    }
}

/// Groups `items`, and keeps their order within each session.
fn by_session<T>(items: Vec<T>, session: fn(&T) -> &Name) -> BTreeMap<Name, Vec<T>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for item in items {
        groups.entry(session(&item).clone()).or_default().push(item);
    }
    groups
}

/// A file's value, without the abbreviation that follows a policy.
pub fn setting(dir: &Dir, file: &str) -> Option<String> {
    Some(dir.text(file)?.split(' ').next()?.to_owned())
}

fn is_serial(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Disk {
    fn read(name: &str, dir: Dir) -> Option<Self> {
        let cause = dir.text("rnbd/cause").unwrap_or_default();
        let (cause, reason) = cause.split_once(": ").unzip();
        let failed = dir.numbers("rnbd/failed_requests");
        let mut disk = Self {
            node: format!("/dev/{name}"),
            session: dir.name("rnbd/session")?,
            device: dir.name("rnbd/mapping_path")?,
            mode: dir.text("rnbd/access_mode")?,
            state: dir.text("rnbd/state")?,
            size_bytes: dir.number("size")?.saturating_mul(SECTOR),
            serial: (dir.text("rnbd/serial")).filter(|it| is_serial(it)),
            no_path_timeout: dir.text("rnbd/no_path_timeout"),
            io_timeout: dir.number("rnbd/io_timeout"),
            lost_writes: dir.number("rnbd/lost_writes").map(|lost| lost != 0),
            io: dir.text("rnbd/io"),
            cause: cause.map(String::from),
            reason: reason.map(String::from),
            next_step: None,
            stalled_ms: dir.number("rnbd/stalled_ms"),
            failed_requests: failed.map(|[reads, writes, others]| FailedRequests {
                reads,
                writes,
                others,
            }),
            losses: dir.number("rnbd/losses"),
            writes: dir.text("rnbd/writes"),
            copied_bytes: dir.number("rnbd/copied_bytes"),
            replays: dir.number("rnbd/replays"),
            protection: dir.text("rnbd/protection").map(|words| Protection {
                record: words.split(' ').any(|word| word == "record"),
                identity: words.split(' ').any(|word| word == "identity"),
            }),
            dir,
        };
        disk.next_step = advice::next_step(
            &disk.node,
            disk.cause.as_deref(),
            disk.is_open(),
            disk.copied_bytes > Some(0),
        );
        Some(disk)
    }

    pub fn label(&self) -> String {
        format!("{}@{}", self.device, self.session)
    }

    /// Whether `text` is its `DEVICE` or its `DEVICE@SESSION`.
    pub fn is_called(&self, text: &str) -> bool {
        let name = Name::unescape(text);
        self.device == name || self.label() == name.to_string()
    }

    pub fn is_open(&self) -> bool {
        self.state == "open"
    }

    pub fn is_stopped(&self) -> bool {
        self.io.as_deref() == Some("stopped")
    }

    pub fn has_cause(&self, keyword: &str) -> bool {
        self.cause.as_deref() == Some(keyword)
    }

    /// How it stands and why, to follow "is".
    pub fn condition(&self) -> String {
        let (Some(io), Some(cause), Some(reason)) = (&self.io, &self.cause, &self.reason) else {
            return self.state.clone();
        };
        match overdue(self.stalled_ms) {
            Some(age) => format!("{io} ({cause}): {reason}; {age}"),
            None => format!("{io} ({cause}): {reason}"),
        }
    }

    /// What has gone wrong since the map, if anything has.
    pub fn past_failures(&self) -> Option<String> {
        let FailedRequests {
            reads,
            writes,
            others,
        } = self.failed_requests?;
        let losses = self.losses?;
        ([reads, writes, others, losses] != [0; 4]).then(|| {
            format!("failed reads {reads}, writes {writes}, others {others}; losses {losses}")
        })
    }

    /// Its condition and the next step, if it cannot do all of its I/O.
    pub fn trouble(&self) -> Option<String> {
        let next_step = self.next_step.as_ref()?;
        Some(format!("{}; {next_step}", self.condition()))
    }
}

/// A `stalled_ms` in words, unless no request is overdue.
fn overdue(stalled_ms: Option<u64>) -> Option<String> {
    let ms = stalled_ms.filter(|&ms| ms != 0)?;
    Some(format!("its oldest request is {} s old", ms / 1000))
}

impl Path {
    fn read(host: &Host, dir: Dir) -> Option<Self> {
        let [reads, read_bytes, writes, write_bytes] = dir.numbers("stats/rdma")?;
        let client_only = dir.numbers::<6>("stats/rdma");
        let attempts = dir.numbers::<2>("stats/reconnects");
        // The server shows a path only while it is connected.
        let state = match client_only {
            Some(_) => dir.text("state")?,
            None => "connected".into(),
        };
        let (source, destination) = (dir.text("src_addr")?, dir.text("dst_addr")?);
        let interface = match client_only {
            // A VLAN that is down would be taken for its parent.
            _ if state != "connected" => None,
            Some(_) => Scope::of_path(&host.sysfs, &dir, &source, &destination),
            None => Scope::of_path(&host.sysfs, &dir, &destination, &source),
        };
        Some(Self {
            source,
            destination,
            state,
            hca: dir.text("hca_name").unwrap_or_default(),
            hca_port: dir.number("hca_port").unwrap_or_default(),
            extensions: dir.text("extensions"),
            last_error: dir.text("last_error").filter(|error| error != "none"),
            round_trip_ns: dir.number("cur_latency").filter(|&ns| ns != 0),
            reads,
            read_bytes,
            writes,
            write_bytes,
            in_flight: client_only.map(|[.., in_flight, _]| in_flight),
            failovers: client_only.map(|[.., failovers]| failovers),
            reconnects: attempts.map(|[succeeded, _]| succeeded),
            failed_reconnects: attempts.map(|[_, failed]| failed),
            interface,
            dir,
        })
    }

    pub fn label(&self) -> String {
        format!("{}@{}", self.source, self.destination)
    }

    pub fn is_up(&self) -> bool {
        self.state == "connected"
    }

    pub fn is(&self, route: &Route) -> bool {
        route.matches(&self.source, &self.destination) && self.is_in_scope_of(route)
    }

    /// Whether it leads to the same address as `route`, from any source.
    pub fn leads_where(&self, route: &Route) -> bool {
        route.leads_to(&self.destination) && self.is_in_scope_of(route)
    }

    /// True unless both have a scope, and those differ.
    pub fn is_in_scope_of(&self, route: &Route) -> bool {
        let scopes = self.interface.as_ref().zip(route.scope());
        scopes.is_none_or(|(own, other)| !own.is_other(other))
    }

    /// What makes another path like it.
    pub fn route(&self) -> Result<Route> {
        let scope = self.interface.as_ref().map(|scope| format!("%{scope}"));
        let scope = scope.unwrap_or_default();
        let text = format!("{}{scope}@{}{scope}", self.source, self.destination);
        text.parse::<PathSpec>()?.resolve()
    }
}

fn paths(host: &Host, session: &Dir) -> Vec<Path> {
    let dirs = session.join("paths").children().into_iter();
    dirs.filter_map(|(_, dir)| Path::read(host, dir)).collect()
}
