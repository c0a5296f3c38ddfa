// SPDX-License-Identifier: GPL-2.0

//! What `map`, `unmap` and `mode` change in the configuration file.

use std::{collections::HashMap, fs, path::Path};

use clap::ValueEnum;

use crate::{
    address::{PathSpec, Route},
    config::{self, Config, Editor, UNTIL_UNMAP},
    error::{bail, Result},
    key::{self, Key},
    name::Name,
    options::{DiskOptions, SessionOptions},
    state::{Disk, Host},
    steps::{Outcome, Steps},
    system,
    values::{normal, Mode, DEFAULT_PORT},
};

/// A map that is to be made again at each boot.
pub struct Map<'a> {
    pub config: &'a Path,
    pub session: &'a Name,
    pub paths: &'a [PathSpec],
    pub session_options: &'a SessionOptions,
    pub device: &'a Name,
    pub disk_options: &'a DiskOptions,
}

/// A boot must not add a second writer to a migration that has long ended.
fn at_boot(mode: Mode) -> Mode {
    match mode {
        Mode::Migration => Mode::Rw,
        _ => mode,
    }
}

fn has_same_server(saved: &config::Session, paths: &[PathSpec]) -> bool {
    let routes =
        |paths: &[PathSpec]| -> Vec<Route> { paths.iter().flat_map(PathSpec::resolve).collect() };
    let (old, new) = (routes(&saved.paths), routes(paths));
    let meets = |a: &Route| old.iter().any(|b| a.leads_to(&b.destination.to_string()));
    new.iter().any(meets)
}

impl Map<'_> {
    /// Returns the key that the map needs, unless it cannot stand beside what the file has.
    fn fit(&self, file: &Editor, given: Option<&Key>) -> Result<Option<Key>> {
        const OTHERWISE: &str = "give another --session, or --temporary";
        let Some(saved) = file.config().session(self.session) else {
            return Ok(given.cloned());
        };
        let port = saved.options.port.unwrap_or(DEFAULT_PORT);
        let asked = self.session_options.port.unwrap_or(DEFAULT_PORT);
        if !has_same_server(saved, self.paths) || port != asked {
            bail!("{file} has the session with another server or port; {OTHERWISE}");
        }
        let mut others = saved.disks.iter();
        let polls = |disk: &config::Disk| disk.options.polls() || self.disk_options.polls();
        if others.any(|disk| normal(&disk.device) != normal(self.device) && polls(disk)) {
            bail!("a disk with poll queues needs a session to itself; {OTHERWISE}");
        }
        match (saved.key.as_deref().map(key::read).transpose()?, given) {
            (None, Some(_)) => bail!("{file} has the session without a key; {OTHERWISE}"),
            (Some(own), Some(given)) if own != *given => {
                bail!("{file} has another key for the session; run `rnbdctl rekey`, or {OTHERWISE}")
            }
            (own, _) => Ok(own),
        }
    }

    /// Finds what is wrong before anything is mapped, and returns the key to map with.
    pub fn check(&self, host: &Host, given: Option<&Key>) -> Result<Option<Key>> {
        let key = self.fit(&Editor::open(self.config)?, given)?;
        let live = host.session_without_disks(self.session);
        if key.is_none() && live.is_some_and(|session| session.host.is_some()) {
            bail!("the session has a key, which the file needs too; give it with --key");
        }
        Ok(key)
    }

    /// The file was not locked during the map, which can take minutes.
    pub fn save(&self, host: &Host, key: Option<&Key>) -> Result {
        let mut file = Editor::open(self.config)?;
        self.fit(&file, key)?;
        let session = config::Session {
            name: self.session.clone(),
            paths: self.paths.to_vec(),
            key: None,
            options: self.session_options.clone(),
            disks: vec![config::Disk {
                device: self.device.clone(),
                options: DiskOptions {
                    mode: at_boot(self.disk_options.mode),
                    ..self.disk_options.clone()
                },
                until_unmap: true,
            }],
        };
        file.add_disk(&session, key)?;
        let mut steps = Steps::default();
        system::enable_unit(host, self.config, &mut steps);
        // Otherwise the unit would map what nobody has asked for now, or change a mode.
        if all_are_mapped(host, file.config()) {
            system::start_unit(host, self.config, &mut steps);
        }
        steps.complain();
        Ok(())
    }
}

fn all_are_mapped(host: &Host, config: &Config) -> bool {
    let disks = host.disks().into_iter();
    let entry = |it: Disk| {
        (
            (normal(&it.device), it.session),
            Mode::from_str(&it.mode, true).ok(),
        )
    };
    let modes: HashMap<_, _> = disks.map(entry).collect();
    config.sessions.iter().all(|session| {
        session.disks.iter().all(|disk| {
            let mode = modes.get(&(normal(&disk.device), session.name.clone()));
            mode == Some(&Some(disk.options.mode))
        })
    })
}

/// Whether `map` may have left something in the file, even if that has a mistake.
fn has_marks(config: &Path) -> bool {
    fs::read(config).is_ok_and(|bytes| {
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = text.lines().map(str::trim_start);
        lines.any(|line| !line.starts_with('#') && line.contains(UNTIL_UNMAP))
    })
}

/// The session and the device of the one disk that `map` has saved as `DEVICE[@SESSION]`.
pub fn find(config: &Path, wanted: &str) -> Option<(Name, Name)> {
    let (config, wanted) = (config::read(config).ok()?, Name::unescape(wanted));
    let mut found = Vec::new();
    for session in &config.sessions {
        for disk in session.disks.iter().filter(|disk| disk.until_unmap) {
            let label = format!("{}@{}", disk.device, session.name);
            if disk.device == wanted || label == wanted.to_string() {
                found.push((session.name.clone(), disk.device.clone()));
            }
        }
    }
    <[_; 1]>::try_from(found).ok().map(|[one]| one)
}

/// Takes a disk out of the file, if `map` has put it there.
pub fn forget(config: &Path, session: &Name, device: &Name, steps: &mut Steps) {
    if !has_marks(config) {
        return;
    }
    let action = format!("take {device}@{session} out of the file");
    match Editor::open(config).and_then(|mut file| file.remove_disk(session, device)) {
        Ok(false) => {}
        Ok(true) => steps.record(action),
        Err(error) => {
            let why = error.hint("if it is there, `apply` or a reboot maps it again");
            steps.cannot(Outcome::Failed, action, why);
        }
    }
}

/// Gives the disk's entry a mode, if it has one.
pub fn set_mode(config: &Path, session: &Name, device: &Name, mode: Mode) -> Result {
    match config.try_exists()? {
        true => Editor::open(config)?.set_mode(session, device, at_boot(mode)),
        false => Ok(()),
    }
}
