// SPDX-License-Identifier: GPL-2.0

//! The life of a mapped device: outage, reopen and unmap.
//!
//! [`DiskStatus`] decides. This asks the server for it, and makes the I/O path follow.

mod mode;

use crate::{
    admin::{AdminClient, Opened},
    channel::{Channel, DeviceHandle},
    errors::cause_of,
    in_flight::ABANDON_POLL_MS,
    keeper::Keeper,
    protection::{flush_copies, Protection},
    proto::{
        access::AccessMode,
        attach::{Attach, Intent},
        flush::Writes,
        message::{Open, Standing},
        name::Name,
        options::MapOptions,
        outage::{NoPathTimeout, Phase},
        status::{Cause, DiskStatus, Due, IoState, News, STALLED_MS},
    },
};
use base::{
    prelude::*,
    sysfs::{Attr, Dir, Link},
};
use block::mq::Disk;
use core::fmt;
use rtrs_client::Epoch;

/// How often a disk with an `io_timeout` is looked at.
const TIMING_MS: u64 = 500;
/// How soon a disk that is open asks again for the right to write, if the server was not ready.
const ASK_AGAIN_MS: u64 = 250;
/// How long an unmap lets requests end by themselves.
const GRACE_MS: u64 = 3000;
/// How long a forced one waits for a flush of the copies before that.
const FORCED_FLUSH_MS: u64 = 500;

const ONLY_COPIES: &str = "this host may have the only copy of some writes";

/// What an unmap takes down, in this order.
struct Mapped {
    link: Option<Link>,
    dir: Option<Dir>,
    disk: Disk<Channel>,
    _keeper: Option<Keeper>,
}

struct State {
    status: DiskStatus,
    mode: AccessMode,
    /// A change to or from `ro` may have left an open or a claim on the server.
    may_have_claim: bool,
    protection: Protection,
    /// The size that the server last gave.
    offered: u64,
    /// The epoch in which the server last answered about the device.
    answered_in: Epoch,
    /// In seconds; 0 for none.
    io_timeout: u32,
    /// A request has timed out, and some have not failed yet.
    abandons: bool,
    /// It is open, and its reopen has been neither granted nor refused.
    asks_again: bool,
    /// How many losses of writes have been logged.
    losses: u64,
    /// `None` in [`Phase::Unmapped`], and while [`Device::publish`] makes the directory.
    mapped: Option<Mapped>,
}

impl State {
    fn phase(&self) -> Phase {
        self.status.outage().phase()
    }
}

#[pin_data]
pub(crate) struct Device {
    pub(crate) session: Name,
    pub(crate) name: Name,
    pub(crate) channel: Arc<Channel>,
    index: u32,
    /// Never held while waiting for the server or for I/O, so sysfs can always be read.
    #[pin]
    state: Mutex<State>,
}

impl Device {
    /// I/O does not wait until [`Self::publish`] has made an `unmap_device` to end the wait with.
    pub(crate) fn new(
        (disk, _keeper): (Disk<Channel>, Option<Keeper>),
        channel: Arc<Channel>,
        protection: Protection,
        options: &MapOptions<'_>,
        opened: &Opened,
    ) -> Result<Arc<Self>> {
        let (link, dir, index) = (None, None, disk.index());
        let state = State {
            status: DiskStatus::new(&opened.offer),
            mode: options.mode,
            may_have_claim: false,
            protection,
            offered: opened.offer.reply.sectors,
            answered_in: opened.epoch,
            io_timeout: 0,
            abandons: false,
            asks_again: false,
            losses: 0,
            mapped: Some(Mapped {
                link,
                dir,
                disk,
                _keeper,
            }),
        };
        let this = pin_init!(Self {
            session: options.session.clone(),
            name: options.device.clone(),
            channel,
            index,
            state <- new_mutex!(state),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Gives the disk its directory of `files`, and its link in `links`.
    pub(crate) fn publish<T: Send + Sync>(
        &self,
        data: Arc<T>,
        files: &'static [Attr<T>],
        links: &Mutex<Option<Dir>>,
        options: &MapOptions<'_>,
    ) -> Result {
        let mut link_name = KVec::new();
        for &byte in self.name.as_bytes() {
            link_name.push(if byte == b'/' { b'!' } else { byte }, GFP_KERNEL)?;
        }
        link_name.push(b'@', GFP_KERNEL)?;
        link_name.extend_from_slice(self.session.as_bytes(), GFP_KERNEL)?;

        // Not under the lock: a failure waits for readers of the files so far, who may want it.
        let mapped = self.state.lock().mapped.take().ok_or(ENODEV)?;
        let dir = mapped.disk.child_dir(b"rnbd", data, files);
        let mut state = self.state.lock();
        let mapped = state.mapped.insert(mapped);
        mapped.dir = Some(dir?);
        mapped.disk.announce(true);
        let links = links.lock();
        let parent = links.as_ref().ok_or(ENODEV)?;
        mapped.link = Some(mapped.disk.link_from(parent, &link_name)?);
        drop(links);
        self.apply_timeout(&mut state, options.no_path_timeout);
        drop(state);
        self.set_io_timeout(options.io_timeout);
        Ok(())
    }

    fn apply_timeout(&self, state: &mut State, timeout: NoPathTimeout) {
        let turns_on =
            timeout != NoPathTimeout::OFF && state.status.outage().timeout() == NoPathTimeout::OFF;
        if let Some(mapped) = state.mapped.as_ref().filter(|_| turns_on) {
            // While writeback waits, dirty pages could fill the memory that a reconnect needs.
            mapped.disk.limit_dirty_pages();
        }
        self.change(state, |status| status.set_timeout(timeout, now_ms()));
    }

    /// The state, for a sysfs file. Fails while [`Self::publish`] is still making the others.
    fn published(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        if state.mapped.is_none() && state.phase() != Phase::Unmapped {
            return Err(EAGAIN);
        }
        Ok(state)
    }

    /// Lets `f` change the status, makes the I/O path follow, and says what has changed.
    fn change<R>(&self, state: &mut State, f: impl FnOnce(&mut DiskStatus) -> R) -> R {
        let (was, why_before) = state.status.report(false);
        let result = f(&mut state.status);
        let (io, why) = state.status.report(false);
        self.channel.set_waits(state.status.outage().io_waits());
        if io != IoState::Running {
            self.channel.disconnect();
        }
        if let Some(Cause::Barred(_)) = why {
            self.channel.cache.bar();
        }
        let is_mapped = state.phase() != Phase::Unmapped;
        state.protection.pin_module(&self.channel, is_mapped);
        let Some(Mapped { disk, .. }) = &state.mapped else {
            return result;
        };
        disk.set_paused(io == IoState::Waiting);
        if state.phase() == Phase::Unmapped {
            return result;
        }
        if (io == IoState::Running) != (was == IoState::Running) {
            disk.announce(io == IoState::Running);
        }
        let fate = match io {
            IoState::Running => "writes fail",
            IoState::Waiting => "I/O waits",
            IoState::Failing => "I/O fails",
            IoState::Stopped => "the disk is stopped",
        };
        match why {
            None if why_before.is_some() => base::info_limited!("{}: reopened\n", *self),
            None => {}
            Some(_) if why == why_before && (was, io) == (IoState::Waiting, IoState::Failing) => {
                pr_err!("{}: no_path_timeout has passed, I/O fails\n", *self)
            }
            Some(_) if why == why_before => {}
            Some(Cause::NoPath) => base::warn_limited!("{}: lost the last path, {fate}\n", *self),
            Some(cause) if was == IoState::Running => {
                base::err_limited!("{}: {cause}, {fate}\n", *self)
            }
            Some(cause) => base::err_limited!("{}: cannot reopen: {cause}, {fate}\n", *self),
        }
        result
    }

    /// Closes the device if its epoch is over, and returns the present epoch.
    fn notice_loss(&self, state: &mut State, now: u64) -> Option<Epoch> {
        let epoch = self.channel.transport.epoch();
        let handle = self.channel.handle();
        if epoch.is_none() || handle.is_some_and(|handle| Some(handle.epoch) != epoch) {
            self.change(state, |status| status.cut_off(now));
        }
        epoch
    }

    fn log_losses(&self, state: &mut State) {
        let losses = self.channel.cache.losses().count();
        if core::mem::replace(&mut state.losses, losses) != losses {
            pr_err!("{}: {}, the disk is stopped\n", *self, Cause::LostWrites);
        }
    }

    /// Catches up with the paths and the clock, and returns when to be called again.
    pub(crate) fn tick(&self, now: u64) -> Option<u64> {
        let mut state = self.state.lock();
        self.notice_loss(&mut state, now);
        self.change(&mut state, |status| status.tick(now));
        self.log_losses(&mut state);
        let next = self.time_requests(&mut state, now).map(|pause| now + pause);
        [next, state.status.outage().deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Stops the disk if a request is overdue, and returns how soon to look again.
    fn time_requests(&self, state: &mut State, now: u64) -> Option<u64> {
        let limit = u64::from(state.io_timeout) * 1000;
        let is_busy = !self.channel.in_flight.is_empty();
        if limit != 0 && is_busy && self.channel.in_flight.oldest_ms() >= Some(limit) {
            self.change(state, |status| status.refused(Cause::TimedOut, true, now));
            state.abandons = true;
        }
        if state.abandons && !self.channel.in_flight.abandon() {
            return Some(ABANDON_POLL_MS);
        }
        state.abandons = false;
        if limit == 0 {
            return None;
        }
        self.channel.wakeups.timing.store(true, Relaxed);
        Some(TIMING_MS)
    }

    pub(crate) fn io_timeout(&self) -> u32 {
        self.state.lock().io_timeout
    }

    pub(crate) fn set_io_timeout(&self, seconds: u32) {
        self.state.lock().io_timeout = seconds;
        // Each ring has every disk looked at, and there may be thousands.
        let wakeups = &self.channel.wakeups;
        if seconds != 0 && !wakeups.timing.xchg(true, Full) {
            wakeups.watch.ring();
        }
    }

    /// The age of the oldest request, if that is overdue.
    pub(crate) fn stalled_ms(&self) -> Option<u64> {
        self.channel
            .in_flight
            .oldest_ms()
            .filter(|age| *age >= STALLED_MS)
    }

    /// Finds out whether the server still has an open device open, and takes writes for it.
    pub(crate) fn check(&self, admin: &mut AdminClient) -> Result {
        let Some(handle) = self.channel.handle() else {
            return Ok(());
        };
        let consents = self.state.lock().protection.begin_check(&self.channel);
        let answer = admin.check(handle, consents);
        let mut state = self.state.lock();
        if self.channel.handle() != Some(handle) {
            return Ok(());
        }
        if let Some(Ok(reply)) = answer {
            self.grow(&mut state, reply.sectors);
        }
        let standing = match answer {
            Some(answer) => answer.map(|reply| reply.standing),
            None => self.channel.last_refusal(handle).map(|()| Standing::Alone),
        };
        match standing {
            Ok(Standing::ReadOnly) | Err(EROFS) => {
                self.change(&mut state, |status| status.confirmed(false))
            }
            Ok(standing) => {
                state
                    .protection
                    .set_shared(&self.channel, standing == Standing::Shared);
                self.change(&mut state, |status| status.confirmed(true));
            }
            Err(error @ (ECONNABORTED | ENOMEM)) => return Err(error),
            Err(error) => self.change(&mut state, |status| {
                status.refused(cause_of(error), true, now_ms())
            }),
        }
        Ok(())
    }

    /// Follows a device that has grown to `sectors`. A size that `resize` has set stands till then.
    fn grow(&self, state: &mut State, sectors: u64) {
        let has_grown = core::mem::replace(&mut state.offered, sectors) < sectors;
        if let Some(Mapped { disk, .. }) = &state.mapped {
            if has_grown && disk.sectors() < sectors {
                disk.resize(sectors);
                self.channel.has_sectors(sectors);
            }
        }
    }

    /// When to [`Self::check`] without a word from the server.
    pub(crate) fn next_check(&self) -> Option<u64> {
        self.state.lock().protection.next_check(&self.channel)
    }

    /// What becomes of writes, and whether the admin wants them protected.
    pub(crate) fn writes(&self) -> (Writes, bool) {
        self.state.lock().protection.writes()
    }

    pub(crate) fn protect_writes(&self, protect: bool) {
        (self.state.lock().protection).set_protect(&self.channel, protect);
    }

    /// Reopens the device if that is due, and returns when it next is.
    pub(crate) fn reopen_if_due(&self, admin: &mut AdminClient, noticed: bool) -> Option<u64> {
        let due = |noticed| {
            let (mut state, now) = (self.state.lock(), now_ms());
            let epoch = self.notice_loss(&mut state, now)?;
            let news = News {
                reconnected: epoch != state.answered_in,
                noticed,
            };
            Some(state.status.due(news, now))
        };
        let again = core::mem::take(&mut self.state.lock().asks_again);
        if due(noticed || again)? == Due::Now {
            // The status has the cause of a failure.
            let _ = self.reopen(admin, false);
        }
        if self.state.lock().asks_again {
            return Some(now_ms() + ASK_AGAIN_MS);
        }
        match due(false)? {
            // Another epoch has begun meanwhile, and will ring by itself.
            Due::Now | Due::Never => None,
            Due::At(time) => Some(time),
        }
    }

    /// `ENODEV` once the disk is gone.
    pub(crate) fn expect_mapped(&self) -> Result {
        self.published()?.mapped.as_ref().map(drop).ok_or(ENODEV)
    }

    /// Carries out a write to `remap_device`.
    pub(crate) fn remap(&self, admin: &mut AdminClient, force: bool) -> Result {
        let result = match self.check(admin) {
            Err(ENOMEM) => Err(ENOMEM),
            _ => self.reopen(admin, force),
        };
        // A refusal may be due for another try.
        self.channel.wakeups.wake_both();
        match (result, self.has_lost_writes()?) {
            (Err(error), lost) if error != EALREADY || !lost => Err(error),
            (_, true) if !force => Err(ESTALE),
            (_, true) => {
                self.channel.cache.accept_loss();
                Ok(())
            }
            (_, false) => Ok(()),
        }
    }

    /// Asks the server for the device again.
    fn reopen(&self, admin: &mut AdminClient, force: bool) -> Result {
        let is_wanted = |state: &State| match state.status.report(false) {
            _ if state.phase() == Phase::Unmapped => Err(ENODEV),
            (_, None) => Err(EALREADY),
            (_, Some(_)) => Ok(()),
        };
        let mut state = self.state.lock();
        let epoch = self.notice_loss(&mut state, now_ms());
        is_wanted(&state)?;
        let intent = state.status.intent(force).map_err(|_| ESTALE)?;
        let epoch = epoch.ok_or(ECONNABORTED)?;
        // The server waits for the writes that it has. One that timed out may still be on its way.
        if self.channel.in_flight.has_abandoned() {
            return Err(EBUSY);
        }
        // A replay that the server refuses would get in as soon as this is granted.
        if force && self.channel.handle().is_some() {
            self.channel.cache.drop_copies();
        }
        let (mode, name) = (state.mode, self.name.clone());
        drop(state);

        let open = Open { mode, name };
        let attach = Attach { open, intent };
        let result = self.give_up_claim(admin).and_then(|()| admin.open(&attach));
        let mut state = self.state.lock();
        // If it was unmapped meanwhile, the close follows.
        is_wanted(&state)?;
        let opened = result.inspect_err(|&error| self.note_refusal(&mut state, epoch, error))?;
        if self.resume(&mut state, &opened, &attach).is_err() {
            drop(state);
            // A claim that has resumed is the disk's own, and lasts until the unmap.
            let is_own = intent == Intent::Resume && opened.offer.marks.is_some();
            if opened.offer.bar.is_none() && !is_own {
                // Otherwise the server closes it when the session ends.
                let _ = admin.close(opened.handle());
            }
            return Err(ESTALE);
        }
        if self.channel.transport.epoch() != Some(opened.epoch) {
            self.channel.wakeups.wake_both();
        }
        Ok(())
    }

    fn note_refusal(&self, state: &mut State, epoch: Epoch, error: Error) {
        // A disk that is open stays so, without the right to write.
        if error == ECONNABORTED || self.channel.handle().is_some() {
            state.asks_again = matches!(error, EINPROGRESS | ENOMEM | EAGAIN | EBUSY | EREMOTEIO);
            return;
        }
        state.answered_in = epoch;
        let cause = cause_of(error);
        // The rule may be for the address of a path that is still down.
        let settled = cause == Cause::NotAllowed && self.channel.transport.all_paths_up();
        self.change(state, |status| status.refused(cause, settled, now_ms()));
    }

    /// Lets I/O go on, if the status allows it.
    fn resume(&self, state: &mut State, opened: &Opened, attach: &Attach) -> Result<(), Cause> {
        let (offer, mut status) = (&opened.offer, state.status);
        let Some(Mapped { disk, .. }) = &state.mapped else {
            return Ok(());
        };
        // `resize` may have made the disk smaller than the device on purpose, or larger by mistake.
        let needed = disk.sectors().min(self.channel.known_sectors());
        let verdict = status.offered(offer, attach.intent, needed, now_ms());
        if let Ok(cache) = verdict {
            disk.resize(offer.reply.sectors);
            let reopen = (attach.intent, cache, status.protection());
            state.protection.reopened(&self.channel, offer, reopen);
            (state.abandons, state.offered) = (false, offer.reply.sectors);
            self.channel.connect(opened.epoch, &offer.reply);
        }
        state.answered_in = opened.epoch;
        self.change(state, |old| *old = status);
        self.log_losses(state);
        verdict.map(drop)
    }

    /// Succeeds once, and returns what is left to close.
    ///
    /// Without `force`, the disk must be unused, and the server must flush what still has copies.
    pub(crate) fn remove_disk(&self, force: bool) -> Result<Option<DeviceHandle>> {
        let mut state = match force {
            true => {
                // What is left is logged below.
                let _ = flush_copies(&self.channel, Some(FORCED_FLUSH_MS));
                self.published()?
            }
            false => self.close_to_users().inspect_err(|&error| match error {
                EBUSY => base::err_limited!("{}: cannot unmap, the disk is in use\n", *self),
                ENOTEMPTY => base::err_limited!("{}: cannot unmap, {ONLY_COPIES}\n", *self),
                _ => (),
            })?,
        };
        state.mapped.as_ref().ok_or(EALREADY)?;
        self.log_losses(&mut state);
        if self.channel.cache.has_copies() {
            pr_err!("{}: unmapped by force, although {ONLY_COPIES}\n", *self);
        }
        let handle = self.channel.disconnect();
        self.change(&mut state, |status| status.unmap(now_ms()));
        let mapped = state.mapped.take().ok_or(EALREADY)?;
        drop(state);
        let abandon_at = now_ms() + GRACE_MS;
        while !(self.channel.in_flight.is_empty()
            || now_ms() >= abandon_at && self.channel.in_flight.abandon())
        {
            fsleep(Delta::from_millis(ABANDON_POLL_MS as i64));
        }
        drop(mapped);
        Ok(handle)
    }

    /// Lets nobody open the disk any more, once it has no copies.
    fn close_to_users(&self) -> Result<MutexGuard<'_, State>> {
        let has_no_copies = || {
            (!self.channel.cache.has_copies())
                .then_some(())
                .ok_or(ENOTEMPTY)
        };
        loop {
            let state = self.published()?;
            let mapped = state.mapped.as_ref().ok_or(EALREADY)?;
            match mapped.disk.refuse_opens_if_unused(has_no_copies) {
                Err(ENOTEMPTY) => drop(state),
                result => return result.map(|()| state),
            }
            flush_copies(&self.channel, None)?;
        }
    }

    pub(crate) fn resize(&self, sectors: u64) -> Result {
        let state = self.published()?;
        let open = state.phase() == Phase::Open;
        let mapped = state.mapped.as_ref().filter(|_| open).ok_or(ENOENT)?;
        mapped.disk.resize(sectors);
        Ok(())
    }

    pub(crate) fn status(&self) -> DiskStatus {
        self.state.lock().status
    }

    /// What becomes of requests, and why.
    pub(crate) fn report(&self) -> (IoState, Option<Cause>) {
        let state = self.state.lock();
        match state.status.report(self.lost_writes(&state)) {
            (io, None) => match self.stalled_ms() {
                Some(_) => (io, Some(Cause::Stalled)),
                None if !self.channel.cache.owes_replay() => (io, None),
                None if self.channel.cache.is_refused() => {
                    (IoState::Failing, Some(Cause::Replaying))
                }
                None => (IoState::Waiting, Some(Cause::Replaying)),
            },
            report => report,
        }
    }

    pub(crate) fn set_timeout(&self, timeout: NoPathTimeout) -> Result {
        let mut state = self.published()?;
        self.apply_timeout(&mut state, timeout);
        if state.status.outage().deadline().is_some() {
            self.channel.wakeups.watch.ring();
        }
        Ok(())
    }

    pub(crate) fn has_lost_writes(&self) -> Result<bool> {
        Ok(self.lost_writes(&*self.published()?))
    }

    fn lost_writes(&self, state: &State) -> bool {
        let tenancy = state.mapped.as_ref().map(|mapped| mapped.disk.tenancy());
        tenancy.is_some_and(|now| self.channel.cache.losses().has_lost(now))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rnbd{} ({}@{})", self.index, self.name, self.session)
    }
}

base::display!(Device);
