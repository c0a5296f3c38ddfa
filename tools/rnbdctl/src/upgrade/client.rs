// SPDX-License-Identifier: GPL-2.0

//! A client's disks, which must be unmapped for an upgrade and are then mapped as they were.

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::keys;
use crate::{
    apply,
    config::{self, Config},
    disk,
    error::{bail, Error, Result},
    modules,
    name::Name,
    options::{DiskOptions, SessionOptions},
    state::{self, Host, Implementation},
    steps::{Outcome, Steps},
    sysfs::Dir,
    values::{Mode, Policy, Within, PROBE_PREFIX},
};

/// By the name of its file.
type Settings = BTreeMap<String, String>;

const OF_SESSION: [&str; 5] = [
    "mpath_policy",
    "heartbeat_timeout_ms",
    "retry_delay_ms",
    "max_reconnect_attempts",
    "tos",
];
const OF_DISK: [&str; 5] = [
    "access_mode",
    "no_path_timeout",
    "io_timeout",
    "protect_writes",
    "nr_poll_queues",
];

/// What `heartbeat_timeout_ms` reads as until it is set.
const UNSET_HEARTBEATS: [i64; 2] = [9000, 35000];

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    pub name: Name,
    pub fingerprints: Vec<String>,
    paths: Vec<String>,
    settings: Settings,
    disks: BTreeMap<Name, Settings>,
}

fn read(dir: &Dir, files: [&str; 5]) -> Settings {
    let read = |file: &str| Some((file.into(), state::setting(dir, file)?));
    files.into_iter().filter_map(read).collect()
}

fn get<T: std::str::FromStr>(settings: &Settings, file: &str) -> Option<T> {
    settings.get(file)?.parse().ok()
}

fn disk_options(settings: &Settings) -> Result<DiskOptions> {
    let mode = settings.get("access_mode").map_or("", String::as_str);
    Ok(DiskOptions {
        mode: Mode::from_str(mode, true).map_err(Error::new)?,
        no_path_timeout: get(settings, "no_path_timeout"),
        io_timeout: get(settings, "io_timeout"),
        protect_writes: settings.get("protect_writes").map(|word| word != "no"),
        poll_queues: get(settings, "nr_poll_queues"),
    })
}

impl Session {
    pub fn read_all(host: &Host) -> Vec<Self> {
        let lasts = |session: &state::Session| {
            !session.disks.is_empty()
                && !session.name.as_bytes().starts_with(PROBE_PREFIX.as_bytes())
        };
        let route = |path: &state::Path| {
            path.route()
                .map_or_else(|_| path.label(), |it| it.to_string())
        };
        let disk =
            |disk: &state::Disk| (disk.device.clone(), read(&disk.dir.join("rnbd"), OF_DISK));
        let sessions = host
            .sessions()
            .into_iter()
            .filter(lasts)
            .map(|session| Self {
                paths: session.paths.iter().map(route).collect(),
                settings: read(&session.dir, OF_SESSION),
                disks: session.disks.iter().map(disk).collect(),
                name: session.name,
                fingerprints: session.fingerprints,
            });
        sessions.collect()
    }

    pub fn add_disks_of(&mut self, other: &Self) {
        self.disks.extend(other.disks.clone());
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.name == other.name && self.disks.keys().all(|it| other.disks.contains_key(it))
    }

    /// The kernel shows neither the port nor the key, which therefore come from the file.
    fn as_entry(&self, config: &Config) -> Result<config::Session> {
        let key = keys::of_session(config, &self.fingerprints);
        if key.is_none() && !self.fingerprints.is_empty() {
            bail!("its key is not in the file; map them with `rnbdctl map --key`");
        }
        let settings = &self.settings;
        let heartbeat = get(settings, "heartbeat_timeout_ms");
        let options = SessionOptions {
            port: None,
            policy: (settings.get("mpath_policy")).and_then(|it| Policy::from_str(it, true).ok()),
            heartbeat_timeout_ms: heartbeat.filter(|Within(ms)| !UNSET_HEARTBEATS.contains(ms)),
            retry_delay_ms: get(settings, "retry_delay_ms"),
            max_reconnect_attempts: get(settings, "max_reconnect_attempts"),
            tos: get(settings, "tos"),
        };
        let in_file = config.session(&self.name).map(|it| it.options.clone());
        let disks = self.disks.iter().map(|(device, settings)| {
            Ok(config::Disk {
                device: device.clone(),
                options: disk_options(settings)?,
                until_unmap: false,
            })
        });
        Ok(config::Session {
            name: self.name.clone(),
            paths: self
                .paths
                .iter()
                .map(|path| path.parse())
                .collect::<Result<_>>()?,
            key,
            options: options.or(&in_file.unwrap_or_default()),
            disks: disks.collect::<Result<_>>()?,
        })
    }
}

/// Those of a C client are none of our business.
pub fn own_disks(host: &Host) -> Vec<state::Disk> {
    match host.implementation(modules::CLIENT) {
        Implementation::Rust => host.disks(),
        Implementation::C => Vec::new(),
    }
}

/// Never by force. Returns false at the first that stays.
pub fn unmap(host: &Host, steps: &mut Steps) -> bool {
    own_disks(host).iter().all(|own| {
        // Another disk may have taken its number since the list was read.
        let unmap = || match host.disk_of(&own.session, &own.device) {
            Some(own) => disk::unmap(&own, false),
            None => Ok(()),
        };
        steps.run(format!("unmap {}", own.label()), unmap)
    })
}

pub fn restore(host: &Host, config: &Config, sessions: &[Session], steps: &mut Steps) {
    let mut entries = Vec::new();
    for session in sessions {
        let action = format!("map the disks of {}", session.name);
        match session.as_entry(config) {
            Ok(_) if steps.dry_run => steps.record(action),
            Ok(entry) => entries.push(entry),
            // Another run would do no better.
            Err(why) => steps.cannot(Outcome::Ignored, action, why),
        }
    }
    apply::map_once(host, &entries, steps);
}
