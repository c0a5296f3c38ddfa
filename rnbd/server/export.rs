// SPDX-License-Identifier: GPL-2.0

//! One device as one session has it open.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use block::device::BlockDevice;
use kernel::{prelude::*, sync::Arc};

use crate::{
    io::{Dispatcher, Target},
    policy::Rights,
    proto::{
        access::AccessMode,
        allow::{Clients, Right},
        identity::Marks,
        message::OpenReply,
        name::Name,
    },
    session::Session,
    shares::Seat,
};

/// What sysfs shows of an export.
pub(crate) struct Info {
    pub(crate) session: Arc<Session>,
    pub(crate) name: Name,
    pub(crate) id: u32,
    opened_as: AccessMode,
    /// The allow-list took the right to write away.
    demoted: AtomicBool,
}

impl Info {
    pub(crate) fn new(
        session: Arc<Session>,
        name: Name,
        id: u32,
        opened_as: AccessMode,
    ) -> Result<Arc<Self>> {
        let info = Self {
            session,
            name,
            id,
            opened_as,
            demoted: AtomicBool::new(false),
        };
        Ok(Arc::new(info, GFP_KERNEL)?)
    }

    pub(crate) fn mode(&self) -> AccessMode {
        match self.demoted.load(Relaxed) {
            true => AccessMode::ReadOnly,
            false => self.opened_as,
        }
    }
}

pub(crate) struct Export {
    pub(crate) info: Arc<Info>,
    pub(crate) seat: Seat,
    pub(crate) device: Arc<BlockDevice>,
    /// The address from which the device was last opened.
    pub(crate) opener: Clients,
    pub(crate) rights: Rights,
}

impl Export {
    /// Lets the I/O path see the export as it now is.
    pub(crate) fn publish(&self, dispatcher: &Dispatcher) -> Result {
        let target = Target {
            device: self.device.clone(),
            writable: self.info.mode().writes(),
            rights: self.rights.try_clone()?,
        };
        dispatcher.set(self.info.id, target)
    }

    /// Puts `rights` in force, and waits for any I/O that they forbid.
    ///
    /// After an error the export must be closed: `EACCES` means that its opener has no right left.
    pub(crate) fn restrict(&mut self, rights: Rights, dispatcher: &Dispatcher) -> Result {
        let demote = rights.of(&self.opener).ok_or(EACCES)? == Right::Read;
        let narrower = self.rights.narrow_to(&rights);
        self.rights = rights;
        self.info.demoted.fetch_or(demote, Relaxed);
        self.publish(dispatcher)?;
        if narrower {
            dispatcher.drain(&self.device);
        }
        if demote {
            self.seat.stop_writing();
        }
        Ok(())
    }
}

/// Describes `device` as it is now.
pub(crate) fn describe(device: &BlockDevice, id: u32, with_marks: bool) -> Result<OpenReply> {
    let limits = device.limits();
    let mut marks = Marks::default();
    if with_marks {
        let mut buffer = KVec::from_elem(0, 1024, GFP_KERNEL)?;
        let label = device.label(&mut buffer)?;
        marks = Marks::new(label, device.sequence(), device.start());
    }
    Ok(OpenReply {
        device: id,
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
        marks,
    })
}
