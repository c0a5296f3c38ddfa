// SPDX-License-Identifier: GPL-2.0

//! The modules that `modprobe` would load, by the index that `depmod` keeps for each kernel.

use std::{collections::BTreeMap, fs, path::PathBuf};

use super::{BASE, NAMES};
use crate::{state::Host, sysfs::Dir};

/// Our modules among those of one kernel.
pub struct Installed(BTreeMap<&'static str, Entry>);

pub struct Entry {
    pub path: PathBuf,
    /// The files of all modules that it needs.
    pub needs: Vec<PathBuf>,
}

fn name_of(path: &str) -> Option<&'static str> {
    let (name, _) = path.rsplit('/').next()?.split_once(".ko")?;
    NAMES.into_iter().find(|own| *own == name)
}

fn all_kernels(host: &Host) -> Dir {
    host.root().join("lib/modules")
}

impl Installed {
    fn read(kernel: &Dir) -> Self {
        let file = |path: &str| kernel.path().join(path);
        let index = fs::read_to_string(file("modules.dep")).unwrap_or_default();
        let entries = index.lines().filter_map(|line| {
            let (path, needs) = line.split_once(':')?;
            let (name, needs) = (name_of(path)?, needs.split_whitespace());
            let is_rust = name == BASE || needs.clone().any(|it| name_of(it) == Some(BASE));
            let (path, needs) = (file(path), needs.map(file).collect());
            is_rust.then_some((name, Entry { path, needs }))
        });
        Self(entries.collect())
    }

    pub fn for_running_kernel(host: &Host) -> Self {
        match host.release() {
            Some(release) => Self::read(&all_kernels(host).join(release)),
            None => Self(BTreeMap::new()),
        }
    }

    /// By their releases.
    pub fn for_newer_kernels(host: &Host) -> Vec<(String, Self)> {
        let Some(running) = host.release() else {
            return Vec::new();
        };
        let kernels = all_kernels(host).children().into_iter();
        kernels
            .map(|(release, dir)| (release.to_string(), dir))
            // Headers alone, or a kernel that was removed, also leave a directory.
            .filter(|(release, dir)| rank(release) > rank(&running) && dir.join("kernel").exists())
            .map(|(release, dir)| (release, Self::read(&dir)))
            .collect()
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.0.get(name)
    }
}

/// Orders releases by Linux's version, and then by the numbers that a distribution adds.
fn rank(release: &str) -> (Vec<u64>, bool, Vec<u64>) {
    let numbers = |text: &str| -> Vec<u64> {
        let words = text.split(|c: char| !c.is_ascii_digit());
        words.filter_map(|word| word.parse().ok()).collect()
    };
    let end = release.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (version, rest) = release.split_at(end.unwrap_or(release.len()));
    let mut version = numbers(version);
    version.resize(3, 0);
    (version, !rest.starts_with("-rc"), numbers(rest))
}

#[cfg(test)]
mod tests {
    #[test]
    fn releases_are_in_the_order_of_their_age() {
        let releases = [
            "7.2.11+deb13-amd64",
            "7.3.0-rc7",
            "7.3+deb14-amd64",
            "7.3.8-9-generic",
            "7.3.8-10-generic",
            "7.10.1",
        ];
        assert!(releases.map(super::rank).is_sorted_by(|a, b| a < b));
    }
}
