// SPDX-License-Identifier: GPL-2.0

//! Mapping a device.

mod command;

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{set_parent_process_death_signal, Signal};

use crate::{
    address::Route,
    causes,
    discovery::{probe_session, with_retries, Target},
    error::{Error, Result},
    key::Key,
    name::Name,
    options::{DiskOptions, SessionOptions, Setting, RUST_ONLY},
    state::{Disk, Host},
    values::{normal, Mode, Timeout},
};
pub use command::{default_session, run, wait_for_node};

/// How long a path gets to connect while others wait for their turn.
const PATIENCE: Duration = Duration::from_millis(1500);

/// One write to `map_device`.
pub struct Request<'a> {
    pub session: &'a Name,
    pub device: &'a Name,
    pub routes: &'a [Route],
    pub key: Option<&'a Key>,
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

    fn target(&self) -> Target<'_> {
        Target {
            session: self.session,
            routes: self.routes,
            port: self.session_options.port,
            key: self.key,
        }
    }

    /// The line, without the options that the loaded client lacks.
    fn line(&self, host: &Host) -> Result<Vec<u8>> {
        let mut words = vec![format!("access_mode={}", self.disk_options.mode)];
        words.extend((self.disk_options.poll_queues).map(|n| format!("nr_poll_queues={}", n.0)));
        words.extend(
            self.settings(host)
                .filter(|s| RUST_ONLY.contains(&s.file) && s.check_support(host).is_ok())
                .map(|Setting { file, value }| format!("{file}={value}")),
        );
        if !self.takes_over && host.client_has("takeover") {
            words.push("takeover=no".into());
        }
        self.target().line(host, &words, Some(self.device))
    }

    fn send_once(&self, host: &Host) -> Result<Disk> {
        let causes = self.target().causes(&[]);
        host.client_ctl()?
            .write("map_device", self.line(host)?, &causes)?;
        host.disk_of(self.session, self.device)
            .ok_or_else(|| Error::new("somebody unmapped the disk at once"))
    }

    /// Maps the disk in a new session, if its path connects at once and nothing else fails.
    ///
    /// Only a fatal signal ends a write to `map_device`, so a child process makes it.
    pub fn send_if_quick(&self, host: &Host) -> Option<Disk> {
        let (line, mut command) = (self.line(host).ok()?, Command::new("/proc/self/exe"));
        command.arg("--sysfs").arg(host.sysfs.path());
        command.args(["internal", "map-device"]);
        // Anybody can read its arguments, and the line may have a key.
        command.stdin(Stdio::piped());
        let silenced = command.stdout(Stdio::null()).stderr(Stdio::null());
        let (mut child, start) = (silenced.spawn().ok()?, Instant::now());
        // Without the line, it fails.
        let _ = child.stdin.take().map(|mut pipe| pipe.write_all(&line));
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
        with_retries(|| self.send_once(host))
            .map_err(|error| self.target().name_holder(host, self.device, error))
    }
}

/// What the child of [`Request::send_if_quick`] does.
pub fn write_for_parent(host: &Host) -> Result {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(io::Error::from)?;
    let mut line = Vec::new();
    io::stdin().read_to_end(&mut line)?;
    host.client_ctl()?.write("map_device", line, &[])
}

/// Whether a map failed before it reached the true server, so that another path may do better.
pub fn is_unreachable(error: &Error) -> bool {
    error.is(libc::EBADE) || causes::CONNECT.iter().any(|(errno, _)| error.is(*errno))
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
pub fn probe(
    host: &Host,
    route: &Route,
    port: u16,
    key: Option<&Key>,
    device: &Name,
) -> Result<u64> {
    let request = Request {
        session: &probe_session(),
        key,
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
