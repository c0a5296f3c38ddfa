// SPDX-License-Identifier: GPL-2.0

//! Open block devices.

use core::{
    ops::Deref,
    ptr::{self, NonNull},
};

use base::sysfs::{Dir, Link};
use kernel::{
    error::{from_err_ptr, to_result},
    fs::File,
    prelude::*,
    str::CString,
    sync::aref::ARef,
};

use crate::{fs, sys, Limits};

/// A device number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(sys::dev_t);

impl Number {
    /// Finds the block device at `path`, from the initial root, without opening it. Sleeps.
    pub fn look_up(path: &CStr) -> Result<Self> {
        let (path, mut number) = (path.as_char_ptr(), 0);
        // SAFETY: `path` is a C string, and `number` is writable. Any task may look a path up.
        unsafe { fs::from_initial_root(|| to_result(sys::lookup_bdev(path, &mut number))) }?;
        Ok(Self(number))
    }
}

/// An open disk or partition. It may be dropped in any context, since the close is deferred.
///
/// # Invariants
///
/// `file` is an open block device file. `bdev` is its device, which with its disk and queue stays
/// allocated while the file is open.
pub struct BlockDevice {
    file: ARef<File>,
    bdev: *mut sys::block_device,
    writable: bool,
    /// Its driver may sleep in a submission, whatever the bio asks for.
    driver_sleeps: bool,
    /// The disk's `diskseq` at the open.
    sequence: u64,
}

// SAFETY: A file reference belongs to no task, and the block layer does its own locking.
unsafe impl Send for BlockDevice {}
// SAFETY: As for `Send`.
unsafe impl Sync for BlockDevice {}

impl BlockDevice {
    /// Opens `path`, from the initial root and through symbolic links, not exclusively. Sleeps.
    pub fn open(path: &CStr, writable: bool) -> Result<Self> {
        let mode = sys::RUST_BLK_OPEN_READ | (u32::from(writable) * sys::RUST_BLK_OPEN_WRITE);
        let (path, holder) = (path.as_char_ptr(), ptr::null_mut());
        // SAFETY: `path` is a C string. An open without a holder needs no holder operations, and
        // a file belongs to no task.
        let file = unsafe {
            fs::from_initial_root(|| {
                from_err_ptr(sys::bdev_file_open_by_path(path, mode, holder, ptr::null()))
            })
        }?;
        // SAFETY: The open succeeded, and its reference is ours.
        let mut this = unsafe { Self::from_file(file, writable) }?;
        this.driver_sleeps = this.has_blocking_driver();
        Ok(this)
    }

    /// # Safety
    ///
    /// `file` must be an owned reference to an open block device file, which has no descriptor.
    unsafe fn from_file(file: *mut sys::file, writable: bool) -> Result<Self> {
        let owned = NonNull::new(file).ok_or(EIO)?.cast();
        // INVARIANT: By this function's requirements.
        let mut this = Self {
            // SAFETY: `File` is a transparent `struct file`, and the reference is ours.
            file: unsafe { ARef::from_raw(owned) },
            // SAFETY: By this function's requirements.
            bdev: unsafe { sys::file_bdev(file) },
            writable,
            driver_sleeps: false,
            sequence: 0,
        };
        this.sequence = this.present_sequence();
        Ok(this)
    }

    /// Keeps every other exclusive user off the device: filesystems, md, the device-mapper, and
    /// users of its disk or its partitions. `EBUSY` if there is one. Sleeps.
    pub fn hold(&self) -> Result<Exclusive> {
        let holder = KBox::new(0u8, GFP_KERNEL)?;
        let address = ptr::from_ref::<u8>(&holder).cast_mut().cast();
        let (number, mode) = (self.number().0, sys::RUST_BLK_OPEN_READ);
        // SAFETY: A holder without operations is only compared with others.
        let file = unsafe { sys::bdev_file_open_by_dev(number, mode, address, ptr::null()) };
        let file = from_err_ptr(file)?;
        let exclusive = Exclusive {
            // SAFETY: The open succeeded, and its reference is ours.
            device: unsafe { Self::from_file(file, false) }?,
            _holder: holder,
        };
        // The number of a device that was pulled may be another's by now.
        let same = exclusive.bdev == self.bdev && exclusive.sequence == self.sequence;
        same.then_some(exclusive).ok_or(ENODEV)
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut sys::block_device {
        self.bdev
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether it can end a bio with `BLK_STS_AGAIN` where it would have had its submitter sleep.
    #[inline]
    pub(crate) fn takes_nowait(&self) -> bool {
        // SAFETY: By the type invariant.
        !self.driver_sleeps && unsafe { sys::bdev_nowait(self.bdev) }
    }

    fn has_blocking_driver(&self) -> bool {
        let disk = self.disk();
        // SAFETY: By the type invariant the disk and its queue are allocated. A driver frees its tag
        // set only after `del_gendisk`, which ends `disk_live` under this lock.
        unsafe {
            sys::disk_lock_opens(disk);
            let set = (*(*disk).queue).tag_set;
            let blocks = sys::disk_live(disk)
                && !set.is_null()
                && (*set).flags & sys::BLK_MQ_F_BLOCKING != 0;
            sys::disk_unlock_opens(disk);
            blocks
        }
    }

    #[inline]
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
        // SAFETY: By the type invariant.
        unsafe { sys::get_start_sect(self.bdev) }
    }

    /// Returns the disk's `diskseq` at the open, which no other disk or medium has in this boot.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    #[inline]
    fn present_sequence(&self) -> u64 {
        // SAFETY: By the type invariant. A media change may write it, hence the volatile read.
        unsafe { (&raw const (*self.disk()).diskseq).read_volatile() }
    }

    /// Whether the disk has another medium than at the open.
    #[inline]
    pub fn has_changed(&self) -> bool {
        self.present_sequence() != self.sequence
    }

    /// Whether the disk is still there, with the medium that it had at the open.
    pub fn is_present(&self) -> bool {
        // SAFETY: By the type invariant.
        !self.has_changed() && unsafe { sys::disk_live(self.disk()) }
    }

    /// Whether the device is read-only now. The block layer lets writes through all the same.
    #[inline]
    pub fn is_read_only(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { sys::bdev_read_only(self.bdev) }
    }

    /// Whether the device has a volatile write cache now.
    #[inline]
    pub fn has_write_cache(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { sys::bdev_write_cache(self.bdev) }
    }

    /// Counts the sectors that anybody has written or discarded, unless statistics are off.
    pub fn sectors_changed(&self) -> Option<u64> {
        // SAFETY: By the type invariant. As in C, limits are read without their lock.
        let features =
            unsafe { (&raw const (*sys::bdev_limits(self.bdev)).features).read_volatile() };
        let [written, discarded] = [sys::stat_group_STAT_WRITE, sys::stat_group_STAT_DISCARD]
            // SAFETY: By the type invariant, and both groups exist.
            .map(|group| unsafe { sys::bdev_stat_sectors(self.bdev, group) } as u64);
        (features & sys::RUST_BLK_FEAT_IO_STAT != 0).then_some(written.wrapping_add(discarded))
    }

    /// Whether this host's page cache has writes for the device that have not been sent.
    pub fn has_dirty_pages(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { sys::file_is_dirty(self.file.as_ptr()) }
    }

    /// Sends those, and waits for them. Linux does so by itself only at the last close. Sleeps.
    pub fn write_dirty_pages(&self) -> Result {
        // SAFETY: By the type invariant.
        to_result(unsafe { sys::sync_blockdev(self.bdev) })
    }

    /// Reads a one-line `file` of the whole disk's directory in sysfs. Sleeps.
    pub fn disk_attribute<'a>(&self, file: &str, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        // SAFETY: By the type invariant.
        let number = unsafe { sys::disk_devt(self.disk()) };
        let (major, minor) = (number >> sys::MINORBITS, number & sys::MINORMASK);
        let path = CString::try_from_fmt(fmt!("/sys/dev/block/{major}:{minor}/{file}"))?;
        fs::read_attribute(&path, buffer)
    }

    /// Returns a partition's UUID as its table gives it, or nothing.
    pub fn partition_uuid(&self) -> &[u8] {
        // Linux has no accessor for it, and shows it to user space only in the partition's uevent.
        //
        // SAFETY: By the type invariant. The field is null or set before the partition is added,
        // and what it points to is not changed until it is freed with the device.
        let info = unsafe { (*self.bdev).bd_meta_info.as_ref() };
        let uuid = info.and_then(|info| info.uuid.split(|&byte| byte == 0).next());
        uuid.unwrap_or_default()
    }

    #[inline]
    pub(crate) fn logical_block_size(&self) -> u32 {
        // SAFETY: By the type invariant. As in C, limits are read without their lock.
        unsafe { (&raw const (*sys::bdev_limits(self.bdev)).logical_block_size).read_volatile() }
    }

    /// Returns the present limits.
    pub fn limits(&self) -> Limits {
        // SAFETY: By the type invariant. As in C, limits are read without their lock, and each is
        // a plain integer.
        let raw = unsafe { sys::bdev_limits(self.bdev).read_volatile() };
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
            write_cache: self.has_write_cache(),
            fua: raw.features & sys::RUST_BLK_FEAT_FUA != 0,
        }
    }

    /// Adds a link in `parent` to the whole disk's directory in sysfs, like [`Dir::link`].
    pub fn link_from(&self, parent: &Dir, name: &[u8]) -> Result<Link> {
        let owner = base::this_module!(crate);
        // SAFETY: By the type invariant the disk's kobject is live, and it is only linked to.
        let target = unsafe { Dir::borrow(sys::disk_kobj(self.disk()), owner) };
        parent.link(name, &target)
    }
}

/// A device that is open exclusively, for reading. Dropping it lets others in, and sleeps.
pub struct Exclusive {
    device: BlockDevice,
    /// Its address names the holder.
    _holder: KBox<u8>,
}

impl Deref for Exclusive {
    type Target = BlockDevice;

    fn deref(&self) -> &BlockDevice {
        &self.device
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        // The close that follows is deferred, and would keep others out until it has run.
        let file = ARef::into_raw(self.device.file.clone());
        // SAFETY: It is an open block device file, and the call takes the reference just made.
        unsafe { sys::bdev_fput(file.as_ptr().cast()) };
    }
}
