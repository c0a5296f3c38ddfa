// SPDX-License-Identifier: GPL-2.0

//! The `host` commands. A key is on stable storage before the kernel has it, or a client.

use std::{fs::File, path::Path};

use rnbd_proto::clients::Who;
use serde_json::json;

use crate::{
    access::{self, list::List},
    catalog::{self, HostKey},
    cli::{HostCommand, OneHost},
    config::{self, Editor},
    error::{bail, Result, Status},
    key::{self, Key},
    output::{self, Format},
    rules::Change,
    serving,
    setup::hosts,
    state::Host,
    steps::Steps,
    values::{split_session, HostName},
};

/// One host, as the file and the kernel have it. Nobody else changes either meanwhile.
struct Known<'a> {
    host: &'a Host,
    name: HostName,
    file: Editor,
    loaded: Vec<HostKey>,
    _lock: Option<File>,
}

impl<'a> Known<'a> {
    fn new(host: &'a Host, name: HostName, file: Editor, lock: Option<File>) -> Result<Self> {
        let loaded = host.server_ctl().ok().map(|ctl| catalog::host_keys(&ctl));
        let mut loaded = loaded.transpose()?.unwrap_or_default();
        loaded.retain(|key| key.host == name.to_string());
        Ok(Self {
            host,
            name,
            file,
            loaded,
            _lock: lock,
        })
    }

    fn open(host: &'a Host, which: &OneHost) -> Result<Self> {
        let file = Editor::open(&which.file.config)?;
        Self::new(host, which.name, file, serving::lock(host)?)
    }

    fn index(&self) -> Option<usize> {
        let mut all = self.file.server().hosts.iter();
        all.position(|entry| entry.name == self.name)
    }

    fn entry(&self) -> Result<&config::Host> {
        match self.index() {
            Some(index) => Ok(&self.file.server().hosts[index]),
            None => bail!(
                "{} has no such host; `rnbdctl host list` shows them",
                self.file
            ),
        }
    }

    /// Fails if going over to `keys` would close a path.
    fn spare_paths(&self, keys: &[Key], advice: &str) -> Result {
        match hosts::harm(&self.loaded, keys) {
            Some(harm) => bail!("{harm}; {advice}"),
            None => Ok(()),
        }
    }

    fn load(&self, keys: &[Key], steps: &mut Steps) {
        let Ok(ctl) = self.host.server_ctl() else {
            return access::leave_unloaded(steps);
        };
        let action = format!("load the keys of host {}", self.name);
        steps.run(action, || hosts::set(&ctl, keys));
    }
}

const NOT_IN_FILE: &str = "that key is not in the file; `rnbdctl host remove --force` drops it";

fn add(host: &Host, which: &OneHost, steps: &mut Steps) -> Result<Key> {
    let file = Editor::open(&which.file.config)?;
    let lock = serving::begin(host, &file, steps)?;
    let mut known = Known::new(host, which.name, file, lock)?;
    // The shell has emptied the file that had the key, so a second run must give the same one.
    let (keys, is_new) = match known.entry() {
        Ok(entry) => (hosts::read_keys(entry)?, false),
        Err(_) => (vec![Key::generate(which.name)?], true),
    };
    known.spare_paths(&keys, NOT_IN_FILE)?;
    match is_new {
        true => known.file.add_host(&keys[0])?,
        false => output::complain(format_args!(
            "host {} exists, and this is its key; `rnbdctl host rotate` makes another",
            which.name
        )),
    }
    known.load(&keys, steps);
    serving::finish(host, &known.file, &which.file.config, steps);
    Ok(keys[0].clone())
}

fn rotate(host: &Host, which: &OneHost, steps: &mut Steps) -> Result<Key> {
    let known = Known::open(host, which)?;
    let entry = known.entry()?;
    let [old] = &hosts::read_keys(entry)?[..] else {
        bail!(
            "it has two keys already; `rnbdctl host add {0}` prints the newer again, \
             and `rnbdctl host retire {0}` drops the older",
            which.name
        );
    };
    let keys = [Key::generate(which.name)?, old.clone()];
    known.spare_paths(&keys, NOT_IN_FILE)?;
    key::write(&entry.key, &keys)?;
    known.load(&keys, steps);
    Ok(keys[0].clone())
}

/// Prints the key that `make` gives, and nothing else, on the standard output.
fn hand_out(make: impl FnOnce(&mut Steps) -> Result<Key>, format: Format) -> Result<Status> {
    key::protect_output()?;
    let mut steps = Steps::default();
    let key = make(&mut steps);
    let (status, key) = (steps.complain(), key?);
    match format {
        Format::Text => output::line(key.reveal())?,
        Format::Json => output::json(&json!({
            "host": key.host.to_string(),
            "fingerprint": key.fingerprint(),
            "key": key.reveal(),
        }))?,
    }
    Ok(status)
}

fn retire(known: &Known<'_>, drops_newer: bool, force: bool, steps: &mut Steps) -> Result {
    let entry = known.entry()?;
    let mut keys = hosts::read_keys(entry)?;
    // A run that failed half way has taken the key out of the file, and not out of the kernel.
    let gone = match &keys[..] {
        [only] => (known.loaded.iter().map(|key| key.fingerprint.clone()))
            .find(|it| *it != only.fingerprint()),
        _ => Some(keys.remove(if drops_newer { 0 } else { 1 }).fingerprint()),
    };
    let Some(gone) = gone else {
        bail!("it has only one key; `rnbdctl host rotate` adds another");
    };
    if !force {
        known.spare_paths(&keys, "run `rnbdctl rekey` on that host, or add --force")?;
    }
    key::write(&entry.key, &keys)?;
    steps.record(format!("retire the key {gone}"));
    known.load(&keys, steps);
    Ok(())
}

/// Its rules go too, or the next host of that name would have them.
fn remove(mut known: Known<'_>, force: bool, steps: &mut Steps) -> Result {
    let (host, name, who) = (known.host, known.name, Who::Host(known.name));
    if known.loaded.is_empty() {
        known.entry()?;
    }
    let holders = host.server().map(|server| server.holders());
    let mut disks = Vec::new();
    for (device, holders) in holders.unwrap_or_default() {
        let mut hosts = holders.iter().map(|it| split_session(&it.session).1);
        disks.extend(
            hosts
                .any(|own| own == Some(name))
                .then(|| device.to_string()),
        );
    }
    if !disks.is_empty() && !force {
        let disks = disks.join(" and ");
        bail!("it still has {disks}; unmap that there, or add --force to cut the host off");
    }

    let mut rules = known.file.server().rules.clone();
    rules.retain(|rule| rule.subject.clients != who);
    let mut is_edited = false;
    // Before its rules, since one of them may be all that keeps it out of a wider one.
    if let Some(index) = known.index() {
        known.file.remove_host(index)?;
        is_edited = true;
    }
    if known.file.save(&rules)? || is_edited {
        steps.record(format!("edit {}", known.file));
    }
    let Ok(ctl) = host.server_ctl() else {
        return Ok(());
    };
    if !known.loaded.is_empty() {
        hosts::remove(&ctl, &name.to_string())?;
        steps.record(format!("remove host {name}"));
    }
    let list = List::read(host)?;
    for rule in list.rules.iter().filter(|rule| rule.subject.clients == who) {
        let change = Change::Remove(&rule.subject);
        steps.run(change.to_string(), || list.change(&change));
    }
    Ok(())
}

/// Shows the kernel's keys, and then those of the file's hosts that it lacks.
fn list(host: &Host, path: &Path, format: Format) -> Result {
    let loaded = host.server_ctl().ok().map(|ctl| catalog::host_keys(&ctl));
    let loaded = loaded.transpose()?.unwrap_or_default();
    let mut keys: Vec<_> = (loaded.iter())
        .map(|key| (key.host.clone(), key.fingerprint.clone(), Some(key.paths)))
        .collect();
    let config = path.exists().then(|| config::read(path)).transpose()?;
    for entry in config
        .iter()
        .flat_map(|it| &it.server)
        .flat_map(|it| &it.hosts)
    {
        let name = entry.name.to_string();
        if !loaded.iter().any(|key| key.host == name) {
            let own = hosts::read_keys(entry)?;
            keys.extend(
                own.iter()
                    .map(|key| (name.clone(), key.fingerprint(), None)),
            );
        }
    }
    if format == Format::Json {
        let keys = keys.iter().map(|(host, fingerprint, paths)| {
            json!({ "host": host, "fingerprint": fingerprint, "paths": paths })
        });
        return output::json(&keys.collect::<Vec<_>>());
    }
    let mut rows = vec![Vec::from(["HOST", "KEY", "PATHS"].map(String::from))];
    rows.extend(keys.into_iter().map(|(host, fingerprint, paths)| {
        let paths = paths.map_or("not loaded".into(), |count| count.to_string());
        vec![host, fingerprint, paths]
    }));
    output::line(output::table(&rows, usize::MAX).join("\n"))
}

pub fn run(host: &Host, command: &HostCommand, format: Format) -> Result<Status> {
    let mut steps = Steps::default();
    let (action, result) = match command {
        HostCommand::Add(which) => return hand_out(|steps| add(host, which, steps), format),
        HostCommand::Rotate(which) => return hand_out(|steps| rotate(host, which, steps), format),
        HostCommand::List(file) => {
            return list(host, &file.config, format).map(|()| Status::Success)
        }
        HostCommand::Retire {
            which,
            newer,
            force,
        } => (
            format!("retire a key of {}", which.name),
            Known::open(host, which).and_then(|known| retire(&known, *newer, *force, &mut steps)),
        ),
        HostCommand::Remove { which, force } => (
            format!("remove host {}", which.name),
            Known::open(host, which).and_then(|known| remove(known, *force, &mut steps)),
        ),
    };
    steps.conclude(action, result, format)
}
