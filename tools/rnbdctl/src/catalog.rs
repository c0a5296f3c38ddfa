// SPDX-License-Identifier: GPL-2.0

//! The exports and the hosts that the server has been given.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use rustix::fs::{major, minor};
use serde::Serialize;

use crate::{
    error::{bail, Error, Result},
    name::Name,
    sysfs::Dir,
};

pub struct Export {
    pub name: Name,
    pub path: Name,
}

/// One of a host's one or two keys.
#[derive(Clone, Serialize)]
pub struct HostKey {
    pub host: String,
    pub fingerprint: String,
    /// Those that are up, and were proved with it.
    pub paths: u64,
}

fn read<T>(ctl: &Dir, file: &str, parse: fn(&[&str]) -> Option<T>) -> Result<Vec<T>> {
    if !ctl.join(file).exists() {
        bail!("the loaded rnbd_server has no {file}; load that of this release");
    }
    let parse = |line: String| {
        parse(&line.split(' ').collect::<Vec<_>>())
            .ok_or_else(|| Error::new(format!("cannot read '{line}' in {file}")))
    };
    ctl.listing(file)?.into_iter().map(parse).collect()
}

pub fn exports(ctl: &Dir) -> Result<Vec<Export>> {
    read(ctl, "exports", |words| {
        Some(Export {
            name: Name::from_kernel(words.first()?),
            path: Name::from_kernel(words.get(1)?),
        })
    })
}

pub fn host_keys(ctl: &Dir) -> Result<Vec<HostKey>> {
    read(ctl, "hosts", |words| {
        Some(HostKey {
            host: words.first()?.to_string(),
            fingerprint: words.get(1)?.to_string(),
            paths: words.get(2)?.parse().ok()?,
        })
    })
}

/// The link in sysfs to the block device at `path`, if there is one.
pub fn block_device(sysfs: &Dir, path: &Path) -> Option<Dir> {
    let metadata = fs::metadata(path).ok()?;
    let number = format!("{}:{}", major(metadata.rdev()), minor(metadata.rdev()));
    (metadata.file_type().is_block_device()).then(|| sysfs.join("dev/block").join(number))
}
