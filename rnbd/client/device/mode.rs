// SPDX-License-Identifier: GPL-2.0

//! Changing a disk's mode. It runs in the session's thread, and so never waits for a flush.

use super::{Device, State};
use crate::{
    admin::AdminClient,
    proto::{
        access::AccessMode::{self, ReadOnly, Shared},
        attach::{Attach, Intent},
        message::Open,
        status::{Cause, IoState},
    },
};
use base::prelude::*;

impl Device {
    pub(crate) fn mode(&self) -> AccessMode {
        self.state.lock().mode
    }

    /// Carries out a write to `access_mode`. After `EINPROGRESS`, it is to be called again.
    pub(crate) fn change_mode(&self, admin: &mut AdminClient, mode: AccessMode) -> Result {
        self.check(admin)?;
        let old = {
            let state = self.published()?;
            match state.status.report(self.lost_writes(&state)) {
                _ if state.mode == mode => return Ok(()),
                (IoState::Running, Some(Cause::ReadOnly)) if mode.writes() => return Err(EROFS),
                (IoState::Running, _) => state.mode,
                _ => return Err(ENOTCONN),
            }
        };
        admin.extended_epoch()?;
        match old.writes() && mode.writes() {
            true => self.switch(admin, mode)?,
            false => self.cross(admin, mode)?,
        }
        pr_info!("{}: the mode is now {}\n", *self, mode.keyword());
        Ok(())
    }

    /// Undoes what a change that has failed, or was given up, has prepared.
    pub(crate) fn settle_mode(&self) {
        let state = &mut *self.state.lock();
        state.protection.set_mode(&self.channel, state.mode);
    }

    /// From one way of writing to another, under load.
    fn switch(&self, admin: &mut AdminClient, mode: AccessMode) -> Result {
        if mode == Shared {
            // Once the server has the new mode, no copy may be replayed.
            self.state.lock().protection.set_mode(&self.channel, mode);
            if self.channel.cache.holds().0 {
                return Err(self.flush_pending());
            }
        }
        admin.set_mode(self.channel.handle().ok_or(ENOTCONN)?, mode)?;
        self.state.lock().mode = mode;
        self.settle_mode();
        // It may be alone now, and keep copies again.
        self.channel.wakeups.notice();
        Ok(())
    }

    fn flush_pending(&self) -> Error {
        let cache = &self.channel.cache;
        cache.alarm.hurried.store(true, Relaxed);
        cache.alarm.bell.ring();
        match cache.is_refused() {
            true => EROFS,
            false => EINPROGRESS,
        }
    }

    /// To or from `ro`. What an open disk has cached may be stale or dirty, so it must be unused.
    fn cross(&self, admin: &mut AdminClient, mode: AccessMode) -> Result {
        let has_no_copies = || match self.channel.cache.has_copies() {
            true => Err(self.flush_pending()),
            false => Ok(()),
        };
        {
            let mut state = self.published()?;
            let mapped = state.mapped.as_ref().ok_or(ENOTCONN)?;
            mapped.disk.refuse_opens_if_unused(has_no_copies)?;
            // Under the lock, so that an unmap closes it by name, and not by this handle.
            self.channel.disconnect();
            state.may_have_claim = true;
        }
        let result = match mode.writes() {
            true => self.open_as(admin, mode),
            false => Ok(()),
        };
        // Its answer may have been lost.
        self.state.lock().may_have_claim |= result == Err(ECONNABORTED);
        if (result.is_err() || !mode.writes()) && self.open_as(admin, ReadOnly).is_err() {
            let mut state = self.state.lock();
            self.adopt_mode(&mut state, ReadOnly);
            // It is reopened as after an outage.
            self.change(&mut state, |status| status.cut_off(now_ms()));
        }
        let state = self.state.lock();
        if let Some(mapped) = &state.mapped {
            mapped.disk.allow_opens();
            // udev may have found the disk closed to it. Its look must not foil the next attempt.
            if result != Err(EINPROGRESS) {
                mapped.disk.announce(self.channel.handle().is_some());
            }
        }
        self.channel.wakeups.wake_both();
        result
    }

    /// Comes before each open. One that is `ro` leaves a claim from an earlier session standing.
    pub(super) fn give_up_claim(&self, admin: &mut AdminClient) -> Result {
        if self.state.lock().may_have_claim {
            admin.close_by_name(&self.name)?;
            self.state.lock().may_have_claim = false;
        }
        Ok(())
    }

    fn open_as(&self, admin: &mut AdminClient, mode: AccessMode) -> Result {
        self.give_up_claim(admin)?;
        let (name, intent) = (self.name.clone(), Intent::MapIfFree);
        let open = Open { mode, name };
        let attach = Attach { open, intent };
        let opened = admin.open(&attach)?;
        let mut state = self.state.lock();
        self.adopt_mode(&mut state, mode);
        if self.resume(&mut state, &opened, &attach).is_ok() {
            return Ok(());
        }
        drop(state);
        if opened.offer.bar.is_none() {
            // Otherwise the server closes it when the session ends.
            let _ = admin.close(opened.handle());
        }
        Err(ESTALE)
    }

    fn adopt_mode(&self, state: &mut State, mode: AccessMode) {
        state.mode = mode;
        state.protection.set_mode(&self.channel, mode);
        (state.mapped.iter()).for_each(|mapped| mapped.disk.set_read_only(!mode.writes()));
    }
}
