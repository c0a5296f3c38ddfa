// SPDX-License-Identifier: GPL-2.0

//! The changes that commands make to the configuration file, each to its text and to its meaning.

use std::{fs, io::ErrorKind, path::Path, slice};

use rnbd_proto::allow::Rule;
use toml_edit::{value, Array, Table, Value};

use super::{
    editor::Editor,
    rewrite::{List, Text},
    server::{Export, Host},
    session::{Disk, Session, UNTIL_UNMAP},
};
use crate::{
    error::{bail, Error, Result},
    key::{self, Key},
    name::{shown, Name},
    options::SessionOptions,
    rules,
    values::{normal, Mode, Timeout},
};

const RULES: List = List::Server("allow");
const EXPORTS: List = List::Server("export");
const HOSTS: List = List::Server("host");

type Fields = Vec<(&'static str, Value)>;

fn field(name: &'static str, content: Option<impl Into<Value>>) -> Option<(&'static str, Value)> {
    Some((name, content?.into()))
}

fn rule_table(rule: &Rule) -> Table {
    let [client, device, access] = rules::words(rule);
    let client = client.strip_prefix("ip:").unwrap_or(&client);
    Table::from_iter([("client", client), ("device", &device), ("access", &access)])
}

fn session_fields(options: &SessionOptions) -> Fields {
    let attempts = options.max_reconnect_attempts;
    let fields = [
        field("port", options.port.map(i64::from)),
        field("policy", options.policy.map(|it| it.to_string())),
        field(
            "heartbeat_timeout_ms",
            options.heartbeat_timeout_ms.map(|n| n.0),
        ),
        field("retry_delay_ms", options.retry_delay_ms.map(|n| n.0)),
        field("max_reconnect_attempts", attempts.map(|n| n.0)),
        field("tos", options.tos.map(|n| n.0)),
    ];
    fields.into_iter().flatten().collect()
}

fn disk_table(disk: &Disk) -> Table {
    let options = &disk.options;
    let timeout = options.no_path_timeout.map(|timeout| match timeout {
        Timeout::Seconds(seconds) => Value::from(seconds),
        Timeout::Forever => timeout.to_string().into(),
    });
    let fields = [
        field("device", Some(disk.device.to_string())),
        field("mode", Some(options.mode.to_string())),
        field("no_path_timeout", timeout),
        field("io_timeout", options.io_timeout.map(|n| n.0)),
        field("protect_writes", options.protect_writes),
        field("poll_queues", options.poll_queues.map(|n| n.0)),
        field(UNTIL_UNMAP, disk.until_unmap.then_some(true)),
    ];
    fields.into_iter().flatten().collect()
}

/// Gives the session at `index` the paths, the options and the disks of `new`.
fn merge(text: &mut Text, index: usize, old: &mut Session, new: &Session) -> Option<()> {
    for path in &new.paths {
        if !old.paths.contains(path) {
            let paths = text.entry(List::Sessions, index)?.get_mut("paths")?;
            paths.as_array_mut()?.push(path.to_string());
            old.paths.push(path.clone());
        }
    }
    for (name, content) in session_fields(&new.options) {
        text.set(List::Sessions, index, name, content)?;
    }
    old.options = new.options.or(&old.options);
    for disk in &new.disks {
        text.push(List::Disks(index), disk_table(disk))?;
        if let Some(earlier) = old.position(&disk.device) {
            text.remove(List::Disks(index), earlier)?;
            old.disks.remove(earlier);
        }
        old.disks.push(disk.clone());
    }
    Some(())
}

fn session_key(session: &Name) -> String {
    format!("keys/{session}.key")
}

fn host_key(host: &Host) -> String {
    format!("hosts/{}.key", host.name)
}

impl Editor {
    /// Makes `wanted` the file's rules, and returns whether that changed it.
    pub fn save(&mut self, wanted: &[Rule]) -> Result<bool> {
        let (before, after) = (rules::index(&self.server().rules), rules::index(wanted));
        if before == after {
            return Ok(false);
        }
        self.edit(|text, config| {
            let all = &mut config.server.get_or_insert_default().rules;
            let is_new = |rule: &&Rule| !before.contains_key(&rules::key(&rule.subject));
            for rule in wanted.iter().filter(is_new) {
                text.push(RULES, rule_table(rule))?;
                all.push(rule.clone());
            }
            // From the end, so that what several leave behind keeps its order.
            for index in (0..before.len()).rev() {
                match after.get(&rules::key(&all[index].subject)) {
                    Some(right) if *right == all[index].right => {}
                    Some(right) => {
                        text.set(RULES, index, "access", right.keyword().into())?;
                        all[index].right = *right;
                    }
                    None => {
                        text.remove(RULES, index)?;
                        all.remove(index);
                    }
                }
            }
            Some(())
        })?;
        Ok(true)
    }

    pub fn add_export(&mut self, export: &Export) -> Result {
        self.edit(|text, config| {
            (config.server.get_or_insert_default().exports).push(export.clone());
            let (name, path) = (export.name.to_string(), export.path.as_path().to_str()?);
            text.push(
                EXPORTS,
                Table::from_iter([("name", &*name), ("path", path)]),
            )
        })
    }

    pub fn remove_export(&mut self, index: usize) -> Result {
        self.edit(|text, config| {
            config.server.as_mut()?.exports.remove(index);
            text.remove(EXPORTS, index)
        })
    }

    fn uses(&self, key: &Path) -> bool {
        let mut sessions = self.config().sessions.iter();
        sessions.any(|session| session.key.as_deref() == Some(key))
            || self.server().hosts.iter().any(|host| host.key == key)
    }

    /// Comes before the edit that names the file, so that a crash leaves no entry without its key.
    fn store_key(&self, path: &Path, key: &Key) -> Result {
        if self.uses(path) {
            bail!("{self} already has {} as another's key", shown(path));
        }
        key::write(path, slice::from_ref(key))
    }

    /// Deletes a key file that an entry has had, if that is where `store_key` has put it.
    fn drop_key(&self, path: &Path, own: &str) -> Result {
        if path != self.beside(own) || self.uses(path) {
            return Ok(());
        }
        match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Error::from(error).context(shown(path)))
            }
            _ => Ok(()),
        }
    }

    pub fn add_host(&mut self, key: &Key) -> Result {
        let mut host = Host {
            name: key.host,
            key: Default::default(),
        };
        let fields = [("name", host.name.to_string()), ("key", host_key(&host))];
        host.key = self.beside(&host_key(&host));
        self.store_key(&host.key, key)?;
        self.edit(|text, config| {
            config.server.get_or_insert_default().hosts.push(host);
            text.push(HOSTS, Table::from_iter(fields))
        })
    }

    pub fn remove_host(&mut self, index: usize) -> Result {
        let host = self.server().hosts[index].clone();
        self.edit(|text, config| {
            config.server.as_mut()?.hosts.remove(index);
            text.remove(HOSTS, index)
        })?;
        self.drop_key(&host.key, &host_key(&host))
    }

    /// The indices of a session, and of its disk.
    fn locate(&self, session: &Name, device: &Name) -> Option<(usize, usize)> {
        let sessions = &self.config().sessions;
        let index = sessions.iter().position(|own| own.name == *session)?;
        Some((index, sessions[index].position(device)?))
    }

    /// Adds `new` with its one disk. An entry for that disk stays if the admin has written it.
    pub fn add_disk(&mut self, new: &Session, key: Option<&Key>) -> Result {
        let old = self.config().session(&new.name);
        let is_admins = |old: &Disk| {
            let mut devices = new.disks.iter().map(|disk| normal(&disk.device));
            !old.until_unmap && devices.any(|device| device == normal(&old.device))
        };
        if old.is_some_and(|old| old.disks.iter().any(is_admins)) {
            return Ok(());
        }
        let key = key.filter(|_| old.is_none());
        let path = self.beside(&session_key(&new.name));
        key.map(|key| self.store_key(&path, key)).transpose()?;
        self.edit(|text, config| {
            if config.session(&new.name).is_none() {
                let mut table = Table::from_iter([("name", new.name.to_string())]);
                table.insert("paths", value(Array::new()));
                table.extend(field("key", key.map(|_| session_key(&new.name))));
                text.push(List::Sessions, table)?;
                config.sessions.push(Session {
                    name: new.name.clone(),
                    key: key.map(|_| path),
                    ..Default::default()
                });
            }
            let index = (config.sessions.iter()).position(|own| own.name == new.name)?;
            merge(text, index, &mut config.sessions[index], new)
        })
    }

    /// Removes a disk that lasts until its unmap, and a session with its last disk.
    pub fn remove_disk(&mut self, session: &Name, device: &Name) -> Result<bool> {
        let Some((index, disk)) = self.locate(session, device) else {
            return Ok(false);
        };
        let old = self.config().sessions[index].clone();
        if !old.disks[disk].until_unmap {
            return Ok(false);
        }
        self.edit(|text, config| {
            if old.disks.len() == 1 {
                config.sessions.remove(index);
                return text.remove(List::Sessions, index);
            }
            config.sessions[index].disks.remove(disk);
            text.remove(List::Disks(index), disk)
        })?;
        let key = old
            .key
            .map(|path| self.drop_key(&path, &session_key(session)));
        key.transpose().map(|_| true)
    }

    pub fn set_mode(&mut self, session: &Name, device: &Name, mode: Mode) -> Result {
        let Some((index, disk)) = self.locate(session, device) else {
            return Ok(());
        };
        if self.config().sessions[index].disks[disk].options.mode == mode {
            return Ok(());
        }
        self.edit(|text, config| {
            config.sessions[index].disks[disk].options.mode = mode;
            text.set(List::Disks(index), disk, "mode", mode.to_string().into())
        })
    }
}
