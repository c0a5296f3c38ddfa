// SPDX-License-Identifier: GPL-2.0

//! The side of a disk that its openers see. It outlives a disk that is removed while open.

use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Relaxed, Release},
    time::{delay::fsleep, Delta},
};

use super::names::Index;
use crate::sys;

const HEADS: u8 = 4;
const SECTORS_PER_TRACK: u8 = 16;

static NODES: Atomic<usize> = Atomic::new(0);

/// Sleeps until no gendisk can call this module. The last closer of a removed disk lets go of the
/// driver's module first, and frees the disk afterwards.
pub(crate) fn wait_for_nodes() {
    while NODES.load(Acquire) != 0 {
        fsleep(Delta::from_millis(1));
    }
    base::thread::wait_for_preempted();
}

/// A gendisk's `private_data`, boxed. Once the disk is added, the gendisk owns it.
pub(super) struct Node {
    pub(super) operations: sys::block_device_operations,
    /// Held to the last close, so that no new disk gets the number of one that is still mounted.
    pub(super) index: Index,
    pub(super) read_only: Atomic<bool>,
    pub(super) refuses_opens: Atomic<bool>,
    /// Counts the times that the last user closed the disk.
    pub(super) tenancy: Atomic<u32>,
}

impl Node {
    pub(super) fn new(index: Index, read_only: bool, owner: &ThisModule) -> Result<KBox<Self>> {
        NODES.add(1, Relaxed);
        let node = Self {
            operations: sys::block_device_operations {
                open: Some(open),
                release: Some(release),
                getgeo: Some(getgeo),
                free_disk: Some(free_disk),
                owner: owner.as_ptr(),
                ..Default::default()
            },
            index,
            read_only: Atomic::new(read_only),
            refuses_opens: Atomic::new(false),
            tenancy: Atomic::new(0),
        };
        Ok(KBox::new(node, GFP_KERNEL)?)
    }

    /// # Safety
    ///
    /// `disk` must be a [`Disk`](super::Disk)'s gendisk, and live for `'a`.
    #[inline]
    pub(super) unsafe fn of<'a>(disk: *mut sys::gendisk) -> &'a Self {
        // SAFETY: Such a gendisk has a node for as long as it lives.
        unsafe { &*(*disk).private_data.cast() }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        NODES.fetch_sub(1, Release);
    }
}

/// # Safety
///
/// Only for the block layer to call, through [`Node::operations`].
unsafe extern "C" fn open(disk: *mut sys::gendisk, mode: sys::blk_mode_t) -> c_int {
    // SAFETY: The disk has our operations, and the caller holds it.
    let node = unsafe { Node::of(disk) };
    if node.read_only.load(Relaxed) && mode & sys::RUST_BLK_OPEN_WRITE != 0 {
        EPERM.to_errno()
    } else if node.refuses_opens.load(Relaxed) {
        ENXIO.to_errno()
    } else {
        0
    }
}

/// # Safety
///
/// Only for the block layer to call, through [`Node::operations`].
unsafe extern "C" fn release(disk: *mut sys::gendisk) {
    // SAFETY: The caller holds the disk and its `open_mutex`.
    if unsafe { sys::disk_openers(disk) } == 0 {
        // SAFETY: The disk has our operations, and the caller holds it.
        unsafe { Node::of(disk) }.tenancy.add(1, Relaxed);
    }
}

/// # Safety
///
/// Only for the block layer to call, through [`Node::operations`].
unsafe extern "C" fn getgeo(disk: *mut sys::gendisk, geometry: *mut sys::hd_geometry) -> c_int {
    // SAFETY: The caller holds the disk.
    let sectors = unsafe { sys::get_capacity(disk) };
    let cylinders = sectors / u64::from(HEADS * SECTORS_PER_TRACK);
    let cylinders = cylinders.try_into().unwrap_or(u16::MAX);
    // SAFETY: The caller lends an initialised structure.
    unsafe { sys::set_geometry(geometry, HEADS, SECTORS_PER_TRACK, cylinders) };
    0
}

/// # Safety
///
/// Only for the block layer to call, through [`Node::operations`].
unsafe extern "C" fn free_disk(disk: *mut sys::gendisk) {
    // SAFETY: This runs once, for an added disk, as the last use of its operations and data.
    drop(unsafe { KBox::from_raw((*disk).private_data.cast::<Node>()) });
}
