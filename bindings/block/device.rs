// SPDX-License-Identifier: GPL-2.0

//! Open block devices.

use core::ptr::{self, NonNull};

use base::sysfs::{Dir, Link};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    str::CString,
};

use crate::{fs, sys, Limits};

/// The sysfs files in which drivers give a disk's lasting name, best first.
const LABEL_FILES: [&str; 6] = [
    "wwid",
    "device/wwid",
    "dm/uuid",
    "md/uuid",
    "serial",
    "loop/backing_file",
];

/// A device number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(sys::dev_t);

impl Number {
    /// Finds the block device at `path`, from the initial root, without opening it. Sleeps.
    pub fn look_up(path: &CStr) -> Result<Self> {
        let mut number = 0;
        to_result(fs::from_initial_root(|| {
            // SAFETY: `path` is a C string, and `number` is writable.
            unsafe { sys::lookup_bdev(path.as_char_ptr(), &mut number) }
        }))?;
        Ok(Self(number))
    }
}

/// A disk or partition, opened without an exclusive claim. It may be dropped in any context.
///
/// # Invariants
///
/// `file` is an owned reference to an open block device file. `bdev` is its device, which with its
/// disk and queue stays allocated while the file is open.
pub struct BlockDevice {
    file: NonNull<sys::file>,
    bdev: *mut sys::block_device,
    writable: bool,
}

// SAFETY: A file reference belongs to no task, and the block layer does its own locking.
unsafe impl Send for BlockDevice {}
// SAFETY: As for `Send`.
unsafe impl Sync for BlockDevice {}

impl BlockDevice {
    /// Opens `path`, from the initial root and through symbolic links. Sleeps.
    pub fn open(path: &CStr, writable: bool) -> Result<Self> {
        let mode = sys::RUST_BLK_OPEN_READ | (u32::from(writable) * sys::RUST_BLK_OPEN_WRITE);
        let file = from_err_ptr(fs::from_initial_root(|| {
            // SAFETY: `path` is a C string. An open without a holder needs no holder operations.
            unsafe {
                sys::bdev_file_open_by_path(path.as_char_ptr(), mode, ptr::null_mut(), ptr::null())
            }
        }))?;
        // INVARIANT: The open succeeded.
        Ok(Self {
            file: NonNull::new(file).ok_or(EIO)?,
            // SAFETY: `file` is an open block device file.
            bdev: unsafe { sys::file_bdev(file) },
            writable,
        })
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut sys::block_device {
        self.bdev
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    fn disk(&self) -> *mut sys::gendisk {
        // SAFETY: By the type invariant. The field never changes.
        unsafe { (*self.bdev).bd_disk }
    }

    /// Returns the device number.
    pub fn number(&self) -> Number {
        // SAFETY: By the type invariant. The field does not change while the device is open.
        Number(unsafe { (*self.bdev).bd_dev })
    }

    /// Writes the kernel's name for the device, such as `sda1`, to `buffer`.
    pub fn name<'a>(&self, buffer: &'a mut [u8; 48]) -> &'a [u8] {
        // SAFETY: By the type invariant, and `buffer` is writable for the length given.
        let len = unsafe { sys::bdev_name(self.bdev, buffer.as_mut_ptr(), buffer.len()) };
        buffer.get(..len as usize).unwrap_or_default()
    }

    /// Returns the present size in units of 512 bytes.
    pub fn sectors(&self) -> u64 {
        // SAFETY: By the type invariant.
        unsafe { sys::bdev_nr_sectors(self.bdev) }
    }

    /// Returns the sector of its disk at which the device begins.
    pub fn start(&self) -> u64 {
        // SAFETY: By the type invariant. The field does not change while the device is open.
        unsafe { (*self.bdev).bd_start_sect }
    }

    /// Returns the disk's `diskseq`, which no other disk or medium has had since the boot.
    pub fn sequence(&self) -> u64 {
        // SAFETY: By the type invariant. A media change may write it, hence the volatile read.
        unsafe { (&raw const (*self.disk()).diskseq).read_volatile() }
    }

    /// Writes a name that the disk keeps across boots to `buffer`, if its driver has one. Sleeps.
    pub fn label<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        // SAFETY: By the type invariant.
        let number = unsafe { sys::disk_devt(self.disk()) };
        let (major, minor) = (number >> sys::MINORBITS, number & sys::MINORMASK);
        for file in LABEL_FILES {
            let path = CString::try_from_fmt(fmt!("/sys/dev/block/{major}:{minor}/{file}"))?;
            match fs::read_attribute(&path, buffer).map(|label| label.len()) {
                // Going on to the next file would give the same disk another name.
                Err(error) if error == ENOMEM => return Err(error),
                Err(_) | Ok(0) => {}
                Ok(len) => return buffer.trim_ascii_start().get(..len).ok_or(EIO),
            }
        }
        Ok(&[])
    }

    #[inline]
    pub(crate) fn logical_block_size(&self) -> u32 {
        // SAFETY: By the type invariant. As in C, limits are read without their lock.
        unsafe { (&raw const (*(*self.bdev).bd_queue).limits.logical_block_size).read_volatile() }
    }

    /// Returns the present limits.
    pub fn limits(&self) -> Limits {
        // SAFETY: By the type invariant. As in C, limits are read without their lock, and each is
        // a plain integer.
        let raw = unsafe { (&raw const (*(*self.bdev).bd_queue).limits).read_volatile() };
        Limits {
            logical_block_size: raw.logical_block_size,
            physical_block_size: raw.physical_block_size,
            max_hw_sectors: raw.max_hw_sectors,
            max_segments: raw.max_segments,
            max_write_zeroes_sectors: raw.max_write_zeroes_sectors,
            max_secure_erase_sectors: raw.max_secure_erase_sectors,
            max_discard_sectors: raw.max_discard_sectors,
            discard_granularity: raw.discard_granularity,
            // SAFETY: By the type invariant.
            discard_alignment: unsafe { sys::bdev_discard_alignment(self.bdev) },
            // SAFETY: By the type invariant.
            write_cache: unsafe { sys::bdev_write_cache(self.bdev) },
            fua: raw.features & sys::RUST_BLK_FEAT_FUA != 0,
        }
    }

    /// Adds a link in `parent` to the whole disk's directory in sysfs, like [`Dir::link`].
    pub fn link_from(&self, parent: &Dir, name: &[u8]) -> Result<Link> {
        let owner = kernel::module::this_module::<crate::LocalModule>();
        // SAFETY: By the type invariant the disk's kobject is live, and it is only linked to.
        let target = unsafe { Dir::borrow(sys::disk_kobj(self.disk()), owner) };
        parent.link(name, &target)
    }
}

impl Drop for BlockDevice {
    fn drop(&mut self) {
        // SAFETY: The reference is ours. `fput` defers the close, so any context may call it.
        unsafe { sys::fput(self.file.as_ptr()) }
    }
}
