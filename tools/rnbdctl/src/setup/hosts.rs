// SPDX-License-Identifier: GPL-2.0

//! The hosts that the server knows by their keys.

use std::collections::{BTreeMap, BTreeSet};

use super::Licence;
use crate::{
    catalog::{self, HostKey},
    config,
    error::{bail, Result},
    key::{self, Key},
    name::shown,
    state::Host,
    steps::{Outcome, Steps},
    sysfs::Dir,
};

/// The newer first.
pub fn read_keys(entry: &config::Host) -> Result<Vec<Key>> {
    let keys = key::read_all(&entry.key)?;
    if let Some(other) = keys.iter().find(|key| key.host != entry.name) {
        let (path, owner) = (shown(&entry.key), other.host);
        bail!("{path} has the key of {owner}, not that of {}", entry.name);
    }
    Ok(keys)
}

pub fn set(ctl: &Dir, keys: &[Key]) -> Result {
    let words: Vec<_> = keys.iter().map(Key::reveal).collect();
    ctl.write("set_host", words.join(" "), &[])
}

pub fn remove(ctl: &Dir, name: &str) -> Result {
    ctl.write("remove_host", name, &[])
}

/// What closes if `keys` take the place of one host's `loaded` ones.
pub fn harm(loaded: &[HostKey], keys: &[Key]) -> Option<String> {
    let stays = |old: &HostKey| keys.iter().any(|key| key.fingerprint() == old.fingerprint);
    let old = loaded.iter().find(|old| old.paths != 0 && !stays(old))?;
    Some(format!(
        "{} still has paths that use the key {}",
        old.host, old.fingerprint
    ))
}

pub fn apply(host: &Host, wanted: &[config::Host], licence: Licence, steps: &mut Steps) {
    let (ctl, all) = match (host.server_ctl()).and_then(|ctl| Ok((catalog::host_keys(&ctl)?, ctl)))
    {
        Ok((all, ctl)) => (ctl, all),
        Err(_) if wanted.is_empty() => return,
        Err(error) => return steps.cannot(Outcome::Failed, "load the hosts".into(), error),
    };
    let mut listed = BTreeMap::<_, Vec<_>>::new();
    for key in all {
        listed.entry(key.host.clone()).or_default().push(key);
    }
    for entry in wanted {
        let loaded = listed.remove(&entry.name.to_string()).unwrap_or_default();
        let action = format!("load the keys of host {}", entry.name);
        match read_keys(entry) {
            Err(error) => steps.cannot(Outcome::Failed, action, error),
            Ok(keys) => {
                let old: BTreeSet<_> = loaded.iter().map(|key| key.fingerprint.clone()).collect();
                if old != keys.iter().map(Key::fingerprint).collect() {
                    licence.change(action, harm(&loaded, &keys), steps, || set(&ctl, &keys));
                }
            }
        }
    }
    for (name, loaded) in &listed {
        let action = format!("remove host {name}");
        licence.remove(action, harm(loaded, &[]), steps, || remove(&ctl, name));
    }
}
