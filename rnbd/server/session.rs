// SPDX-License-Identifier: GPL-2.0

//! One client's session: its paths, and how its open devices are restricted and closed.

use crate::{
    acl::{AllowList, Enforcement},
    claims::CloseReason,
    dirs::DeviceDirs,
    export::{Export, ExportInfo},
    exporter::Exporter,
    ids::Ids,
    io::Dispatcher,
    paths::Paths,
    proto::{allow::Right, digest::Digest, message::Open, name::Name, record::MAX_ADDRESSES},
    refused::Refused,
};
use base::prelude::*;
use rtrs_server::{Address, Path};

#[pin_data]
pub(crate) struct Session {
    pub(crate) name: Name,
    pub(crate) exporter: Arc<Exporter>,
    pub(crate) dirs: Arc<DeviceDirs>,
    pub(crate) dispatcher: Dispatcher,
    /// The allow-list has denied it something since it was last told to look.
    denied: Atomic<bool>,
    /// A path has come whose address the records may lack.
    new_path: Atomic<bool>,
    /// Never taken for I/O, but held while waiting for some.
    #[pin]
    pub(crate) ids: Mutex<Ids>,
    /// Never held while waiting, so that a stuck device keeps no path from connecting.
    #[pin]
    pub(crate) paths: Mutex<Paths>,
}

impl Session {
    pub(crate) fn new(
        exporter: Arc<Exporter>,
        dirs: Arc<DeviceDirs>,
        name: Name,
        queue_depth: usize,
    ) -> Result<Arc<Self>> {
        let this = try_pin_init!(Self {
            name,
            exporter,
            dirs,
            dispatcher: Dispatcher::new(queue_depth)?,
            denied: Atomic::new(false),
            new_path: Atomic::new(false),
            ids <- new_mutex!(Ids::default()),
            paths <- new_mutex!(Paths::default()),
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
        self.with_paths(|paths, acl| paths.add(path, acl))?;
        self.new_path.store(true, Relaxed);
        // It may have the right that the others lack.
        if self.denied.xchg(false, Relaxed) {
            self.paths.lock().notify();
        }
        Ok(())
    }

    /// Checks that some path has the right to make this open.
    pub(crate) fn authorize(&self, open: &Open) -> Result<(), Refused> {
        self.with_paths(|paths, acl| {
            let refused = match (paths.best_right(&open.name, acl), acl.enforcement) {
                (right, _) if right >= Right::needed_for(open.mode) => return Ok(()),
                (_, Enforcement::Pending) => {
                    (EAGAIN, "the allow-list is pending, with no rule for it")
                }
                (Right::None, _) => (EACCES, "the allow-list has no rule for it"),
                (Right::Read | Right::Write, _) => (EACCES, "the allow-list grants only ro"),
            };
            self.denied.store(true, Relaxed);
            Err(Refused::new(refused.0, refused.1))
        })
    }

    /// Returns whether I/O without the right may be under way.
    pub(crate) fn bar_paths(&self, info: &ExportInfo) -> Result<bool> {
        let needed = Right::needed_for(info.mode());
        self.with_paths(|paths, acl| paths.require(&info.name, needed, acl))
    }

    pub(crate) fn flush(&self, export: &Export) {
        if let (Err(error), Some(key)) = (export.flush(), &export.claim) {
            let name = &export.info.name;
            base::err_limited!("{}: cannot flush {name}: {error:?}\n", self.name);
            self.exporter.claims.flush_failed(key);
        }
    }

    /// Waits for the export's I/O, which can start no more writes, and then ends it as a writer.
    fn stop_writing(&self, export: &mut Export, how: CloseReason) {
        self.dispatcher.drain(&export.backing.device);
        self.flush(export);
        if let Some(key) = export.claim.take() {
            let (mapping, device) = (&export.info.mapping, &export.backing.device);
            self.exporter.claims.detach(&key, mapping, device, how);
        }
    }

    /// Closes `id`, and keeps it taken. A client that asks is told `why`.
    pub(crate) fn close(&self, ids: &mut Ids, id: u32, how: CloseReason, why: Error) {
        // To a client, ENOMEM means that its question has failed, and it would only ask again.
        let why = if why == ENOMEM { ENOBUFS } else { why };
        let Some(mut export) = ids.take(id, why) else {
            return;
        };
        self.dispatcher.clear(id);
        self.paths.lock().waive(&export.info.name);
        let was_writer = export.claim.is_some();
        self.stop_writing(&mut export, how);
        if how == CloseReason::Unmapped && !was_writer {
            // A plain client gives up a claim without its id by opening the device `ro`.
            (self.exporter.claims).forget(&export.backing, &export.info.mapping);
        }
        if export.dir.is_some() {
            base::info_limited!("{}: closed {}\n", self.name, export.info.name);
        }
    }

    pub(crate) fn close_and_free(&self, ids: &mut Ids, id: u32, how: CloseReason) {
        self.close(ids, id, how, ENOTCONN);
        ids.free(id);
    }

    /// The client has unmapped the disk that had `id`.
    pub(crate) fn unmapped(&self, id: u32) {
        let mut ids = self.ids.lock();
        let Some(slot) = ids.slot(id) else {
            return;
        };
        let (info, is_open) = (slot.info.clone(), slot.export.is_ok());
        if !is_open && ids.named(&info.name).is_none() {
            self.exporter.claims.forget_anywhere(&info.mapping);
        }
        self.close_and_free(&mut ids, id, CloseReason::Unmapped);
    }

    /// The client has unmapped its disk of the device called `name`, and has no id for it.
    pub(crate) fn left(&self, name: &Name, mapping: &Digest) {
        let mut ids = self.ids.lock();
        for id in ids.all() {
            if ids.slot(id).is_some_and(|slot| slot.info.name == *name) {
                self.close_and_free(&mut ids, id, CloseReason::Unmapped);
            }
        }
        self.exporter.claims.forget_anywhere(mapping);
    }

    /// Says whether `id` is open as the client asked for it.
    pub(crate) fn check(&self, id: u32) -> Result {
        let mut ids = self.ids.lock();
        let export = &ids.slot(id).ok_or(ENOTCONN)?.export;
        let result = export.as_ref().map_err(|why| *why)?.condition();
        if let Some(export) = ids.export(id).filter(|_| result == Err(EROFS)) {
            // It must hear when a rule or the device gives the right back, however soon.
            self.denied.store(true, Relaxed);
            export.announced = result;
        }
        result
    }

    /// Closes the export of `info` at an admin's word.
    pub(crate) fn force_close(&self, info: &ExportInfo) {
        let mut ids = self.ids.lock();
        if (ids.slot(info.id)).is_some_and(|slot| core::ptr::eq(&*slot.info, info)) {
            self.close(&mut ids, info.id, CloseReason::Ended, ENOTCONN);
            self.paths.lock().notify();
        }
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

    /// Takes from `export` what the list no longer allows, and waits for the I/O that had it.
    ///
    /// Returns whether it has become read-only. After an error it must be closed.
    fn restrict(&self, export: &mut Export) -> Result<bool> {
        let info = export.info.clone();
        let demote = match self.with_paths(|paths, acl| paths.best_right(&info.name, acl)) {
            Right::None => return Err(EACCES),
            Right::Read => info.mode().writes(),
            Right::Write => false,
        };
        if demote {
            info.demoted.store(true, Relaxed);
        }
        if self.bar_paths(&info)? || demote {
            export.publish(&self.dispatcher)?;
            self.dispatcher.drain(&export.backing.device);
        }
        if demote {
            self.stop_writing(export, CloseReason::Ended);
        }
        Ok(demote)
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
