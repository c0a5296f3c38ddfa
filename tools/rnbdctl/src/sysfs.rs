// SPDX-License-Identifier: GPL-2.0

//! Reading and writing the modules' files.

use std::{
    ffi::OsStr,
    fs,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::fs::{flock, FlockOperation};

use crate::{
    error::{bail, Error, Result},
    name::{plain, shown, Name},
};

/// What the errnos of a file mean.
pub type Causes<'a> = &'a [(i32, &'a str)];

/// How often a long file is read before giving up on one that keeps changing.
const LISTING_ATTEMPTS: usize = 100;

/// A directory. It can go at any moment, so a read that fails is no error.
#[derive(Clone, Debug)]
pub struct Dir(PathBuf);

impl Dir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        Self(self.0.join(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// The subdirectories, also those behind links, in the order of their names.
    pub fn children(&self) -> Vec<(Name, Self)> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut children: Vec<_> = entries
            .map(|entry| (Name::new(entry.file_name().as_bytes()), Self(entry.path())))
            .filter(|(_, dir)| dir.0.is_dir())
            .collect();
        children.sort_by(|a, b| a.0.cmp(&b.0));
        children
    }

    /// The subdirectory of exactly that name, which may be any bytes.
    pub fn child(&self, name: &[u8]) -> Option<Self> {
        let name = OsStr::from_bytes(name);
        let path = self.0.join(name);
        (path.file_name() == Some(name) && path.is_dir()).then_some(Self(path))
    }

    /// The name of the directory that this link leads to.
    pub fn target(&self) -> Option<String> {
        let target = fs::read_link(&self.0).ok()?;
        Some(plain(target.file_name()?.as_bytes()))
    }

    pub fn real_path(&self) -> Option<PathBuf> {
        fs::canonicalize(&self.0).ok()
    }

    /// The names of all entries.
    pub fn entries(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .map(|entry| plain(entry.file_name().as_bytes()))
            .collect()
    }

    pub fn binary(&self, file: &str) -> Option<Vec<u8>> {
        fs::read(self.0.join(file)).ok()
    }

    fn bytes(&self, file: &str) -> Option<Vec<u8>> {
        let mut bytes = self.binary(file)?;
        if bytes.ends_with(b"\n") {
            bytes.pop();
        }
        Some(bytes)
    }

    pub fn name(&self, file: &str) -> Option<Name> {
        self.bytes(file).map(Name::new)
    }

    /// The content, safe to print.
    pub fn text(&self, file: &str) -> Option<String> {
        self.bytes(file).map(|bytes| plain(&bytes))
    }

    /// The lines that are not empty, safe to print.
    pub fn lines(&self, file: &str) -> Option<Vec<String>> {
        self.listing(file).ok()
    }

    /// The same for a file of any length, whose absence must not pass for an empty list.
    pub fn listing(&self, file: &str) -> Result<Vec<String>> {
        let path = self.0.join(file);
        for _ in 0..LISTING_ATTEMPTS {
            match fs::read(&path) {
                // It has changed between two pages.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => bail!("{}: {error}", shown(&path)),
                Ok(bytes) => {
                    let lines = bytes.split(|&byte| byte == b'\n');
                    return Ok(lines.filter(|line| !line.is_empty()).map(plain).collect());
                }
            }
        }
        bail!("{} keeps changing", shown(&path))
    }

    /// The first `N` words, if they are numbers.
    pub fn numbers<const N: usize>(&self, file: &str) -> Option<[u64; N]> {
        let text = self.text(file)?;
        let words = text.split_whitespace().take(N);
        let numbers: Option<Vec<_>> = words.map(|word| word.parse().ok()).collect();
        numbers?.try_into().ok()
    }

    pub fn number(&self, file: &str) -> Option<u64> {
        self.numbers(file).map(|[number]| number)
    }

    fn open_to_write(&self, file: &str) -> Result<fs::File> {
        let path = self.0.join(file);
        match fs::File::options().append(true).open(&path) {
            Ok(file) => Ok(file),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                bail!("only root may write to {}", shown(&path))
            }
            Err(error) => bail!("{}: {error}", shown(&path)),
        }
    }

    /// Waits for whoever else has locked `file`, and keeps them waiting until the result is dropped.
    pub fn lock(&self, file: &str) -> Result<fs::File> {
        let file = self.open_to_write(file)?;
        flock(&file, FlockOperation::LockExclusive).map_err(io::Error::from)?;
        Ok(file)
    }

    /// Writes one line, and blocks for as long as the kernel works on it.
    pub fn write(&self, file: &str, line: impl AsRef<[u8]>, causes: Causes<'_>) -> Result {
        // Not `write_all`: the kernel would take a second write for another command.
        let line = [line.as_ref(), b"\n"].concat();
        match self.open_to_write(file)?.write(&line) {
            Ok(written) if written == line.len() => Ok(()),
            Ok(_) => bail!("{} took only part of the line", shown(&self.0.join(file))),
            Err(error) => Err(refusal(&error, causes)),
        }
    }
}

fn refusal(error: &io::Error, causes: Causes<'_>) -> Error {
    let errno = error.raw_os_error();
    let mut refusal = match causes.iter().find(|(known, _)| Some(*known) == errno) {
        Some((_, cause)) => Error::new(cause),
        None => Error::new(error).hint("`dmesg` may say more"),
    };
    refusal.errno = errno;
    refusal
}
