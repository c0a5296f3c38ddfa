// SPDX-License-Identifier: GPL-2.0

//! All that the loaded modules were told. It is kept in a file until it has been restored, so an
//! upgrade that fails or is killed can be run again. It has the fingerprints of keys, and no secret.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{client::Session, server::Server};
use crate::{
    config::Config,
    durable,
    error::{Error, Result},
    modules::{self, Loaded},
    name::{shown, Name},
    state::Host,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    /// In the order of their loading.
    pub modules: Vec<Module>,
    pub server: Option<Server>,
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
}

/// A reboot empties it, and then the configuration file alone counts.
pub fn file(host: &Host) -> PathBuf {
    host.root().path().join("run/rnbd/upgrade.json")
}

impl Snapshot {
    pub fn take(host: &Host, config: &Config) -> Result<Self> {
        let loaded = modules::loaded(host);
        let has = |name| loaded.iter().any(|module| module.name == name);
        let server = has(modules::SERVER).then(|| Server::read(host, config));
        let sessions = has(modules::CLIENT).then(|| Session::read_all(host));
        Ok(Self {
            modules: loaded.iter().map(|it| Module::read(host, it)).collect(),
            server: server.transpose()?,
            sessions: sessions.unwrap_or_default(),
        })
    }

    /// This earlier one, with what has been set up since.
    pub fn updated_by(mut self, now: &Self) -> Self {
        for module in &now.modules {
            if !self.has_module(module) {
                self.modules.push(module.clone());
            }
        }
        if let Some(server) = &now.server {
            if !server.is_pending() || self.server.is_none() {
                self.server = Some(server.clone());
            }
        }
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

    fn has_module(&self, module: &Module) -> bool {
        self.modules.iter().any(|own| own.name == module.name)
    }

    /// Whether `now` has all of its modules, its server's state and its disks.
    pub fn is_within(&self, now: &Self) -> bool {
        let has_disks = |own: &Session| now.sessions.iter().any(|it| own.is_within(it));
        self.modules.iter().all(|module| now.has_module(module))
            && self.server == now.server
            && self.sessions.iter().all(has_disks)
    }

    /// That of an upgrade which is unfinished.
    pub fn read(host: &Host) -> Result<Option<Self>> {
        let path = file(host);
        let read = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => Err(Error::from(error)),
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(Error::new),
        };
        read.map_err(|error| error.context(shown(&path)))
    }

    pub fn write(&self, host: &Host) -> Result {
        let (path, text) = (file(host), serde_json::to_string(self).map_err(Error::new)?);
        durable::write(&path, &text).map_err(|error| Error::from(error).context(shown(&path)))
    }

    pub fn remove(host: &Host) -> Result {
        Ok(fs::remove_file(file(host))?)
    }
}
