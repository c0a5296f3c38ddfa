// SPDX-License-Identifier: GPL-2.0

//! The `rekey` command. A session gets a key only once its server has been seen to take that.

use std::collections::BTreeSet;

use crate::{
    address::{PathSpec, Route},
    causes, cli,
    config::{self, Config, Editor},
    discovery::{probe_session, Target, NO_DEVICE},
    error::{bail, Error, Result, Status},
    key::{self, Key},
    map,
    name::{shown, Name},
    output::Format,
    path,
    state::{Disk, Host, Session},
    steps::{Outcome, Steps},
    system,
};

/// The session keeps its old key too, until a server has taken this one.
pub fn offer(session: &Session, key: &Key) -> Result {
    if session.host.is_none() {
        bail!("it was made without a key; unmap its disks, and map them with one");
    }
    session.dir.write("key", key.reveal(), causes::REKEY)
}

/// The sessions of the key's host, whether they run or are only in the file.
fn candidates(host: &Host, config: &Config, key: &Key) -> BTreeSet<Name> {
    let live = host.sessions().into_iter();
    let live = live.filter(|session| session.host == Some(key.host.to_string()));
    let saved = config.sessions.iter().filter(|session| {
        let old = session.key.as_deref().and_then(|path| key::read(path).ok());
        old.is_some_and(|old| old.host == key.host)
    });
    let saved = saved.map(|session| session.name.clone());
    live.map(|session| session.name).chain(saved).collect()
}

/// Proves `key` to the server of the session `name`, in a session of its own.
fn try_key(host: &Host, config: &Config, name: &Name, key: &Key, port: Option<u16>) -> Result {
    let (live, saved) = (host.session_without_disks(name), config.session(name));
    let (routes, owner): (Vec<Result<Route>>, _) = match (live, saved) {
        (Some(live), _) => {
            let up = live.paths.iter().filter(|path| path.is_up());
            let down = live.paths.iter().filter(|path| !path.is_up());
            let routes = up.chain(down).map(|path| path.route());
            (routes.collect(), live.host)
        }
        (None, Some(saved)) => {
            let owner = saved.key.as_ref().map(|_| key.host.to_string());
            (saved.paths.iter().map(PathSpec::resolve).collect(), owner)
        }
        (None, None) => bail!("there is no such session; `rnbdctl list` shows them"),
    };
    match owner {
        None => bail!("it has no key to replace; unmap its disks, and map them with one"),
        Some(owner) if owner != key.host.to_string() => {
            bail!("it belongs to host {owner}, and the key to {}", key.host)
        }
        Some(_) => {}
    }
    let mut result = Err(Error::new("it has no path"));
    for route in routes.into_iter().flatten() {
        let target = Target {
            session: &probe_session(),
            routes: &[route],
            port: port.or(saved.and_then(|saved| saved.options.port)),
            key: Some(key),
        };
        result = target.ask(host, Some(&Name::new(NO_DEVICE))).map(drop);
        if !result.as_ref().is_err_and(map::is_unreachable) {
            break;
        }
    }
    result
}

fn store(command: &cli::Rekey, name: &Name, key: &Key, taken: &BTreeSet<Name>) -> Result {
    let file = Editor::open(&command.file.config)?;
    let sessions = &file.config().sessions;
    let Some(path) = file.config().session(name).and_then(|it| it.key.as_ref()) else {
        bail!("{file} gives the session no key");
    };
    let mut users = sessions.iter().filter(|it| it.key.as_ref() == Some(path));
    if let Some(other) = users.find(|user| !taken.contains(&user.name)) {
        let (path, other) = (shown(path), &other.name);
        bail!("{path} is also the key of {other}; give each server's sessions a file of their own");
    }
    key::write(path, std::slice::from_ref(key))
}

/// Only a new connection uses the new key. One path at a time, so that the others carry the I/O.
fn reconnect(session: &Session, steps: &mut Steps) {
    let fails_at_once = |disk: &Disk| disk.no_path_timeout.as_deref() == Some("0");
    let up: Vec<_> = session.paths.iter().filter(|path| path.is_up()).collect();
    for path in &up {
        let action = format!("reconnect {} of {}", path.label(), session.name);
        if up.len() == 1 && session.disks.iter().any(fails_at_once) {
            let why = Error::new("it is the only path, and a disk has no_path_timeout 0");
            let why = why.hint("run `rnbdctl path reconnect --force` when its I/O may fail");
            return steps.cannot(Outcome::Deferred, action, why);
        }
        if !steps.run(action, || path::reconnect(path)) {
            return;
        }
    }
}

pub fn run(host: &Host, command: &cli::Rekey, format: Format) -> Result<Status> {
    let key = key::read_given(&command.key)?;
    let path = &command.file.config;
    let config = path.exists().then(|| config::read(path)).transpose()?;
    let config = config.unwrap_or_default();
    system::load_client(host)?;
    let names = match &command.session {
        Some(name) => BTreeSet::from([name.clone()]),
        None => candidates(host, &config, &key),
    };
    if names.is_empty() {
        bail!("no session has a key of host {}", key.host);
    }

    let (mut taken, mut refused) = (BTreeSet::new(), Vec::new());
    for name in names {
        match try_key(host, &config, &name, &key, command.port) {
            Ok(()) => _ = taken.insert(name),
            Err(error) => refused.push((name, error)),
        }
    }
    let action = |name: &Name| format!("give {name} the key {}", key.fingerprint());
    let mut steps = Steps::default();
    for (name, error) in refused {
        // A host may have the same name on several servers, with a key for each.
        let outcome = match error.is(libc::EKEYREJECTED) && !taken.is_empty() {
            true => Outcome::Ignored,
            false => Outcome::Failed,
        };
        steps.cannot(outcome, action(&name), error);
    }
    for name in &taken {
        let live = host.session(name);
        let give = || {
            if config.session(name).is_some() {
                store(command, name, &key, &taken)?;
            }
            live.iter().try_for_each(|session| offer(session, &key))
        };
        if steps.run(action(name), give) {
            (live.iter()).for_each(|session| reconnect(session, &mut steps));
        }
    }
    steps.report(format)
}
