// SPDX-License-Identifier: GPL-2.0

//! How a session opens a device, for the first time or again.

use crate::{
    backing::BackingDevice,
    claims::CloseReason,
    endings::{Notice, Of},
    export::{self, Export, ExportInfo},
    ids::Ids,
    io::Flight,
    params,
    paths::Lacking,
    proto::{
        access::AccessMode,
        attach::{AttachReply, Intent},
        digest::Digest,
        identity::Marks,
        message::{Open, OpenReply},
        record::{ClaimState, OpenReason, Writer, MAX_ADDRESSES},
    },
    refused::Refused,
    session::{Asker, Session},
    sysfs::EXPORT,
};
use base::prelude::*;
use rtrs_server::Charge;

impl Session {
    /// Opens a device, or opens it again. With an `intent`, a bar is an answer and not an error.
    pub(crate) fn open(
        self: &Arc<Self>,
        open: &Open,
        mapping: Digest,
        intent: Option<Intent>,
        asker: &Asker,
    ) -> Result<AttachReply, Refused> {
        let returning = self.paths.lock().returning;
        let reason = intent.map_or(OpenReason::Plain { returning }, OpenReason::Stated);
        let mut found: Option<BackingDevice> = None;
        loop {
            // The rights are read under this lock, so a change of the list cannot miss the export.
            let mut ids = self.ids_for(asker)?;
            self.authorize(open)?;
            // Whatever any session has stopped on the device must be over first.
            let device = match (ids.named(&open.name), found.take()) {
                (Some(export), other) => {
                    let (id, device) = (export.info.id, Of::Device(export.backing.marks.instance));
                    let was = export.info.opened_as();
                    // The client may not have heard the answer to a change of mode.
                    let reverts = was.writes()
                        && open.mode.writes()
                        && matches!(intent, Some(Intent::Resume | Intent::Adopt));
                    if !export.backing.device.is_present() {
                        self.close(&mut ids, id, CloseReason::Away, ENODEV);
                    } else if was == open.mode || reverts {
                        self.begin_reopen(export)?;
                        if !self.endings.any(device) {
                            return self.reopen(&mut ids, id, open.mode, reason);
                        }
                    } else if other.is_some() {
                        self.close(&mut ids, id, CloseReason::Unmapped, ENOTCONN);
                    } else {
                        drop(ids);
                        found = Some(self.find(open, reason)?);
                        continue;
                    }
                    found = other;
                    device
                }
                (None, Some(backing)) => {
                    let device = Of::Device(backing.marks.instance);
                    if !self.endings.any(device) {
                        let charge = self.charge(asker)?;
                        return self.open_anew(&mut ids, open, mapping, (backing, charge), reason);
                    }
                    found = Some(backing);
                    device
                }
                (None, None) => {
                    drop(ids);
                    found = Some(self.find(open, reason)?);
                    continue;
                }
            };
            drop(ids);
            self.wait(device, asker)?;
        }
    }

    /// This reads sysfs. Stores there take `ids`, so lockdep forbids it under that lock.
    fn find(&self, open: &Open, reason: OpenReason) -> Result<BackingDevice, Refused> {
        let backing = (self.exporter)
            .find(&self.name, &open.name, open.mode.writes())?
            .settled();
        // A loop device before its set-up, or an array that is being assembled, is not another one.
        match reason.may_be_reopen() && backing.device.sectors() == 0 {
            true => Err(Refused::new(ENODEV, "the device is empty")),
            false => Ok(backing),
        }
    }

    fn charge(&self, asker: &Asker) -> Result<Charge, Refused> {
        const FULL: &str = "the server has reached max_devices, or this client its share";

        let mut charge = self.exporter.devices.account(asker.path.account());
        let added = charge.add(1, 0, params::max_devices.get().into())?;
        added.then_some(charge).ok_or(Refused::new(ENFILE, FULL))
    }

    /// The client has given up on its I/O, none of which may land after what it sends next. And a
    /// flush that it gave up on may have been taken for done, as by jbd2.
    fn begin_reopen(&self, export: &mut Export) -> Result<(), Refused> {
        if export.info.opened_as().writes() && export.backing.device.is_read_only() {
            return Err(Refused::new(EACCES, "the device is read-only"));
        }
        if !export.flight.reopening.xchg(true, Full) {
            let renewed = self.renew(export, Notice::new(export, &self.paths), None);
            renewed.inspect_err(|_| export.flight.reopening.store(false, Relaxed))?;
        }
        Ok(())
    }

    /// The client has lost every path, or wants back the right to write.
    fn reopen(
        &self,
        ids: &mut Ids,
        id: u32,
        mode: AccessMode,
        reason: OpenReason,
    ) -> Result<AttachReply, Refused> {
        let export = ids.export(id).ok_or(EINVAL)?;
        export.flight.reopening.store(false, Relaxed);
        let was_demoted = export.info.demoted.load(Relaxed);
        let (reply, _) = self.enter(export, mode, reason)?;
        // The reply tells of that, or vouches for no cache. A disk that still reads could flush first.
        if !was_demoted {
            export.flight.flush_failed.store(false, Relaxed);
        }
        if (was_demoted || export.info.opened_as() != mode) && reply.bar.is_none() {
            export.info.set_opened_as(mode);
            export.info.demoted.store(false, Relaxed);
            let started = self.start(export);
            started.inspect_err(|&error| self.close(ids, id, CloseReason::Away, error))?;
        }
        Ok(reply)
    }

    fn open_anew(
        self: &Arc<Self>,
        ids: &mut Ids,
        open: &Open,
        mapping: Digest,
        (backing, charge): (BackingDevice, Charge),
        reason: OpenReason,
    ) -> Result<AttachReply, Refused> {
        let id = ids.next()?;
        let info = ExportInfo {
            name: open.name.clone(),
            id,
            asked: Atomic::new(open.mode as u32),
            mapping,
            demoted: Atomic::new(false),
        };
        let export = Export {
            info: Arc::new(info, GFP_KERNEL)?,
            claim: None,
            write_through: !backing.device.has_write_cache()
                || self.exporter.is_write_through(&open.name),
            flight: Flight::new(self.endings.bell.clone())?,
            lacking: Lacking::default(),
            announced: Ok(()),
            sectors: backing.device.sectors(),
            dir: None,
            backing,
        };
        let export = ids.insert(export, charge)?;

        let mut how = CloseReason::Away;
        let result = self
            .enter(export, open.mode, reason)
            .and_then(|(reply, is_new)| {
                if is_new {
                    how = CloseReason::Unmapped;
                }
                if reply.bar.is_none() {
                    let data = Arc::new((self.clone(), export.info.clone()), GFP_KERNEL)?;
                    let device = &export.backing.device;
                    export.dir = Some(self.dirs.join(device, &self.name, data, &EXPORT)?);
                    self.start(export)?;
                }
                Ok(reply)
            });
        if !result.as_ref().is_ok_and(|reply| reply.bar.is_none()) {
            self.close_and_free(ids, id, how);
        }
        result
    }

    /// Makes the export a writer of its device if `mode` asks for that, and describes it.
    ///
    /// Returns also whether the writer is a new one.
    fn enter(
        &self,
        export: &mut Export,
        mode: AccessMode,
        reason: OpenReason,
    ) -> Result<(AttachReply, bool), Refused> {
        let (claims, info) = (&self.exporter.claims, &export.info);
        let limits = export::describe(&export.backing.device)
            .map_err(|error| Refused::new(error, "its limits cannot be sent"))?;
        let (mut failed_flushes, mut bar, mut is_new, mut shared) = (0, None, false, false);
        if mode.writes() {
            let writer = Writer {
                mapping: info.mapping,
                mode,
                claim: ClaimState::Attached,
                plain: matches!(reason, OpenReason::Plain { .. }),
                write_through: export.write_through,
                addresses: [None; MAX_ADDRESSES],
                session: self.name.clone(),
                device: info.name.clone(),
            };
            let mut writer = KBox::new(writer, GFP_KERNEL)?;
            for address in self.paths.lock().addresses() {
                writer.add_address(address);
            }
            match claims.attach(&export.backing, &writer, reason) {
                Ok(grant) => {
                    export.claim = Some(grant.key);
                    export.write_through |= grant.write_through;
                    (failed_flushes, is_new, shared) =
                        (grant.failed_flushes, grant.is_new, grant.shared);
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
                ..export.backing.marks
            },
            keeps_record: claims.keeps_record(),
            shared,
            bar,
        };
        Ok((reply, is_new))
    }

    /// Gives the writer that has `id` another `mode` that writes.
    pub(crate) fn set_mode(&self, id: u32, mode: AccessMode, asker: &Asker) -> Result<(), Refused> {
        let mut ids = self.ids_for(asker)?;
        let export = (ids.export(id)).ok_or(Refused::new(ENOTCONN, "the device is not open"))?;
        let key = (export.claim).ok_or(Refused::new(EROFS, "the mapping is not a writer"))?;
        let name = export.info.name.clone();
        self.authorize(&Open { mode, name })?;
        (self.exporter.claims).set_mode(&key, &export.info.mapping, mode)?;
        export.info.set_opened_as(mode);
        export.lacking = self.bar_paths(&export.info)?;
        Ok(())
    }

    /// Lets the I/O in that the export's mode allows, from the paths that have the right to it.
    fn start(&self, export: &mut Export) -> Result {
        export.lacking = self.bar_paths(&export.info)?;
        export.announced = Ok(());
        export.publish(&self.dispatcher)
    }
}
