// SPDX-License-Identifier: GPL-2.0

//! The configuration file while a command changes it.

use std::{
    fmt,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{flock, FlockOperation};

use super::{check, directory, rewrite::Text, server::Server, Config};
use crate::{
    durable,
    error::{bail, Error, Result},
    name::shown,
};

static NO_SERVER: Server = Server {
    port: None,
    addresses: None,
    exports: Vec::new(),
    hosts: Vec::new(),
    rules: Vec::new(),
    write_through: Vec::new(),
};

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
    given: PathBuf,
    keys: PathBuf,
    text: String,
    config: Config,
    _lock: Lock,
}

impl Editor {
    pub fn open(given: &Path) -> Result<Self> {
        let failed = |error| Error::from(error).context(shown(given));
        let path = durable::follow(given).map_err(failed)?;
        let bytes = || match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
            _ => fs::read(&path),
        };
        fs::create_dir_all(path.with_file_name("")).map_err(failed)?;
        let lock = Lock::take(path.with_file_name(".rnbdctl.lock")).map_err(failed)?;
        let bytes = bytes().map_err(failed)?;
        Ok(Self {
            config: check(given, &bytes)?,
            text: String::from_utf8(bytes).map_err(Error::new)?,
            path,
            given: given.into(),
            keys: directory(given)?,
            _lock: lock,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// An empty one, if there is no `[server]` table.
    pub fn server(&self) -> &Server {
        self.config.server.as_ref().unwrap_or(&NO_SERVER)
    }

    /// The file that `key = NAME` means.
    pub(super) fn beside(&self, name: &str) -> PathBuf {
        self.keys.join(name)
    }

    /// Stores the text as `change` leaves it, if that reads back as the configuration it leaves.
    pub(super) fn edit(
        &mut self,
        change: impl FnOnce(&mut Text, &mut Config) -> Option<()>,
    ) -> Result {
        let mut wanted = self.config.clone();
        let text = Text::parse(&self.text)
            .and_then(|mut text| change(&mut text, &mut wanted).map(|()| text.render()));
        let says_so =
            |text: &String| check(&self.given, text.as_bytes()).is_ok_and(|c| c == wanted);
        let Some(text) = text.filter(says_so) else {
            bail!("{self} has a form that cannot be edited; write each entry as a [[table]]");
        };
        durable::write(&self.path, &text).map_err(|error| Error::from(error).context(&self))?;
        (self.text, self.config) = (text, wanted);
        Ok(())
    }
}

impl fmt::Display for Editor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&shown(&self.path))
    }
}
