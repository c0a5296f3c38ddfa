// SPDX-License-Identifier: GPL-2.0

//! The kernel shows only a key's fingerprint, so the key itself must be found in a file.

use std::path::PathBuf;

use crate::{
    config::Config,
    key::{self, Key},
};

/// Those of `fingerprints` that the file has for the server's host of that name.
pub fn of_host(config: &Config, name: &str, fingerprints: &[String]) -> Vec<Key> {
    let entries = config.server.iter().flat_map(|server| &server.hosts);
    let entries = entries.filter(|entry| entry.name.to_string() == name);
    let keys = entries.flat_map(|entry| key::read_all(&entry.key).unwrap_or_default());
    let is_loaded =
        |key: &Key| key.host.to_string() == name && fingerprints.contains(&key.fingerprint());
    keys.filter(is_loaded).collect()
}

/// The file of any session that has one of these keys.
pub fn of_session(config: &Config, fingerprints: &[String]) -> Option<PathBuf> {
    let mut files = config
        .sessions
        .iter()
        .flat_map(|session| session.key.clone());
    files.find(|file| key::read(file).is_ok_and(|key| fingerprints.contains(&key.fingerprint())))
}
