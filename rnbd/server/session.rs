// SPDX-License-Identifier: GPL-2.0

//! One client's session: its paths, and how its open devices are restricted and closed.

use crate::{
    acl::{AllowList, Enforcement},
    claims::CloseReason,
    dirs::DeviceDirs,
    ending::Ending,
    endings::{Endings, Notice, Of, Reservation},
    export::{Export, ExportInfo},
    exporter::Exporter,
    ids::Ids,
    io::Dispatcher,
    paths::{Lacking, Paths},
    proto::{
        allow::Right,
        digest::Digest,
        host::Host,
        message::{CheckReply, Open, Standing},
        name::Name,
        record::MAX_ADDRESSES,
    },
    refused::Refused,
};
use base::prelude::*;
use rtrs_server::{Address, Path};

/// Who has sent an admin message.
pub(crate) struct Asker {
    pub(crate) path: Path,
    /// It has the extension, and so understands `EINPROGRESS`.
    pub(crate) can_retry: bool,
}

#[pin_data]
pub(crate) struct Session {
    /// It ends in that of its `host`, if it has one.
    pub(crate) name: Name,
    pub(crate) host: Option<Host>,
    pub(crate) exporter: Arc<Exporter>,
    pub(crate) endings: Arc<Endings>,
    pub(crate) dirs: Arc<DeviceDirs>,
    pub(crate) is_listing: Atomic<bool>,
    pub(crate) dispatcher: Dispatcher,
    /// The allow-list has denied it something since it was last told to look.
    denied: Atomic<bool>,
    /// A path has come whose address the records may lack.
    new_path: Atomic<bool>,
    /// Never taken for I/O, and never held while waiting for a device.
    #[pin]
    pub(crate) ids: Mutex<Ids>,
    pub(crate) paths: Arc<Mutex<Paths>>,
}

impl Session {
    pub(crate) fn new(
        endings: Arc<Endings>,
        dirs: Arc<DeviceDirs>,
        name: Name,
        queue_depth: usize,
    ) -> Result<Arc<Self>> {
        let (_, host) = Host::split_session(name.as_bytes());
        let paths = Arc::pin_init(new_mutex!(Paths::new(host)), GFP_KERNEL)?;
        let this = try_pin_init!(Self {
            name,
            host,
            exporter: endings.exporter.clone(),
            endings,
            dirs,
            dispatcher: Dispatcher::new(queue_depth)?,
            is_listing: Atomic::new(false),
            denied: Atomic::new(false),
            new_path: Atomic::new(false),
            ids <- new_mutex!(Ids::default()),
            paths,
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    fn with_paths<R>(&self, f: impl FnOnce(&mut Paths, &AllowList) -> R) -> R {
        f(&mut self.paths.lock(), &self.exporter.acl.lock())
    }

    pub(crate) fn admits(&self, address: Address) -> bool {
        self.with_paths(|paths, acl| paths.admits(address, acl))
    }

    pub(crate) fn add_path(&self, path: Path) -> Result {
        self.dispatcher.open_lane(path.lane())?;
        let mut paths = self.paths.lock();
        // Under that lock, so that a change of the keys cannot miss the path.
        if !self.is_vouched_for(&path) {
            return Err(EKEYREJECTED);
        }
        paths.add(path, &self.exporter.acl.lock())?;
        drop(paths);
        self.new_path.store(true, Relaxed);
        // It may have the right that the others lack.
        if self.denied.xchg(false, Relaxed) {
            self.paths.lock().notify();
        }
        Ok(())
    }

    fn is_vouched_for(&self, path: &Path) -> bool {
        (self.host).is_none_or(|host| self.exporter.hosts.lock().vouches_for(&host, path))
    }

    /// Closes the paths whose key has been withdrawn.
    pub(crate) fn expire_paths(&self) {
        let paths = self.paths.lock();
        (paths.iter().filter(|path| !self.is_vouched_for(path))).for_each(Path::expire);
    }

    pub(crate) fn best_right(&self, name: &Name) -> Right {
        self.with_paths(|paths, acl| paths.best_right(name, acl))
    }

    /// Whether a client that has no right may only have forgotten its key.
    pub(crate) fn may_lack_key(&self, acl: &AllowList) -> bool {
        self.host.is_none() && acl.rules.for_hosts != 0
    }

    /// Checks that some path has the right to make this open.
    pub(crate) fn authorize(&self, open: &Open) -> Result<(), Refused> {
        self.with_paths(|paths, acl| {
            let refused = match (paths.best_right(&open.name, acl), acl.enforcement) {
                (right, _) if right >= Right::needed_for(open.mode) => return Ok(()),
                (_, Enforcement::Pending) => {
                    (EAGAIN, "the allow-list is pending, with no rule for it")
                }
                (Right::None, _) if self.may_lack_key(acl) => (
                    ENOKEY,
                    "it has no key, and the allow-list has no rule for its address",
                ),
                (Right::None, _) => (EACCES, "the allow-list has no rule for it"),
                (Right::Read, _) => (EACCES, "the allow-list grants only ro"),
                (Right::Write | Right::Share, _) => (EACCES, "the allow-list grants only rw"),
            };
            self.denied.store(true, Relaxed);
            Err(Refused::new(refused.0, refused.1))
        })
    }

    /// Closes the paths without the right to the export's mode, and returns who lacks it.
    pub(crate) fn bar_paths(&self, info: &ExportInfo) -> Result<Lacking> {
        let needed = Right::needed_for(info.mode());
        self.with_paths(|paths, acl| {
            paths.require(&info.name, needed, acl)?;
            Ok(paths.lacking(&info.name, needed, acl))
        })
    }

    /// Has the I/O path see `export` as it now is, and ends the I/O that saw it as in `before`.
    pub(crate) fn renew(
        &self,
        export: &mut Export,
        before: Notice,
        how: Option<CloseReason>,
    ) -> Result {
        let place = Reservation::new(GFP_KERNEL)?;
        export.publish(&self.dispatcher)?;
        (self.endings).add(place, before, Ending::new(&self.name, export, how));
        Ok(())
    }

    /// Locks the ids for a client's message, unless that has been overtaken by the loss of its link.
    pub(crate) fn ids_for(&self, asker: &Asker) -> Result<MutexGuard<'_, Ids>> {
        let ids = self.ids.lock();
        asker.path.is_up().then_some(ids).ok_or(ECONNABORTED)
    }

    pub(crate) fn wait(&self, of: Of, asker: &Asker) -> Result {
        (self.endings).wait_for_client(of, &asker.path, asker.can_retry)
    }

    /// Closes `id`, and keeps it taken. A client that asks is told `why`.
    ///
    /// No more I/O starts, but the rest is left to the [`Endings`].
    pub(crate) fn close(&self, ids: &mut Ids, id: u32, how: CloseReason, why: Error) {
        // To a client, ENOMEM means that its question has failed, and it would only ask again.
        let why = if why == ENOMEM { ENOBUFS } else { why };
        let Some((mut export, place)) = ids.take(id, why) else {
            return;
        };
        self.dispatcher.clear(id);
        self.paths.lock().waive(&export.info.name);
        let notice = Notice::new(&export, &self.paths);
        let mut ending = Ending::new(&self.name, &mut export, Some(how));
        ending.closed = Some(export);
        self.endings.add(place, notice, ending);
    }

    pub(crate) fn close_and_free(&self, ids: &mut Ids, id: u32, how: CloseReason) {
        self.close(ids, id, how, ENOTCONN);
        ids.free(id);
    }

    /// The client has unmapped the disk that had `id`.
    pub(crate) fn unmapped(&self, id: u32, asker: &Asker) -> Result {
        let mut ids = self.ids_for(asker)?;
        let Some(slot) = ids.slot(id) else {
            return Ok(());
        };
        let (info, was_open) = (slot.info.clone(), slot.export.is_ok());
        self.close(&mut ids, id, CloseReason::Unmapped, ENOTCONN);
        drop(ids);
        let waited = self.wait(Of::Mapping(info.mapping), asker);
        // A message that gets no answer is sent again, and must not find another device there.
        let mut ids = self.ids.lock();
        let is_same = ids
            .slot(id)
            .is_some_and(|slot| Arc::ptr_eq(&slot.info, &info));
        if is_same && waited != Err(ECONNABORTED) {
            ids.free(id);
        }
        drop(ids);
        waited?;
        match was_open {
            true => Ok(()),
            false => self.forget(&info.name, &info.mapping, asker),
        }
    }

    /// The client has unmapped its disk of the device called `name`, and has no id for it.
    pub(crate) fn left(&self, name: &Name, mapping: &Digest, asker: &Asker) -> Result {
        let mut ids = self.ids_for(asker)?;
        for id in ids.all() {
            if ids.slot(id).is_some_and(|slot| slot.info.name == *name) {
                self.close_and_free(&mut ids, id, CloseReason::Unmapped);
            }
        }
        drop(ids);
        self.wait(Of::Mapping(*mapping), asker)?;
        self.forget(name, mapping, asker)
    }

    /// Takes a mapping whose I/O has ended off the record, unless it has its device open again.
    fn forget(&self, name: &Name, mapping: &Digest, asker: &Asker) -> Result {
        let mut ids = self.ids_for(asker)?;
        if ids.named(name).is_none() {
            self.exporter.claims.forget_anywhere(mapping);
        }
        Ok(())
    }

    /// Says whether `id` is open as the client asked for it.
    pub(crate) fn check(&self, id: u32, consents: bool, asker: &Asker) -> Result<CheckReply> {
        let mut ids = self.ids_for(asker)?;
        (ids.slot(id).ok_or(ENOTCONN)?.export.as_ref()).map_err(|why| *why)?;
        let export = ids.export(id).ok_or(ENOTCONN)?;
        let is_alone = |key| (self.exporter.claims).is_alone(&key, &export.info.mapping, consents);
        let standing = match export.condition() {
            Ok(()) if export.claim.is_none_or(is_alone) => Standing::Alone,
            Ok(()) => Standing::Shared,
            Err(EROFS) => {
                // It must hear when a rule or the device gives the right back, however soon.
                self.denied.store(true, Relaxed);
                export.announced = Err(EROFS);
                Standing::ReadOnly
            }
            Err(error) => return Err(error),
        };
        let sectors = export.backing.device.sectors();
        Ok(CheckReply { sectors, standing })
    }

    /// Closes the export of `info` at an admin's word, and waits for its I/O.
    pub(crate) fn force_close(&self, info: &ExportInfo) -> Result {
        let mut ids = self.ids.lock();
        if (ids.slot(info.id)).is_some_and(|slot| core::ptr::eq(&*slot.info, info)) {
            self.close(&mut ids, info.id, CloseReason::Ended, ENOTCONN);
            self.paths.lock().notify();
        }
        drop(ids);
        self.endings.wait(Of::Mapping(info.mapping))
    }

    /// Holds the exports whose name is `affected` to the present allow-list.
    pub(crate) fn enforce(&self, affected: impl Fn(&Name) -> bool) {
        let mut ids = self.ids.lock();
        let mut changed = false;
        for id in ids.all() {
            let Some(export) = ids.export(id).filter(|e| affected(&e.info.name)) else {
                continue;
            };
            match self.restrict(export) {
                Ok(demoted) => changed |= demoted,
                // Running out of memory closes it too, so that a revoke cannot fail.
                Err(error) => {
                    let (session, name) = (&self.name, &export.info.name);
                    pr_warn!("{session}: the allow-list takes {name} away ({error:?})\n");
                    let how = match error {
                        EACCES => CloseReason::Ended,
                        _ => CloseReason::Away,
                    };
                    self.close(&mut ids, id, how, error);
                    changed = true;
                }
            }
        }
        if self.denied.xchg(changed, Relaxed) || changed {
            self.paths.lock().notify();
        }
    }

    /// Takes from `export` what the list no longer allows, and ends the I/O that had it.
    ///
    /// Returns whether it has become read-only. After an error it must be closed.
    fn restrict(&self, export: &mut Export) -> Result<bool> {
        let info = export.info.clone();
        let demote = match self.best_right(&info.name) {
            Right::None => return Err(EACCES),
            right => right < Right::needed_for(info.mode()),
        };
        let before = Notice::new(export, &self.paths);
        let renew = |export: &mut Export| {
            let mut lacking = export.lacking;
            if lacking.update(self.bar_paths(&info)?) || demote {
                self.renew(export, before, demote.then_some(CloseReason::Ended))?;
            }
            export.lacking = lacking;
            Ok(demote)
        };
        let was_demoted = info.demoted.load(Relaxed);
        info.demoted.store(was_demoted || demote, Relaxed);
        // The close must know what its I/O was let in with.
        renew(export).inspect_err(|_| info.demoted.store(was_demoted, Relaxed))
    }

    /// Catches up with the devices and the paths, unless the session is busy with some.
    pub(crate) fn rescan(&self) {
        let Some(mut ids) = self.ids.try_lock() else {
            return;
        };
        let new_path = self.new_path.xchg(false, Relaxed);
        let mut changed = false;
        for id in ids.all() {
            let Some(export) = ids.export(id) else {
                continue;
            };
            if let Some(key) = export.claim.filter(|_| new_path) {
                let mut addresses = [None; MAX_ADDRESSES];
                for (to, address) in addresses.iter_mut().zip(self.paths.lock().addresses()) {
                    *to = Some(address);
                }
                for address in addresses.into_iter().flatten() {
                    (self.exporter.claims).add_address(&key, &export.info.mapping, address);
                }
            }
            let is_awaited =
                |key| (self.exporter.claims).awaits_consent(&key, &export.info.mapping);
            changed |= export.claim.is_some_and(is_awaited);
            let sectors = export.backing.device.sectors();
            changed |= core::mem::replace(&mut export.sectors, sectors) < sectors;
            let condition = export.condition();
            changed |= core::mem::replace(&mut export.announced, condition) != condition;
            if condition == Err(ENODEV) {
                let name = &export.info.name;
                pr_warn!("{}: the device of {name} is gone\n", self.name);
                self.close(&mut ids, id, CloseReason::Away, ENODEV);
            }
        }
        if changed {
            self.paths.lock().notify();
        }
    }

    /// The last path is gone. The claims stand.
    pub(crate) fn end(&self) {
        let mut ids = self.ids.lock();
        for id in ids.all() {
            self.close_and_free(&mut ids, id, CloseReason::Away);
        }
    }
}
