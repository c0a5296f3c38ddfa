// SPDX-License-Identifier: GPL-2.0

//! Mapping a device.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs,
    hash::{BuildHasher, RandomState},
    io,
    os::unix::ffi::OsStrExt,
    path::Path,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use rnbd_proto::options::MAX_PATHS;
use rustix::process::{set_parent_process_death_signal, Signal};

use crate::{
    address::{PathSpec, Route},
    causes, cli,
    error::{bail, Error, Result},
    name::Name,
    options::{DiskOptions, SessionOptions, Setting, RUST_ONLY},
    output::{self, Format},
    path,
    state::{Disk, Host, Session},
    values::{normal, Mode, SessionName, Timeout, DEFAULT_PORT, PROBE_PREFIX},
};

/// The server frees a session's name only a moment after its last unmap.
const NAME_RETRIES_MS: [u64; 3] = [100, 400, 1000];

/// How long a path gets to connect while others wait for their turn.
const PATIENCE: Duration = Duration::from_millis(1500);

const NODE_TIMEOUT: Duration = Duration::from_secs(10);

/// One write to `map_device`.
pub struct Request<'a> {
    pub session: &'a Name,
    pub device: &'a Name,
    pub routes: &'a [Route],
    pub session_options: &'a SessionOptions,
    pub disk_options: &'a DiskOptions,
    /// Whether it may take the claim of another host whose session has ended.
    pub takes_over: bool,
}

impl Request<'_> {
    fn settings(&self, host: &Host) -> impl Iterator<Item = Setting> {
        let settings = self.session_options.settings().into_iter();
        settings.chain(self.disk_options.settings(host))
    }

    /// The line, without the options that the loaded client lacks.
    fn line(&self, host: &Host) -> Vec<u8> {
        // The C client applies a port only to the paths that follow it.
        let port = self.session_options.port.unwrap_or(DEFAULT_PORT);
        let mut words = vec![format!("dest_port={port}")];
        words.extend(self.routes.iter().map(|route| format!("path={route}")));
        words.push(format!("access_mode={}", self.disk_options.mode));
        words.extend((self.disk_options.poll_queues).map(|n| format!("nr_poll_queues={}", n.0)));
        words.extend(
            self.settings(host)
                .filter(|s| RUST_ONLY.contains(&s.file) && s.check_support(host).is_ok())
                .map(|Setting { file, value }| format!("{file}={value}")),
        );
        if !self.takes_over && host.client_has("takeover") {
            words.push("takeover=no".into());
        }
        [
            words.join(" ").as_bytes(),
            b" sessname=",
            self.session.as_bytes(),
            b" device_path=",
            self.device.as_bytes(),
        ]
        .concat()
    }

    fn send_once(&self, host: &Host) -> Result<Disk> {
        let causes = [causes::OPEN, causes::CONNECT].concat();
        host.client_ctl()?
            .write("map_device", self.line(host), &causes)?;
        host.disk_of(self.session, self.device)
            .ok_or_else(|| Error::new("somebody unmapped the disk at once"))
    }

    /// Maps the disk in a new session, if its path connects at once and nothing else fails.
    ///
    /// Only a fatal signal ends a write to `map_device`, so a child process makes it.
    pub fn send_if_quick(&self, host: &Host) -> Option<Disk> {
        let mut command = Command::new("/proc/self/exe");
        command.arg("--sysfs").arg(host.sysfs.path());
        command.args(["internal", "map-device"]);
        command.arg(OsStr::from_bytes(&self.line(host)));
        let silenced = command.stdout(Stdio::null()).stderr(Stdio::null());
        let (mut child, start) = (silenced.spawn().ok()?, Instant::now());
        let connected = || {
            let session = host.session_without_disks(self.session);
            session.is_some_and(|session| !session.paths.is_empty())
        };
        while matches!(child.try_wait(), Ok(None)) && !connected() {
            if start.elapsed() > PATIENCE && child.kill().is_ok() {
                break;
            }
            sleep(Duration::from_millis(5));
        }
        // However it has ended, the disk tells whether it has worked.
        let _ = child.wait();
        host.disk_of(self.session, self.device)
    }

    pub fn send(&self, host: &Host) -> Result<Disk> {
        for pause in NAME_RETRIES_MS {
            match self.send_once(host) {
                Err(error) if error.is(libc::ECONNRESET) => sleep(Duration::from_millis(pause)),
                result => return result,
            }
        }
        self.send_once(host)
    }
}

/// What the child of [`Request::send_if_quick`] does.
pub fn write_for_parent(host: &Host, line: &OsStr) -> Result {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(io::Error::from)?;
    host.client_ctl()?.write("map_device", line.as_bytes(), &[])
}

/// Whether a map failed before it reached the server, so that another path may do better.
pub fn is_unreachable(error: &Error) -> bool {
    causes::CONNECT.iter().any(|(errno, _)| error.is(*errno))
}

/// The names under which one session has mapped its devices.
#[derive(Default)]
pub struct Mapped(HashMap<Name, Name>);

impl Mapped {
    /// For each session that has a disk.
    pub fn all(host: &Host) -> HashMap<Name, Self> {
        let mut all = HashMap::<_, Self>::new();
        for disk in host.disks() {
            all.entry(disk.session).or_default().add(disk.device);
        }
        all
    }

    pub fn add(&mut self, device: Name) {
        self.0.entry(normal(&device)).or_insert(device);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The disk for `device`, however its slashes were written. It is read anew, since it may have
    /// gone and another have taken its number.
    pub fn disk(&self, host: &Host, session: &Name, device: &Name) -> Option<Disk> {
        host.disk_of(session, self.0.get(&normal(device))?)
    }
}

/// Maps `device` read-only in a session of its own, and returns its size.
pub fn probe(host: &Host, route: &Route, port: u16, device: &Name) -> Result<u64> {
    let unique = RandomState::new().hash_one(());
    let request = Request {
        session: &Name::new(format!("{PROBE_PREFIX}{unique:016x}")),
        device,
        routes: std::slice::from_ref(route),
        session_options: &SessionOptions {
            port: Some(port),
            ..Default::default()
        },
        disk_options: &DiskOptions {
            mode: Mode::Ro,
            // The scan for partitions must not wait for a server that goes away.
            no_path_timeout: Some(Timeout::Seconds(0)),
            ..Default::default()
        },
        takes_over: false,
    };
    let disk = request.send_once(host)?;
    disk.dir
        .write("rnbd/unmap_device", "force", causes::UNMAP)?;
    Ok(disk.size_bytes)
}

/// A name must differ for each server of a client, and for each client of a server.
fn default_session(server: &PathSpec) -> Result<SessionName> {
    let hostname = fs::read_to_string("/proc/sys/kernel/hostname")
        .map_err(|error| Error::from(error).context("cannot read the host name"))?;
    let name = format!("{}-{}", hostname.trim(), server.server());
    name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
        .parse()
}

/// The kernel ignores the paths of a map that joins a session, wherever they lead.
fn join(session: &Session, request: &Request<'_>) -> Result {
    let wanted = normal(request.device);
    if let Some(disk) = session.disks.iter().find(|d| normal(&d.device) == wanted) {
        bail!("it is mapped already, as {}", disk.node);
    }
    let polls = |disk: &Disk| {
        disk.dir
            .number("rnbd/nr_poll_queues")
            .is_some_and(|n| n != 0)
    };
    if request.disk_options.polls() || session.disks.iter().any(polls) {
        bail!("a disk with poll queues needs a session to itself; give another --session");
    }
    let leads_to = |route: &Route| session.paths.iter().any(|path| path.leads_where(route));
    if !request.routes.iter().any(leads_to) {
        bail!("the session exists, with no path to this server; give another --session");
    }
    for route in request.routes.iter().filter(|route| !session.has(route)) {
        path::add(session, route).map_err(|error| error.context(route))?;
    }
    Ok(())
}

fn map(host: &Host, request: &Request<'_>) -> Result<Disk> {
    host.client_ctl()?;
    request
        .settings(host)
        .try_for_each(|setting| setting.check_support(host))?;
    // Without either, it is just beginning or ending, and the kernel waits for that.
    if let Some(session) = host
        .session(request.session)
        .filter(|s| !(s.disks.is_empty() && s.paths.is_empty()))
    {
        join(&session, request)?;
    }
    request.send(host).map_err(|error| {
        if !is_unreachable(&error) {
            return error;
        }
        let port = request
            .session_options
            .port
            .map(|port| format!("--port {port}"));
        let words: Vec<_> = request
            .routes
            .iter()
            .map(Route::to_string)
            .chain(port)
            .collect();
        error.hint(format_args!(
            "`rnbdctl doctor {}` checks each step",
            words.join(" ")
        ))
    })
}

fn wait_for_node(disk: &Disk) -> Result {
    let start = Instant::now();
    while !Path::new(&disk.node).exists() {
        if start.elapsed() > NODE_TIMEOUT {
            bail!("its node does not appear; is devtmpfs mounted on /dev?");
        }
        sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn finish(host: &Host, disk: &Disk, options: &SessionOptions) -> Result {
    let session = host.find_session(&disk.session)?;
    for setting in options.settings() {
        setting
            .write(&session.dir)
            .map_err(|error| error.context(setting.file))?;
    }
    wait_for_node(disk)
}

pub fn run(host: &Host, command: cli::Map, format: Format) -> Result {
    if command.paths.len() >= MAX_PATHS {
        let message = format!("a map takes {MAX_PATHS} paths; add more with `rnbdctl path add`");
        return Err(Error::usage(message));
    }
    let SessionName(session) = match command.session {
        Some(session) => session,
        None => default_session(&command.server)?,
    };
    let specs = [&command.server].into_iter().chain(&command.paths);
    let request = Request {
        session: &session,
        device: &command.device.0,
        routes: &specs.map(PathSpec::resolve).collect::<Result<Vec<_>>>()?,
        session_options: &command.session_options,
        disk_options: &command.disk_options,
        takes_over: true,
    };
    let disk = map(host, &request)
        .map_err(|error| error.context(format_args!("cannot map {}@{session}", request.device)))?;
    finish(host, &disk, request.session_options)
        .map_err(|error| error.context(format_args!("{} is mapped, but", disk.node)))?;
    match format {
        Format::Text => output::line(&disk.node),
        Format::Json => output::json(&disk),
    }
}
