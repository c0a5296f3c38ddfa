// SPDX-License-Identifier: GPL-2.0

//! Asking a server what this client may map, and who holds a device.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    thread::sleep,
    time::Duration,
};

use serde::Serialize;

use crate::{
    address::Route,
    causes,
    error::{bail, Error, Result},
    key::Key,
    name::Name,
    state::{Host, SECTOR},
    sysfs::Causes,
    values::{split_session, DEFAULT_PORT, PROBE_PREFIX},
};

/// The server frees a session's name only a moment after its last unmap.
const NAME_RETRIES_MS: [u64; 3] = [100, 400, 1000];

/// A server that answers that it has no such device has been reached.
pub const NO_DEVICE: &str = "rnbdctl-probe-no-such-device";

/// The session that a line to `map_device` or `discover` joins or makes.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub session: &'a Name,
    pub routes: &'a [Route],
    pub port: Option<u16>,
    pub key: Option<&'a Key>,
}

#[derive(Default, Serialize)]
pub struct Answer {
    pub addresses: Vec<String>,
    pub devices: Vec<Device>,
}

#[derive(Serialize)]
pub struct Device {
    pub name: Name,
    pub size_bytes: u64,
    pub access: String,
    /// How many claims stand.
    pub writers: u64,
    /// Known only if the question was about this device.
    pub holder: Option<Holder>,
    /// How many sessions have it open, readers too. Known on the same terms.
    #[serde(skip)]
    pub sessions: u64,
}

#[derive(Serialize)]
pub struct Holder {
    pub session: Name,
    host: Option<String>,
    address: String,
    mode: String,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "session {}", self.session)?;
        (self.host.iter()).try_for_each(|host| write!(f, " of host {host}"))?;
        write!(f, " at {}, in mode {}", self.address, self.mode)
    }
}

/// A name for a session that lasts a moment.
pub fn probe_session() -> Name {
    let unique = RandomState::new().hash_one(());
    Name::new(format!("{PROBE_PREFIX}{unique:016x}"))
}

/// Repeats `attempt` while the server may still have the session's name.
pub fn with_retries<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    for pause in NAME_RETRIES_MS {
        match attempt() {
            Err(error) if error.is(libc::ECONNRESET) => sleep(Duration::from_millis(pause)),
            result => return result,
        }
    }
    attempt()
}

impl Answer {
    fn take(&mut self, line: &str) -> Option<()> {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["address", address, ..] => self.addresses.push(address.into()),
            ["device", name, sectors, access, writers, ..] => self.devices.push(Device {
                name: Name::from_kernel(name),
                size_bytes: sectors.parse::<u64>().ok()?.saturating_mul(SECTOR),
                access: access.into(),
                writers: writers.parse().ok()?,
                holder: None,
                sessions: 0,
            }),
            ["open", sessions, ..] => self.devices.last_mut()?.sessions = sessions.parse().ok()?,
            ["holder", session, address, mode, ..] => {
                let (session, host) = split_session(&Name::from_kernel(session));
                self.devices.last_mut()?.holder = Some(Holder {
                    session,
                    host: host.map(|host| host.to_string()),
                    address: address.into(),
                    mode: mode.into(),
                });
            }
            ["address" | "device" | "holder" | "open", ..] => return None,
            // A later module may say more.
            _ => {}
        }
        Some(())
    }
}

impl<'a> Target<'a> {
    /// A session that exists, over whatever paths and with whatever key it has.
    pub fn existing(session: &'a Name) -> Self {
        Self {
            session,
            routes: &[],
            port: None,
            key: None,
        }
    }

    /// A line for the kernel, with further `options`. It may hold the secret.
    pub fn line(&self, host: &Host, options: &[String], device: Option<&Name>) -> Result<Vec<u8>> {
        // A client that does not know the option would write it to the log.
        if self.key.is_some() && !host.client_has("key") {
            bail!("the loaded rnbd_client takes no key; load that of this release");
        }
        // The C client applies a port only to the paths that follow it.
        let mut words = vec![format!("dest_port={}", self.port.unwrap_or(DEFAULT_PORT))];
        words.extend(self.routes.iter().map(|route| format!("path={route}")));
        words.extend(self.key.map(|key| format!("key={}", key.reveal())));
        words.extend_from_slice(options);
        let mut line = words.join(" ").into_bytes();
        line.extend([b" sessname=", self.session.as_bytes()].concat());
        if let Some(device) = device {
            line.extend([b" device_path=", device.as_bytes()].concat());
        }
        Ok(line)
    }

    /// What the errnos of such a line mean, with `own` first.
    pub fn causes(&self, own: Causes<'static>) -> Vec<(i32, &'static str)> {
        let of_key = self.key.map_or(&[][..], |_| causes::KEY);
        [own, of_key, causes::OPEN, causes::CONNECT].concat()
    }

    /// Asks about `device`, or about all.
    pub fn ask(&self, host: &Host, device: Option<&Name>) -> Result<Answer> {
        let ctl = host.client_ctl()?;
        if !ctl.join("discover").exists() {
            bail!("the loaded rnbd_client cannot ask a server; load that of this release");
        }
        let line = self.line(host, &[], device)?;
        // The kernel keeps one answer.
        let _turn = ctl.lock("discover")?;
        with_retries(|| ctl.write("discover", &line, &self.causes(causes::DISCOVER)))?;
        let lines = ctl.listing("discovered")?;
        let whose = lines.first().and_then(|line| line.strip_prefix("session "));
        if whose.map(Name::from_kernel).as_ref() != Some(self.session) {
            bail!("another program has asked at the same time; try again");
        }
        let mut answer = Answer::default();
        if let Some(line) = lines.iter().find(|line| answer.take(line).is_none()) {
            bail!("cannot read the answer '{line}'");
        }
        answer.devices.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(answer)
    }

    /// Puts the other writer's name into `refusal`, if that is the cause and the server gives it.
    pub fn name_holder(&self, host: &Host, device: &Name, refusal: Error) -> Error {
        let answer = refusal
            .is(libc::EPERM)
            .then(|| self.ask(host, Some(device)));
        let device = answer.and_then(|answer| answer.ok()?.devices.pop());
        let Some((holder, writers)) = device.and_then(|it| Some((it.holder?, it.writers))) else {
            return refusal;
        };
        let among = match writers {
            ..=1 => String::new(),
            _ => format!(", one of {writers} writers"),
        };
        refusal.reworded(format_args!(
            "another session has the device open for writing, or has a claim on it: \
             {holder}{among}; unmount and unmap it on that host, or revoke that host"
        ))
    }
}
