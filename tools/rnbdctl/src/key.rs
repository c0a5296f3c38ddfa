// SPDX-License-Identifier: GPL-2.0

//! The keys of hosts, and the files that hold them.
//!
//! No message here repeats what a file holds, since that may be a secret.

use std::{
    fs::{File, Permissions},
    io::{self, Read},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::Path,
};

use hmac::{Hmac, Mac};
use rnbd_proto::host::{KeyText, KEY_MARK, SECRET_LEN};
use rustix::rand::{getrandom, GetRandomFlags};
use sha2::Sha256;

use crate::{
    durable,
    error::{bail, Error, Result},
    name::shown,
    output,
    values::HostName,
};

/// A file that is longer was given by mistake, and may be a disk.
const MAX_FILE_BYTES: u64 = 64 << 10;

/// It has neither `Debug` nor `Display`, so that only [`Key::reveal`] gives the secret away.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    pub host: HostName,
    secret: [u8; SECRET_LEN],
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Key {
    pub fn generate(host: HostName) -> Result<Self> {
        let mut secret = [0; SECRET_LEN];
        match getrandom(&mut secret, GetRandomFlags::empty()).map_err(io::Error::from)? {
            SECRET_LEN => Ok(Self { host, secret }),
            _ => bail!("the kernel gave too few random bytes"),
        }
    }

    fn parse(word: &str) -> Result<Self> {
        let text = KeyText::parse(word.as_bytes()).map_err(|bad| Error::new(bad.reason()))?;
        let (host, mut secret) = (text.host, [0; SECRET_LEN]);
        text.read_secret(&mut secret);
        Ok(Self { host, secret })
    }

    /// The word that the kernel takes.
    pub fn reveal(&self) -> String {
        format!("{KEY_MARK}1:{}:{}", self.host, hex(&self.secret))
    }

    /// What the kernel shows in its place.
    pub fn fingerprint(&self) -> String {
        let mac = Hmac::<Sha256>::new_from_slice(&self.secret).expect("HMAC takes any length");
        let mac = mac.chain_update(b"RTRS-FINGERPRINT-1").finalize();
        hex(&mac.into_bytes()[..8])
    }
}

/// Whether a key, or the start of one, stands anywhere in `text`.
pub fn is_in(text: &str) -> bool {
    text.to_ascii_lowercase().contains(&format!("{KEY_MARK}1:"))
}

fn parse(bytes: &[u8]) -> Result<Vec<Key>> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        bail!("it is too long for a key file");
    }
    let Some(text) = std::str::from_utf8(bytes)
        .ok()
        .filter(|t| !t.contains('\0'))
    else {
        bail!("this is not UTF-8; save the file so");
    };
    let mut keys = Vec::<Key>::new();
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let line = line.split('#').next().unwrap_or_default();
        for word in line.split_whitespace() {
            let key = Key::parse(word).map_err(|why| why.context(format!("line {}", index + 1)))?;
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
    }
    match &keys[..] {
        [] => bail!("it holds no key; `rnbdctl host add NAME` on the server prints one"),
        [one, other] if one.host != other.host => {
            bail!("it holds keys of both {} and {}", one.host, other.host)
        }
        [_] | [_, _] => Ok(keys),
        _ => bail!("it holds more than two keys"),
    }
}

/// Reads one or two keys of one host, the newer first.
pub fn read_all(path: &Path) -> Result<Vec<Key>> {
    let read = || {
        let mut bytes = Vec::new();
        (File::open(path)?.take(MAX_FILE_BYTES + 1)).read_to_end(&mut bytes)?;
        parse(&bytes)
    };
    read().map_err(|error| Error::usage(error).context(shown(path)))
}

/// Reads the key of a client.
pub fn read(path: &Path) -> Result<Key> {
    match <[Key; 1]>::try_from(read_all(path)?) {
        Ok([key]) => Ok(key),
        Err(_) => Err(Error::usage("it holds two keys; keep only the newer").context(shown(path))),
    }
}

/// Why `path` is no place for a secret, if others than its owner can read it.
pub fn exposure(path: &Path) -> Option<String> {
    let metadata = path.metadata().ok().filter(|found| found.is_file())?;
    (metadata.permissions().mode() & 0o044 != 0)
        .then(|| format!("other users can read the key in {}", shown(path)))
}

/// Reads a key that the command line names, and warns if it is no secret on this host.
pub fn read_given(path: &Path) -> Result<Key> {
    let key = read(path)?;
    if let Some(exposure) = exposure(path) {
        output::complain(format_args!("{exposure}; run `chmod 600` on it"));
    }
    Ok(key)
}

pub fn write(path: &Path, keys: &[Key]) -> Result {
    let text: String = keys.iter().map(|key| key.reveal() + "\n").collect();
    durable::write_secret(path, &text).map_err(|error| Error::from(error).context(shown(path)))
}

/// Takes from others the right to read the standard output, if a shell has made that a file.
pub fn protect_output() -> Result {
    let protect = || {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        match file.metadata()?.is_file() {
            true => file.set_permissions(Permissions::from_mode(0o600)),
            false => Ok(()),
        }
    };
    protect().map_err(|error| Error::from(error).context("cannot make the output private"))
}
