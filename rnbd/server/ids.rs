// SPDX-License-Identifier: GPL-2.0

//! The device ids that one client holds.

use crate::{
    endings::Reservation,
    export::{Export, ExportInfo},
    proto::name::Name,
    refused::Refused,
    table,
};
use base::prelude::*;
use rtrs_server::Charge;

pub(crate) struct Slot {
    /// Or why it was closed behind the client's back. The id then stays taken, so that I/O with it
    /// fails and does not reach another device.
    pub(crate) export: Result<(KBox<Export>, Reservation)>,
    /// Tells this use of the id from a later one, also once the export is closed.
    pub(crate) info: Arc<ExportInfo>,
    _charge: Charge,
}

#[derive(Default)]
pub(crate) struct Ids {
    slots: KVVec<Option<Slot>>,
    /// No slot before this one is free.
    first_free: usize,
    /// Of the exports that are open.
    by_name: RBTree<Name, u32>,
}

impl Ids {
    /// Every id that is in use, and some that are not.
    pub(crate) fn all(&self) -> core::ops::Range<u32> {
        0..self.slots.len() as u32
    }

    pub(crate) fn slot(&self, id: u32) -> Option<&Slot> {
        self.slots.get(id as usize)?.as_ref()
    }

    pub(crate) fn export(&mut self, id: u32) -> Option<&mut Export> {
        let slot = self.slots.get_mut(id as usize)?.as_mut()?;
        Some(&mut slot.export.as_mut().ok()?.0)
    }

    pub(crate) fn named(&mut self, name: &Name) -> Option<&mut Export> {
        self.export(*self.by_name.get(name)?)
    }

    /// Returns the lowest free id, which has a slot.
    pub(crate) fn next(&mut self) -> Result<u32, Refused> {
        while let Some(Some(_)) = self.slots.get(self.first_free) {
            self.first_free += 1;
        }
        if self.first_free >= table::IDS {
            return Err(Refused::new(EMFILE, "the session has no device id left"));
        }
        if self.first_free == self.slots.len() {
            self.slots.push(None, GFP_KERNEL)?;
        }
        Ok(self.first_free as u32)
    }

    /// Fills the slot that [`Self::next`] has found.
    pub(crate) fn insert(&mut self, export: Export, charge: Charge) -> Result<&mut Export> {
        let (info, export) = (export.info.clone(), KBox::new(export, GFP_KERNEL)?);
        let (id, slot) = (info.id, self.slots.get_mut(info.id as usize).ok_or(EINVAL)?);
        let ending = Reservation::new(GFP_KERNEL)?;
        (self.by_name).try_create_and_insert(info.name.clone(), id, GFP_KERNEL)?;
        *slot = Some(Slot {
            export: Ok((export, ending)),
            info,
            _charge: charge,
        });
        self.export(id).ok_or(EINVAL)
    }

    /// Takes the export of `id` out, and keeps the id taken with `why`.
    pub(crate) fn take(&mut self, id: u32, why: Error) -> Option<(KBox<Export>, Reservation)> {
        let slot = self.slots.get_mut(id as usize)?.as_mut()?;
        slot.export.as_ref().ok()?;
        self.by_name.remove(&slot.info.name);
        core::mem::replace(&mut slot.export, Err(why)).ok()
    }

    /// Frees an id whose export has been taken out.
    pub(crate) fn free(&mut self, id: u32) {
        if let Some(slot) = self.slots.get_mut(id as usize) {
            *slot = None;
            self.first_free = self.first_free.min(id as usize);
        }
    }
}
