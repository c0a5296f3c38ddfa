// SPDX-License-Identifier: GPL-2.0

//! Chooses what keeps a disk's writes safe, as the server and the admin change the terms.

use crate::{
    channel::Channel,
    proto::{
        access::AccessMode,
        attach::Intent,
        flush::{Terms, Writes},
        identity::Cache,
        options::MapOptions,
        status::{DiskStatus, Offer},
    },
};
use base::{pin::ModulePin, prelude::*};

/// How often a disk checks that is not alone, or that would not be told of a change.
const CHECK_MS: u64 = 2000;
/// How often it looks whether it can give its consent to another writer.
const CONSENT_MS: u64 = 100;
/// How often one who waits for a flush looks whether the disk is still connected.
const FLUSH_POLL_MS: u64 = 100;

pub(crate) struct Protection {
    terms: Terms,
    writes: Writes,
    /// Whether a reboot of the server would leave a record, and a way to recognise the device.
    lasting: (bool, bool),
    /// Whether a block fits a page of the pool.
    fits: bool,
    /// The disk's, or the one that it is about to have.
    mode: AccessMode,
    /// The server has said that the device has another writer, or may have.
    has_company: bool,
    /// Whether the server answers checks.
    can_check: bool,
    /// When the server was last asked whether the disk is alone, and whether it had consent then.
    checked: (u64, bool),
    module: &'static ThisModule,
    pin: Option<ModulePin>,
}

impl Protection {
    pub(crate) fn new(
        channel: &Channel,
        offer: &Offer,
        options: &MapOptions<'_>,
        module: &'static ThisModule,
    ) -> Self {
        let mut this = Self {
            terms: Terms {
                takes_flushes: offer.reply.write_cache,
                protect: options.protect_writes,
                ..Terms::default()
            },
            writes: Writes::Durable,
            lasting: (false, false),
            fits: usize::from(offer.reply.logical_block_size) <= PAGE_SIZE,
            mode: options.mode,
            has_company: false,
            can_check: false,
            checked: (0, false),
            module,
            pin: None,
        };
        this.take(channel, offer, DiskStatus::new(offer).protection());
        this
    }

    fn take(&mut self, channel: &Channel, offer: &Offer, lasting: (bool, bool)) {
        self.terms.server_caches = self.mode.writes() && offer.reply.write_cache;
        self.terms.shared = offer.shared || self.mode == AccessMode::Shared;
        (self.has_company, self.can_check) = (offer.shared, offer.marks.is_some());
        (self.lasting, self.checked) = (lasting, (now_ms(), offer.shared));
        self.apply(channel);
    }

    fn apply(&mut self, channel: &Channel) {
        let has_pool = || self.fits && channel.cache.copies.pool.ensure();
        self.writes = self.terms.writes(self.lasting, has_pool);
        channel.cache.set_writes(self.writes);
    }

    /// The server has opened the device again, and no request has its new handle yet.
    pub(crate) fn reopened(
        &mut self,
        channel: &Channel,
        offer: &Offer,
        (intent, cache, lasting): (Intent, Cache, (bool, bool)),
    ) {
        let vouched = intent == Intent::Resume && offer.keeps_record && !offer.shared;
        channel.cache.reopened(cache, vouched);
        self.take(channel, offer, lasting);
    }

    pub(crate) fn writes(&self) -> (Writes, bool) {
        (self.writes, self.terms.protect)
    }

    pub(crate) fn set_protect(&mut self, channel: &Channel, protect: bool) {
        let was = core::mem::replace(&mut self.terms.protect, protect);
        self.apply(channel);
        if protect && !was {
            channel.cache.drain();
        }
    }

    /// The server says whether the device has another writer, or is about to.
    pub(crate) fn set_shared(&mut self, channel: &Channel, shared: bool) {
        self.has_company = shared;
        self.set_mode(channel, self.mode);
    }

    /// A change to or from `ro` counts only from the next open.
    pub(crate) fn set_mode(&mut self, channel: &Channel, mode: AccessMode) {
        self.mode = mode;
        let shared = self.has_company || mode == AccessMode::Shared;
        if core::mem::replace(&mut self.terms.shared, shared) != shared {
            self.apply(channel);
            if shared {
                channel.cache.drain();
            }
        }
    }

    /// Returns whether the check may let another writer in.
    pub(crate) fn begin_check(&mut self, channel: &Channel) -> bool {
        let consents = self.terms.shared && !channel.cache.holds().0;
        self.checked = (now_ms(), consents);
        consents
    }

    /// When to check without a word from the server.
    pub(crate) fn next_check(&self, channel: &Channel) -> Option<u64> {
        let (last, consented) = self.checked;
        match self.terms.shared {
            _ if !self.can_check || channel.handle().is_none() => None,
            true if !consented => Some(last + CONSENT_MS),
            // It never comes to be alone.
            true if self.mode == AccessMode::Shared && channel.transport.hears_news() => None,
            false if channel.transport.hears_news() => None,
            true | false => Some(last + CHECK_MS),
        }
    }

    /// Keeps the module loaded while the disk has copies that it cannot flush.
    pub(crate) fn pin_module(&mut self, channel: &Channel, is_mapped: bool) {
        let cache = &channel.cache;
        let is_needed = || {
            is_mapped && cache.has_copies() && (channel.handle().is_none() || cache.owes_replay())
        };
        // Either the keeper sees the flag, or this sees that its replay has ended.
        channel.pins_module.xchg(is_needed(), Full);
        let is_needed = is_needed();
        if is_needed != self.pin.is_some() {
            self.pin = is_needed.then(|| ModulePin::new(self.module)).flatten();
        }
    }
}

/// Sleeps until the copies that the disk has now are needless.
///
/// `ENOTEMPTY` if it cannot flush, and `EIO` if the device fails that.
pub(crate) fn flush_copies(channel: &Channel, timeout_ms: Option<u64>) -> Result {
    let (cache, deadline) = (&channel.cache, timeout_ms.map(|timeout| now_ms() + timeout));
    let (last, losses) = (cache.acknowledged(), cache.losses().count());
    let is_done = || (cache.needless() >= last).then_some(());
    while is_done().is_none() {
        let is_late = deadline.is_some_and(|deadline| now_ms() >= deadline);
        if is_late || channel.handle().is_none() || cache.is_refused() {
            return Err(ENOTEMPTY);
        }
        cache.alarm.hurried.store(true, Relaxed);
        cache.alarm.bell.ring();
        if channel.settled.wait_for(Some(FLUSH_POLL_MS), is_done) == Err(EINTR) {
            return Err(EINTR);
        }
    }
    (cache.losses().count() == losses).then_some(()).ok_or(EIO)
}
