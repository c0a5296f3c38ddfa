// SPDX-License-Identifier: GPL-2.0

//! Opens a device, and finds its label: the name that its disk keeps across boots.
//!
//! Records are stored under that, so what goes into a label must never change.
//!
//! This reads sysfs. To lockdep, that must not happen in a store, or under a lock that one takes.

use crate::proto::{
    digest::Digest, identity::Marks, name::Name, record::Observation, search_path::PATH_MAX,
};
use base::prelude::*;
use block::{
    device::BlockDevice,
    fs::{self, Status},
};

/// The files in which drivers give a disk's lasting name, best first.
const FILES: [&str; 7] = [
    "wwid",
    "device/wwid",
    "dm/uuid",
    "md/uuid",
    "serial",
    "device/cid",
    "bcache/backing_dev_uuid",
];

/// An open device, and what it is.
pub(crate) struct BackingDevice {
    pub(crate) device: Arc<BlockDevice>,
    /// The kernel's.
    pub(crate) name: Name,
    pub(crate) marks: Marks,
    is_loop: bool,
}

impl BackingDevice {
    pub(crate) fn open(path: &CStr, writable: bool, boot: Digest) -> Result<Self> {
        let device = BlockDevice::open(path, writable)?;
        let mut buffer = KVec::from_elem(0, PATH_MAX, GFP_KERNEL)?;
        let label = label(&device, &mut buffer)?;
        Ok(Self {
            marks: Marks::new(boot, label, device.sequence(), device.start()),
            name: Name::new(device.name(&mut [0; 48])).ok_or(EINVAL)?,
            is_loop: present(device.disk_attribute("loop/backing_file", &mut buffer))?.is_some(),
            device: Arc::new(device, GFP_KERNEL)?,
        })
    }

    /// What this host has written must show in the statistics, and not land on a client's data.
    pub(crate) fn settled(self) -> Self {
        // An error is its writer's to hear of.
        let _ = self.device.write_dirty_pages();
        self
    }

    /// The device as it is now.
    pub(crate) fn observation(&self) -> Observation {
        Observation {
            marks: self.marks,
            changed: self.device.sectors_changed(),
            counts_from_zero: !self.is_loop,
        }
    }
}

/// Linux tells its boot id to user space only. Without it, each load counts as a boot.
pub(crate) fn boot_id() -> Result<Digest> {
    let (mut boot, mut buffer) = (Digest::default(), [0; 64]);
    base::random::fill(&mut boot.0);
    let text = fs::read_attribute(c"/proc/sys/kernel/random/boot_id", &mut buffer);
    Ok(present(text)?.and_then(Digest::parse).unwrap_or(boot))
}

/// Takes any failure for absence, but a lack of memory: that would give the disk another name.
fn present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(ENOMEM) => Err(ENOMEM),
        result => Ok(result.ok()),
    }
}

/// Nothing but zeros, as in an array without a superblock, names no disk.
fn digest(kind: &str, text: Option<&[u8]>) -> Option<Digest> {
    let text = text.filter(|text| text.iter().any(|byte| !b"0-".contains(byte)))?;
    Some(Digest::of(&[kind.as_bytes(), text]))
}

fn label(device: &BlockDevice, buffer: &mut [u8]) -> Result<Option<Digest>> {
    match own_label(device, buffer)? {
        None => loop_label(device, buffer),
        label => Ok(label),
    }
}

fn own_label(device: &BlockDevice, buffer: &mut [u8]) -> Result<Option<Digest>> {
    let given = CString::try_from_fmt(fmt!("/run/rnbd/identity/{}", device.sequence()))?;
    if let Some(label) = digest("given", present(fs::read_attribute(&given, buffer))?) {
        return Ok(Some(label));
    }
    for file in FILES {
        if let Some(label) = digest(file, present(device.disk_attribute(file, buffer))?) {
            return Ok(Some(label));
        }
    }
    // An MBR gives its disk's signature, if any, and the partition's number.
    let uuid = Some(device.partition_uuid()).filter(|uuid| !uuid.starts_with(b"00000000-"));
    Ok(digest("partition", uuid))
}

/// A path alone is no name: a file that is restored from a backup has the same.
fn loop_label(device: &BlockDevice, buffer: &mut [u8]) -> Result<Option<Digest>> {
    let Some(offset) = present(device.disk_attribute("loop/offset", buffer))? else {
        return Ok(None);
    };
    let offset = Digest::of(&[offset]).0;
    let mut path = KVec::new();
    let text = present(device.disk_attribute("loop/backing_file", buffer))?;
    path.extend_from_slice(text.unwrap_or_default(), GFP_KERNEL)?;
    path.push(0, GFP_KERNEL)?;
    let path = CStr::from_bytes_until_nul(&path).map_err(|_| EINVAL)?;

    let Some(status) = present(Status::of(path))? else {
        return Ok(None);
    };
    if !status.is_block_device {
        let (seconds, nanoseconds) = status.birth.unwrap_or_default();
        return Ok(Some(Digest::of(&[
            b"file",
            &offset,
            path.to_bytes(),
            &status.inode.to_le_bytes(),
            &seconds.to_le_bytes(),
            &nanoseconds.to_le_bytes(),
        ])));
    }
    let Some(below) = present(BlockDevice::open(path, false))? else {
        return Ok(None);
    };
    let start = below.start().to_le_bytes();
    let label = own_label(&below, buffer)?;
    Ok(label.map(|label| Digest::of(&[b"loop", &offset, &label.0, &start])))
}
