// SPDX-License-Identifier: GPL-2.0

//! What the paths of a session share.

use crate::{
    events::Notifier, keys::SessionKeys, multipath::Multipath, permits::Permits, request::Limits,
    settings::Settings,
};
use base::{prelude::*, reserve::Reserve};
use rtrs::proto::Uuid;

#[pin_data]
pub(crate) struct Shared {
    pub(crate) name: KVec<u8>,
    pub(crate) uuid: Uuid,
    pub(crate) cpus: usize,
    pub(crate) poll_queues: usize,
    pub(crate) settings: Settings,
    #[pin]
    pub(crate) keys: SessionKeys,
    pub(crate) multipath: Arc<Multipath>,
    pub(crate) notifier: Notifier,
    pub(crate) reserve: Arc<Reserve>,
    /// Made by the first link that the server accepts.
    #[pin]
    pub(crate) permits: Mutex<Option<Arc<Permits>>>,
}

impl Shared {
    /// Takes a link's limits for the session's, if it has none yet. Returns the session's permits.
    pub(crate) fn settle(&self, offered: Limits) -> Result<Arc<Permits>> {
        match &mut *self.permits.lock() {
            Some(permits) => Ok(permits.clone()),
            none => Ok((none.insert(Permits::new(offered, self.notifier.clone())?)).clone()),
        }
    }
}
