// SPDX-License-Identifier: GPL-2.0

//! A host's key, as both ends keep it.

use crate::proto::host::{Host, KeyText};
use base::{prelude::*, secret::Secret};
use core::fmt;

/// Tells one secret from another, and gives nothing of it away.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fingerprint([u8; 8]);

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", u64::from_be_bytes(self.0))
    }
}

base::display!(Fingerprint);
base::display!(Host);

/// A host's name and one of its secrets. Dropping it sleeps.
pub struct Key {
    /// Whose it is.
    pub host: Host,
    /// That of the secret.
    pub fingerprint: Fingerprint,
    /// Makes and checks proofs.
    pub secret: Secret,
}

/// A key and, while one replaces the other, a second of the same host.
pub type Keys = [Option<Arc<Key>>; 2];

impl Key {
    /// Puts the key that is written as `word` into the keyring. A bad one is logged. Sleeps.
    pub fn parse(word: &[u8]) -> Result<Arc<Self>> {
        let text = KeyText::parse(word).map_err(|bad| {
            base::err_limited!("{}\n", bad.reason());
            EINVAL
        })?;
        let label = CString::try_from_fmt(fmt!("rtrs:{}", text.host))?;
        let secret = Secret::new(&label, |bytes| text.read_secret(bytes))?;
        let mac = secret.sign(b"RTRS-FINGERPRINT-1")?;
        let this = Self {
            host: text.host,
            fingerprint: Fingerprint(*mac.first_chunk().ok_or(EINVAL)?),
            secret,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }
}
