// SPDX-License-Identifier: GPL-2.0

//! Replacing the configuration file, so that a crash leaves the old one or the new one.

use std::{
    fmt,
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{fchown, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rnbd_proto::allow::Rule;
use rustix::fs::{flock, FlockOperation};
use tempfile::NamedTempFile;

use super::{check, rewrite::rewrite};
use crate::{
    error::{bail, Error, Result},
    rules,
};

/// As many links as the kernel follows.
const MAX_LINKS: usize = 40;

/// A file that only its owner can open, so that no other user can hold up a revoke.
struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    fn take(path: PathBuf) -> io::Result<Self> {
        loop {
            let mut options = File::options();
            let file = options.write(true).create(true).mode(0o600).open(&path)?;
            flock(&file, FlockOperation::LockExclusive)?;
            // Whoever had it before has removed it.
            let held = file.metadata()?.ino();
            if fs::metadata(&path).is_ok_and(|named| named.ino() == held) {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // One that stays behind is taken and removed by the next edit.
        let _ = fs::remove_file(&self.path);
    }
}

/// The configuration file, which may not exist yet. No other `Editor` has it meanwhile.
pub struct Editor {
    /// Not a link, so that the links to it stay.
    path: PathBuf,
    directory: PathBuf,
    text: String,
    rules: Option<Vec<Rule>>,
    _lock: Lock,
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist.
fn follow(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        match fs::read_link(&path) {
            Ok(target) => path = path.with_file_name("").join(target),
            Err(_) => break,
        }
    }
    Ok(path)
}

impl Editor {
    pub fn open(given: &Path) -> Result<Self> {
        let failed = |error| Error::from(error).context(given.display());
        let path = follow(given).map_err(failed)?;
        let bytes = || match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
            _ => fs::read(&path),
        };
        let directory = path.with_file_name("");
        fs::create_dir_all(&directory).map_err(failed)?;
        let lock = Lock::take(directory.join(".rnbdctl.lock")).map_err(failed)?;
        let bytes = bytes().map_err(failed)?;
        Ok(Self {
            rules: check(given, &bytes)?.rules,
            text: String::from_utf8(bytes).map_err(Error::new)?,
            path,
            directory,
            _lock: lock,
        })
    }

    /// The rules as they were read, if there is a `[server]` table.
    pub fn rules(&self) -> Option<&[Rule]> {
        self.rules.as_deref()
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        let mut new = NamedTempFile::new_in(&self.directory)?;
        new.write_all(text.as_bytes())?;
        let permissions = match fs::metadata(&self.path) {
            Ok(old) => {
                fchown(&new, Some(old.uid()), Some(old.gid()))?;
                old.permissions()
            }
            Err(_) => Permissions::from_mode(0o644),
        };
        new.as_file().set_permissions(permissions)?;
        new.as_file().sync_all()?;
        new.persist(&self.path)?;
        File::open(&self.directory)?.sync_all()
    }

    /// Makes `wanted` the file's rules, and returns whether that changed it.
    pub fn save(&self, wanted: &[Rule]) -> Result<bool> {
        let old = self.rules().unwrap_or_default();
        if rules::changes(old, wanted).is_empty() {
            return Ok(false);
        }
        let says_so = |text: &String| {
            let found = check(&self.path, text.as_bytes()).ok();
            let found = found.and_then(|config| config.rules);
            found.is_some_and(|found| rules::index(&found) == rules::index(wanted))
        };
        let Some(text) = rewrite(&self.text, old, wanted).filter(says_so) else {
            bail!("{self} has its rules in a form that cannot be edited; use [[server.allow]]");
        };
        self.replace(&text)
            .map_err(|error| Error::from(error).context(self))?;
        Ok(true)
    }
}

impl fmt::Display for Editor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
