// SPDX-License-Identifier: GPL-2.0

//! Replacing a file, so that a crash leaves the old one or the new one.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{fchown, DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

/// As many links as the kernel follows.
const MAX_LINKS: usize = 40;

/// Unlike `canonicalize`, this also follows a link to a file that does not exist.
pub fn follow(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        match fs::read_link(&path) {
            Ok(target) => path = path.with_file_name("").join(target),
            Err(_) => break,
        }
    }
    Ok(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Only its owner can read the new file, unless `prepare` changes that.
fn replace(path: &Path, text: &str, prepare: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
    let mut new = NamedTempFile::new_in(path.with_file_name(""))?;
    new.write_all(text.as_bytes())?;
    prepare(new.as_file())?;
    new.as_file().sync_all()?;
    new.persist(path)?;
    sync_parent(path)
}

/// Keeps the owner and the mode of `path`, which is no link.
pub fn write(path: &Path, text: &str) -> io::Result<()> {
    replace(path, text, |new| match fs::metadata(path) {
        Ok(old) => {
            fchown(new, Some(old.uid()), Some(old.gid()))?;
            new.set_permissions(old.permissions())
        }
        Err(_) => new.set_permissions(Permissions::from_mode(0o644)),
    })
}

/// Makes the file's directory too, if need be.
pub fn write_secret(path: &Path, text: &str) -> io::Result<()> {
    let path = follow(path)?;
    let directory = path.parent().unwrap_or(&path);
    match DirBuilder::new().mode(0o700).create(directory) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        result => result.and_then(|()| sync_parent(directory))?,
    }
    replace(&path, text, |_| Ok(()))
}
