// SPDX-License-Identifier: GPL-2.0

//! A session's key, and the one that is to replace it.

use base::{prelude::*, sysfs::Page};
use rtrs::{proto::host::Host, Key, Keys};

/// The old key stays until a server has taken the new one, so a wrong one harms nothing.
#[pin_data]
pub(crate) struct SessionKeys {
    /// It is the same for the life of the session.
    pub(crate) host: Option<Host>,
    /// The one on trial, and the one that is known to work.
    #[pin]
    keys: Mutex<Keys>,
}

impl SessionKeys {
    pub(crate) fn new(key: Option<Arc<Key>>) -> impl PinInit<Self> {
        pin_init!(Self {
            host: key.as_ref().map(|key| key.host),
            keys <- new_mutex!([None, key]),
        })
    }

    /// What a link is to offer, the better first.
    pub(crate) fn offer(&self) -> Option<[Arc<Key>; 2]> {
        let [new, old] = self.keys.lock().clone();
        Some([new.or(old.clone())?, old?])
    }

    pub(crate) fn has(&self, key: &Key) -> bool {
        let is_same = |own: &Arc<Key>| (own.host, own.fingerprint) == (key.host, key.fingerprint);
        self.keys.lock().iter().flatten().any(is_same)
    }

    /// Puts `key` on trial, in place of any other that is.
    pub(crate) fn propose(&self, key: Arc<Key>) -> Result {
        if self.host.ok_or(ENOKEY)? != key.host {
            return Err(EKEYREJECTED);
        }
        let [new, old] = &mut *self.keys.lock();
        let is_old = (old.as_ref()).is_some_and(|old| old.fingerprint == key.fingerprint);
        *new = (!is_old).then_some(key);
        Ok(())
    }

    /// A server has proved itself with `key`.
    pub(crate) fn confirm(&self, key: &Key) {
        let [new, old] = &mut *self.keys.lock();
        if let Some(new) = new.take_if(|new| new.fingerprint == key.fingerprint) {
            *old = Some(new);
        }
    }

    pub(crate) fn show(&self, page: &mut Page<'_>) -> Result {
        let Some(host) = self.host else {
            return writeln!(page, "none");
        };
        write!(page, "{host}")?;
        for key in self.keys.lock().iter().flatten() {
            write!(page, " {}", key.fingerprint)?;
        }
        writeln!(page)
    }
}
