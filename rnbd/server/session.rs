// SPDX-License-Identifier: GPL-2.0

//! One client's session: how its devices are opened, changed and closed.

use base::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base::linux::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use rtrs_server::{Address, Path};

use crate::{
    claims::Parting,
    export::{self, Export, Info},
    ids::Ids,
    io::Dispatcher,
    label::Found,
    paths::{Origin, Paths},
    policy::{Enforcement, Policy},
    proto::{
        allow::Right,
        attach::{AttachReply, Intent},
        digest::Digest,
        identity::Marks,
        message::{Open, OpenReply},
        name::Name,
        record::{self, Motive, Tenure, Writer, MAX_ADDRESSES},
    },
    quota::Ticket,
    refused::Refused,
    server::Server,
    trace::Tracer,
};

#[pin_data]
pub(crate) struct Session {
    pub(crate) name: Name,
    pub(crate) server: Arc<Server>,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) tracer: Tracer,
    /// The allow-list has denied it something since it was last told to look.
    denied: AtomicBool,
    /// A path has come whose address the records may lack.
    new_path: AtomicBool,
    /// Never taken for I/O, but held while waiting for some.
    #[pin]
    ids: Mutex<Ids>,
    /// Never held while waiting, so that a stuck device keeps no path from connecting.
    #[pin]
    paths: Mutex<Paths>,
}

impl Session {
    pub(crate) fn new(server: Arc<Server>, name: Name, queue_depth: usize) -> Result<Arc<Self>> {
        Arc::pin_init(
            try_pin_init!(Self {
                name,
                server,
                dispatcher: Dispatcher::new(queue_depth)?,
                tracer: Tracer::new(queue_depth),
                denied: AtomicBool::new(false),
                new_path: AtomicBool::new(false),
                ids <- new_mutex!(Ids::default()),
                paths <- new_mutex!(Paths::default()),
            }),
            GFP_KERNEL,
        )
    }

    fn with_paths<R>(&self, f: impl FnOnce(&mut Paths, &Policy) -> R) -> R {
        f(&mut self.paths.lock(), &self.server.policy.lock())
    }

    pub(crate) fn admits(&self, address: Address) -> bool {
        self.with_paths(|paths, policy| paths.admits(address, policy))
    }

    pub(crate) fn add_path(&self, path: Path) -> Result {
        self.with_paths(|paths, policy| paths.add(path, policy))?;
        self.new_path.store(true, Relaxed);
        // It may have the right that the others lack.
        if self.denied.swap(false, Relaxed) {
            self.paths.lock().notify();
        }
        Ok(())
    }

    pub(crate) fn remove_path(&self, path: &Path) {
        self.paths.lock().remove(path);
    }

    /// Known before any request comes.
    pub(crate) fn origin(&self) -> Result<Origin> {
        self.paths.lock().origin.ok_or(ENOTCONN)
    }

    fn mapping_of(&self, name: &Name) -> Result<Digest> {
        Ok(record::mapping_of(&self.origin()?.uuid, name))
    }

    /// Checks that some path has the right to make this open.
    pub(crate) fn authorize(&self, open: &Open) -> Result<(), Refused> {
        self.with_paths(|paths, policy| {
            let refused = match (paths.best_right(&open.name, policy), policy.enforcement) {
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

    /// Opens a device, or opens it again. With an `intent`, a bar is an answer and not an error.
    pub(crate) fn open(
        self: &Arc<Self>,
        open: &Open,
        intent: Option<Intent>,
    ) -> Result<AttachReply, Refused> {
        let returning = self.origin()?.returning;
        let motive = intent.map_or(Motive::Plain { returning }, Motive::Stated);
        let mut found = None;
        loop {
            // The rights are read under this lock, so a change of the list cannot miss the export.
            let mut ids = self.ids.lock();
            self.authorize(open)?;
            if let Some(export) = ids.named(&open.name) {
                let id = export.info.id;
                if !export.found.device.is_present() {
                    self.close(&mut ids, id, Parting::Away, ENODEV);
                } else if export.info.opened_as == open.mode {
                    return self.reopen(&mut ids, id, motive);
                }
            }
            match found {
                Some(found) => return self.open_anew(&mut ids, open, found, motive),
                None => drop(ids),
            }
            // This reads sysfs. Stores there take `ids`, so lockdep forbids it under that lock.
            found = Some(
                self.server
                    .find(&self.name, &open.name, open.mode.writes())?,
            );
        }
    }

    /// The client has lost every path, or wants back the right to write.
    fn reopen(&self, ids: &mut Ids, id: u32, motive: Motive) -> Result<AttachReply, Refused> {
        let export = ids.export(id).ok_or(EINVAL)?;
        if export.info.opened_as.writes() && export.found.device.is_read_only() {
            return Err(Refused::new(EACCES, "the device is read-only"));
        }
        // It has given up on its I/O, none of which may land after what it sends next. And a flush
        // that it gave up on may have been taken for done, as by jbd2.
        self.dispatcher.drain(&export.found.device);
        self.flush(export);
        let was_demoted = export.info.demoted.load(Relaxed);
        let (reply, _) = self.enter(export, motive)?;
        if was_demoted && reply.bar.is_none() {
            export.info.demoted.store(false, Relaxed);
            let started = self.start(export);
            started.inspect_err(|&error| self.close(ids, id, Parting::Away, error))?;
        }
        Ok(reply)
    }

    fn open_anew(
        self: &Arc<Self>,
        ids: &mut Ids,
        open: &Open,
        found: Found,
        motive: Motive,
    ) -> Result<AttachReply, Refused> {
        // A loop device before its set-up, or an array that is being assembled, is not another one.
        if motive.may_be_reopen() && found.device.sectors() == 0 {
            return Err(Refused::new(ENODEV, "the device is empty"));
        }
        let ticket = Ticket::take()?;
        if let Some(in_another_mode) = ids.named(&open.name).map(|export| export.info.id) {
            self.close(ids, in_another_mode, Parting::Unmapped, ENOTCONN);
        }
        let id = ids.next()?;
        let info = Info {
            session: self.clone(),
            name: open.name.clone(),
            id,
            opened_as: open.mode,
            mapping: self.mapping_of(&open.name)?,
            demoted: AtomicBool::new(false),
        };
        let export = Export {
            info: Arc::new(info, GFP_KERNEL)?,
            claim: None,
            write_through: !found.device.has_write_cache(),
            written: Arc::new(AtomicBool::new(false), GFP_KERNEL)?,
            announced: Ok(()),
            seat: None,
            found,
        };
        let export = ids.insert(export, ticket)?;

        let mut parting = Parting::Away;
        let result = self.enter(export, motive).and_then(|(reply, is_new)| {
            if is_new {
                parting = Parting::Unmapped;
            }
            if reply.bar.is_none() {
                export.seat = Some(
                    self.server
                        .shares
                        .join(&export.found.device, &export.info)?,
                );
                self.start(export)?;
            }
            Ok(reply)
        });
        if !result.as_ref().is_ok_and(|reply| reply.bar.is_none()) {
            self.close(ids, id, parting, ENOTCONN);
            ids.free(id);
        }
        result
    }

    /// Makes the export a writer of its device if its mode asks for that, and describes it.
    ///
    /// Returns also whether the writer is a new one.
    fn enter(&self, export: &mut Export, motive: Motive) -> Result<(AttachReply, bool), Refused> {
        let (claims, info) = (&self.server.claims, &export.info);
        let limits = export::describe(&export.found.device)
            .map_err(|error| Refused::new(error, "its limits cannot be sent"))?;
        let (mut failed_flushes, mut bar, mut is_new) = (0, None, false);
        if info.opened_as.writes() {
            let mut writer = KBox::new(
                Writer {
                    mapping: info.mapping,
                    mode: info.opened_as,
                    tenure: Tenure::Attached,
                    plain: matches!(motive, Motive::Plain { .. }),
                    write_through: export.write_through,
                    addresses: [None; MAX_ADDRESSES],
                    session: self.name.clone(),
                    device: info.name.clone(),
                },
                GFP_KERNEL,
            )?;
            for address in self.paths.lock().addresses() {
                writer.add_address(address);
            }
            match claims.attach(&export.found, &writer, motive) {
                Ok(grant) => {
                    export.claim = Some(grant.key);
                    export.write_through |= grant.write_through;
                    (failed_flushes, is_new) = (grant.failed_flushes, grant.is_new);
                }
                Err(refused) if refused.bar.is_some() && !writer.plain => bar = refused.bar,
                Err(refused) => return Err(refused),
            }
        }
        let reply = AttachReply {
            open: OpenReply {
                device: info.id,
                write_cache: !export.write_through,
                ..limits
            },
            marks: Marks {
                failed_flushes,
                ..export.found.marks
            },
            keeps_record: claims.keeps_record(),
            bar,
        };
        Ok((reply, is_new))
    }

    /// Lets the I/O in that the export's mode allows, from the paths that have the right to it.
    fn start(&self, export: &mut Export) -> Result {
        self.bar_paths(&export.info)?;
        export.announced = Ok(());
        export.publish(&self.dispatcher)
    }

    /// Returns whether I/O without the right may be under way.
    fn bar_paths(&self, info: &Info) -> Result<bool> {
        let needed = Right::needed_for(info.mode());
        self.with_paths(|paths, policy| paths.require(&info.name, needed, policy))
    }

    fn flush(&self, export: &Export) {
        if let (Err(error), Some(key)) = (export.flush(), &export.claim) {
            base::err_limited!(
                "{}: cannot flush {}: {error:?}\n",
                self.name,
                export.info.name
            );
            self.server.claims.flush_failed(key);
        }
    }

    /// Waits for the export's I/O, which can start no more writes, and then ends it as a writer.
    fn stop_writing(&self, export: &mut Export, parting: Parting) {
        self.dispatcher.drain(&export.found.device);
        self.flush(export);
        if let Some(key) = export.claim.take() {
            let (mapping, device) = (&export.info.mapping, &export.found.device);
            self.server.claims.detach(&key, mapping, device, parting);
        }
    }

    /// Closes `id`, and keeps it taken. A client that asks is told `why`.
    fn close(&self, ids: &mut Ids, id: u32, parting: Parting, why: Error) {
        // To a client, ENOMEM means that its question has failed, and it would only ask again.
        let why = if why == ENOMEM { ENOBUFS } else { why };
        let Some(mut export) = ids.take(id, why) else {
            return;
        };
        self.dispatcher.clear(id);
        self.paths.lock().waive(&export.info.name);
        let was_writer = export.claim.is_some();
        self.stop_writing(&mut export, parting);
        if parting == Parting::Unmapped && !was_writer {
            // A plain client gives up a claim without its id by opening the device `ro`.
            (self.server.claims).forget(&export.found, &export.info.mapping);
        }
        if export.seat.is_some() {
            base::info_limited!("{}: closed {}\n", self.name, export.info.name);
        }
    }

    /// The client has unmapped the disk that had `id`.
    pub(crate) fn unmapped(&self, id: u32) {
        let mut ids = self.ids.lock();
        let Some(slot) = ids.slot(id) else {
            return;
        };
        let (info, is_open) = (slot.info.clone(), slot.export.is_ok());
        if !is_open && ids.named(&info.name).is_none() {
            self.server.claims.forget_anywhere(&info.mapping);
        }
        self.close(&mut ids, id, Parting::Unmapped, ENOTCONN);
        ids.free(id);
    }

    /// The client has unmapped its disk of the device called `name`, and has no id for it.
    pub(crate) fn left(&self, name: &Name) -> Result {
        let mut ids = self.ids.lock();
        for id in ids.all() {
            if ids.slot(id).is_some_and(|slot| slot.info.name == *name) {
                self.close(&mut ids, id, Parting::Unmapped, ENOTCONN);
                ids.free(id);
            }
        }
        self.server.claims.forget_anywhere(&self.mapping_of(name)?);
        Ok(())
    }

    /// Says whether `id` is open as the client asked for it.
    pub(crate) fn check(&self, id: u32) -> Result {
        let ids = self.ids.lock();
        let export = &ids.slot(id).ok_or(ENOTCONN)?.export;
        let result = export.as_ref().map_err(|why| *why)?.condition();
        // It must hear of the rule that gives the right back.
        self.denied.fetch_or(result == Err(EROFS), Relaxed);
        result
    }

    /// Closes the export of `info` at an admin's word.
    pub(crate) fn force_close(&self, info: &Info) {
        let mut ids = self.ids.lock();
        if (ids.slot(info.id)).is_some_and(|slot| core::ptr::eq(&*slot.info, info)) {
            self.close(&mut ids, info.id, Parting::Ended, ENOTCONN);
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
            // Running out of memory closes it too, so that a revoke cannot fail.
            changed |= self.restrict(export).unwrap_or_else(|error| {
                let name = ids.slot(id).map(|slot| slot.info.name.clone());
                name.inspect(|name| {
                    pr_warn!(
                        "{}: the allow-list takes {name} away ({error:?})\n",
                        self.name
                    )
                });
                let parting = match error == EACCES {
                    true => Parting::Ended,
                    false => Parting::Away,
                };
                self.close(&mut ids, id, parting, error);
                true
            });
        }
        if self.denied.swap(changed, Relaxed) || changed {
            self.paths.lock().notify();
        }
    }

    /// Takes from `export` what the list no longer allows, and waits for the I/O that had it.
    ///
    /// Returns whether it has become read-only. After an error it must be closed.
    fn restrict(&self, export: &mut Export) -> Result<bool> {
        let info = export.info.clone();
        let demote = match self.with_paths(|paths, policy| paths.best_right(&info.name, policy)) {
            Right::None => return Err(EACCES),
            Right::Read => info.mode().writes(),
            Right::Write => false,
        };
        info.demoted.fetch_or(demote, Relaxed);
        if self.bar_paths(&info)? || demote {
            export.publish(&self.dispatcher)?;
            self.dispatcher.drain(&export.found.device);
        }
        if demote {
            self.stop_writing(export, Parting::Ended);
        }
        Ok(demote)
    }

    /// Catches up with the devices and the paths, unless the session is busy with some.
    pub(crate) fn tend(&self) {
        let Some(mut ids) = self.ids.try_lock() else {
            return;
        };
        let new_path = self.new_path.swap(false, Relaxed);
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
                    (self.server.claims).add_address(&key, &export.info.mapping, address);
                }
            }
            let condition = export.condition();
            changed |= core::mem::replace(&mut export.announced, condition) != condition;
            if condition == Err(ENODEV) {
                pr_warn!(
                    "{}: the device of {} is gone\n",
                    self.name,
                    export.info.name
                );
                self.close(&mut ids, id, Parting::Away, ENODEV);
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
            self.close(&mut ids, id, Parting::Away, ENOTCONN);
            ids.free(id);
        }
    }
}
