// SPDX-License-Identifier: GPL-2.0

//! The hosts that the server knows by name, and their keys.

use crate::proto::{host::Host, text};
use base::{prelude::*, sysfs::Lines};
use rtrs_server::{Fingerprint, Key, Keys, Path};

#[derive(Default)]
pub(crate) struct Hosts(RBTree<Host, Keys>);

/// Reads a write to `set_host`.
pub(crate) fn parse(input: &[u8]) -> Result<(Host, Keys)> {
    let mut words = text::words(input);
    let (Some(first), second, None) = (words.next(), words.next(), words.next()) else {
        base::err_limited!("set_host takes one or two keys\n");
        return Err(EINVAL);
    };
    let (first, second) = (Key::parse(first)?, second.map(Key::parse).transpose()?);
    if second.as_ref().is_some_and(|key| key.host != first.host) {
        base::err_limited!("set_host: the keys are of two hosts\n");
        return Err(EINVAL);
    }
    let second = second.filter(|key| key.fingerprint != first.fingerprint);
    let host = Host::new(first.host.as_bytes()).ok_or(EINVAL)?;
    Ok((host, [Some(first), second]))
}

impl Hosts {
    pub(crate) fn keys(&self, host: &Host) -> Option<&Keys> {
        self.0.get(host)
    }

    pub(crate) fn set(&mut self, host: Host, keys: Keys) -> Result {
        self.0.try_create_and_insert(host, keys, GFP_KERNEL)?;
        Ok(())
    }

    pub(crate) fn remove(&mut self, host: &Host) -> Result {
        self.0.remove(host).map(drop).ok_or(ENOENT)
    }

    /// Whether the key that `path` was proved with is still one of its `host`'s.
    pub(crate) fn vouches_for(&self, host: &Host, path: &Path) -> bool {
        let mut keys = self.keys(host).into_iter().flatten().flatten();
        keys.any(|key| Some(key.fingerprint) == path.fingerprint())
    }

    /// The content of `ctl/hosts`, given how many `paths` each key has.
    pub(crate) fn list(&self, paths: &PathCounts, lines: &mut Lines) -> Result {
        for (host, keys) in self.0.iter() {
            for key in keys.iter().flatten() {
                let count = paths.get(&(*host, key.fingerprint)).unwrap_or(&0);
                writeln!(lines, "{host} {} {count}", key.fingerprint)?;
            }
        }
        Ok(())
    }
}

pub(crate) type PathCounts = RBTree<(Host, Fingerprint), usize>;
