// SPDX-License-Identifier: GPL-2.0

//! One device as one session has it open.

use crate::{
    backing::BackingDevice,
    dirs::ExportDir,
    io::{Dispatcher, Flight, Target},
    paths::Lacking,
    proto::{access::AccessMode, digest::Digest, message::OpenReply, name::Name},
};
use base::prelude::*;
use block::{bio::Submitter, device::BlockDevice};

/// What sysfs shows of an export.
pub(crate) struct ExportInfo {
    pub(crate) name: Name,
    pub(crate) id: u32,
    /// See [`Self::opened_as`].
    pub(crate) asked: Atomic<u32>,
    /// Names it in the device's record.
    pub(crate) mapping: Digest,
    /// The allow-list took the right to write away.
    pub(crate) demoted: Atomic<bool>,
}

impl ExportInfo {
    /// What its I/O is found by.
    pub(crate) fn owner(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// The mode that the client has last asked for.
    pub(crate) fn opened_as(&self) -> AccessMode {
        AccessMode::from_wire(self.asked.load(Relaxed) as u8).unwrap_or(AccessMode::ReadOnly)
    }

    /// Both the old and the new `mode` must be ones that write.
    pub(crate) fn set_opened_as(&self, mode: AccessMode) {
        self.asked.store(mode as u32, Relaxed);
    }

    pub(crate) fn mode(&self) -> AccessMode {
        match self.demoted.load(Relaxed) {
            true => AccessMode::ReadOnly,
            false => self.opened_as(),
        }
    }
}

pub(crate) struct Export {
    pub(crate) info: Arc<ExportInfo>,
    pub(crate) backing: BackingDevice,
    /// The key of the device's record, while the export is one of its attached writers.
    pub(crate) claim: Option<Digest>,
    /// The client has been told that the device has no write cache.
    pub(crate) write_through: bool,
    pub(crate) flight: Arc<Flight>,
    /// Who lacked the right to its mode when the allow-list was last looked at.
    pub(crate) lacking: Lacking,
    /// What [`Self::condition`] was when the client was last told to look.
    pub(crate) announced: Result,
    /// The size of the device when it was last looked at.
    pub(crate) sectors: u64,
    pub(crate) dir: Option<ExportDir>,
}

impl Export {
    /// Lets the I/O path see the export as it now is. Waits for those who saw it as it was.
    pub(crate) fn publish(&self, dispatcher: &Dispatcher) -> Result {
        let (writable, device) = (self.info.mode().writes(), self.backing.device.clone());
        let target = Target::new(writable, self.write_through, self.flight.clone());
        dispatcher.set(
            self.info.id,
            Submitter::new(device, self.info.owner(), target)?,
        )
    }

    /// `ENODEV` if the device is gone, and `EROFS` if it was opened for writes that now fail.
    pub(crate) fn condition(&self) -> Result {
        let (info, device) = (&self.info, &self.backing.device);
        if !device.is_present() {
            Err(ENODEV)
        } else if info.opened_as().writes() && (!info.mode().writes() || device.is_read_only()) {
            Err(EROFS)
        } else {
            Ok(())
        }
    }
}

/// Describes `device` as it is now, without an id.
pub(crate) fn describe(device: &BlockDevice) -> Result<OpenReply> {
    let limits = device.limits();
    Ok(OpenReply {
        device: 0,
        sectors: device.sectors(),
        max_hw_sectors: limits.max_hw_sectors,
        max_write_zeroes_sectors: limits.max_write_zeroes_sectors,
        max_discard_sectors: limits.max_discard_sectors,
        discard_granularity: limits.discard_granularity,
        discard_alignment: limits.discard_alignment,
        // The physical size is only advice, so the largest that fits will do.
        physical_block_size: limits.physical_block_size.try_into().unwrap_or(1 << 15),
        logical_block_size: u16::try_from(limits.logical_block_size).map_err(|_| EOPNOTSUPP)?,
        max_segments: limits.max_segments,
        secure_erase: limits.max_secure_erase_sectors != 0,
        write_cache: limits.write_cache,
        fua: limits.fua,
    })
}
