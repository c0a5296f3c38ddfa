// SPDX-License-Identifier: GPL-2.0

//! All that the loaded modules were told. It is kept in a file until it has been restored, so an
//! upgrade that fails or is killed can be run again. It has the fingerprints of keys, and no secret.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::ErrorKind,
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{client::Session, server::Server};
use crate::{
    claim::Claim,
    config::Config,
    durable,
    error::{bail, Error, Result},
    modules::{self, Loaded},
    name::{shown, Name},
    state::Host,
};

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    version: u32,
    /// In the order of their loading.
    pub modules: Vec<Module>,
    pub server: Option<Server>,
    /// The kernel's names for the devices that clients have claimed.
    claimed: BTreeSet<Name>,
    pub sessions: Vec<Session>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Module {
    pub name: String,
    pub parameters: BTreeMap<String, Name>,
}

impl Module {
    fn read(host: &Host, module: &Loaded) -> Self {
        let dir = module.dir.join("parameters");
        let read = |name: String| dir.name(&name).map(|value| (name, value));
        let mut parameters: BTreeMap<_, _> = dir.entries().into_iter().filter_map(read).collect();
        if module.name == modules::SERVER {
            // Clients return to the port that it has now. And with N, it would admit everybody
            // until its rules are back, even if its list has been switched on since.
            let ctl = host.server_ctl().ok();
            let read = |file| ctl.as_ref()?.name(file);
            parameters.extend(read("port").map(|port| ("port_nr".into(), port)));
            parameters.insert("access_control".into(), Name::new("Y"));
        }
        let name = module.name.into();
        Self { name, parameters }
    }

    /// Whether `other` is this module, with the same value for each parameter that both have.
    fn is_within(&self, other: &Self) -> bool {
        let is_kept = |(key, value)| other.parameters.get(key).is_none_or(|now| now == value);
        self.name == other.name && self.parameters.iter().all(is_kept)
    }
}

/// A reboot empties it, and then the configuration file alone counts.
pub fn file(host: &Host) -> PathBuf {
    host.root().path().join("run/rnbd/upgrade.json")
}

/// Has a line for each claimed device. While there is no server to ask, udev reads this.
fn claimed_file(host: &Host) -> PathBuf {
    file(host).with_extension("claimed")
}

fn claimed(host: &Host) -> BTreeSet<Name> {
    let claims = host.server_ctl().and_then(|ctl| Claim::read_all(&ctl));
    let claims = claims.unwrap_or_default().into_iter();
    let standing = claims.filter(|claim| claim.state == "attached" || claim.awaits_its_client());
    standing.filter_map(|claim| claim.backing).collect()
}

impl Snapshot {
    pub fn take(host: &Host, config: &Config) -> Result<Self> {
        let loaded = modules::loaded(host);
        let has = |name| loaded.iter().any(|module| module.name == name);
        let server = has(modules::SERVER).then(|| Server::read(host, config));
        let sessions = has(modules::CLIENT).then(|| Session::read_all(host));
        Ok(Self {
            version: VERSION,
            claimed: claimed(host),
            modules: loaded.iter().map(|it| Module::read(host, it)).collect(),
            server: server.transpose()?,
            sessions: sessions.unwrap_or_default(),
        })
    }

    /// This earlier one, with what has been set up since.
    pub fn updated_by(mut self, now: &Self) -> Self {
        for module in &now.modules {
            if !self.modules.iter().any(|own| own.name == module.name) {
                self.modules.push(module.clone());
            }
        }
        if let Some(server) = &now.server {
            if !server.is_pending() || self.server.is_none() {
                self.server = Some(server.clone());
            }
        }
        self.claimed.extend(now.claimed.iter().cloned());
        for session in &now.sessions {
            match self
                .sessions
                .iter_mut()
                .find(|own| own.name == session.name)
            {
                Some(own) => own.add_disks_of(session),
                None => self.sessions.push(session.clone()),
            }
        }
        self
    }

    /// Whether `now` has all of its modules, its server's state and its disks.
    pub fn is_within(&self, now: &Self) -> bool {
        let has_disks = |own: &Session| now.sessions.iter().any(|it| own.is_within(it));
        let is_loaded = |own: &Module| now.modules.iter().any(|it| own.is_within(it));
        self.modules.iter().all(is_loaded)
            && self.server == now.server
            && self.sessions.iter().all(has_disks)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(bytes).map_err(Error::new)?;
        if value["version"] != VERSION {
            bail!("another rnbdctl has written it; finish with that one, or delete the file");
        }
        serde_json::from_value(value).map_err(Error::new)
    }

    /// That of an upgrade which is unfinished.
    pub fn read(host: &Host) -> Result<Option<Self>> {
        let path = file(host);
        let read = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => Err(Error::from(error)),
            Ok(bytes) => Self::parse(&bytes).map(Some),
        };
        read.map_err(|error| error.context(shown(&path)))
    }

    pub fn write(&self, host: &Host) -> Result {
        let claimed = self
            .claimed
            .iter()
            .map(|name| format!("{name}\n"))
            .collect();
        let state = serde_json::to_string(self).map_err(Error::new)?;
        for (path, text) in [(claimed_file(host), claimed), (file(host), state)] {
            durable::write(&path, &text)
                .map_err(|error| Error::from(error).context(shown(&path)))?;
        }
        Ok(())
    }

    pub fn remove(host: &Host) -> Result {
        fs::remove_file(file(host))?;
        Ok(fs::remove_file(claimed_file(host))?)
    }
}
