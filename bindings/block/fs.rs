// SPDX-License-Identifier: GPL-2.0

//! Files, looked up from the initial root, which kernel threads may not have as their own.
//!
//! Everything here sleeps.

use core::ptr::NonNull;

use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::aref::ARef,
};

use crate::sys;

/// Runs `f` with the initial root and working directory.
///
/// # Safety
///
/// It may run in another task while this one waits, and must not mind that.
pub(crate) unsafe fn from_initial_root<R>(f: impl FnOnce() -> Result<R>) -> Result<R> {
    type Job<'a> = &'a mut dyn FnMut();

    /// # Safety
    ///
    /// `job` must point to a `Job` that nobody else uses.
    unsafe extern "C" fn call(job: *mut c_void) -> c_long {
        // SAFETY: The caller says so.
        unsafe { (*job.cast::<Job<'_>>())() };
        0
    }

    let (mut f, mut result) = (Some(f), None);
    let mut job: Job<'_> = &mut || result = f.take().map(|f| f());
    // SAFETY: This calls `call` once with `job`, and returns when that has.
    unsafe { sys::from_initial_root(Some(call), (&raw mut job).cast()) };
    result.ok_or(EIO)?
}

/// What a file is opened for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// [`File::read_at`].
    Read,
    /// [`File::write_at`], on a file that exists.
    Write,
    /// The same, on a new file that only its owner may use.
    Create,
}

/// What tells a file from another that has had its name.
#[derive(Clone, Copy)]
pub struct Status {
    /// Whether it is the node of a block device.
    pub is_block_device: bool,
    /// Its inode number.
    pub inode: u64,
    /// When it was made, in seconds and nanoseconds, if its filesystem keeps that.
    pub birth: Option<(i64, i64)>,
}

impl Status {
    /// Looks `path` up, through symbolic links.
    pub fn of(path: &CStr) -> Result<Self> {
        let (mut found, mut stat) = (sys::path::default(), sys::kstat::default());
        let (path, flags) = (path.as_char_ptr(), sys::RUST_LOOKUP_FOLLOW);
        // SAFETY: `path` is a C string, and `found` is writable. Any task may look a path up.
        unsafe { from_initial_root(|| to_result(sys::kern_path(path, flags, &mut found))) }?;
        let wanted = sys::STATX_TYPE | sys::STATX_INO | sys::STATX_BTIME;
        // SAFETY: `found` holds its references, and `stat` is writable.
        let result = unsafe { sys::vfs_getattr(&found, &mut stat, wanted, 0) };
        // SAFETY: This gives up the references from `kern_path`.
        unsafe { sys::path_put(&found) };
        to_result(result)?;
        Ok(Self {
            is_block_device: u32::from(stat.mode) & sys::S_IFMT == sys::S_IFBLK,
            inode: stat.ino,
            birth: (stat.result_mask & sys::STATX_BTIME != 0)
                .then_some((stat.btime.tv_sec, stat.btime.tv_nsec as i64)),
        })
    }
}

/// An open file.
///
/// # Invariants
///
/// `raw` is writable if `writable` says so, and readable otherwise.
pub struct File {
    raw: ARef<kernel::fs::File>,
    writable: bool,
}

impl File {
    /// Opens `path`, through symbolic links.
    pub fn open(path: &CStr, purpose: Purpose) -> Result<Self> {
        let flags = match purpose {
            Purpose::Read => sys::O_RDONLY,
            Purpose::Write => sys::O_WRONLY,
            Purpose::Create => sys::O_WRONLY | sys::O_CREAT | sys::O_EXCL,
        };
        // SAFETY: `path` is a C string. A file belongs to no task.
        let raw = unsafe {
            from_initial_root(|| {
                from_err_ptr(sys::filp_open(path.as_char_ptr(), flags as c_int, 0o600))
            })
        };
        let raw = NonNull::new(raw?).ok_or(EIO)?.cast();
        // INVARIANT: The open succeeded.
        Ok(Self {
            // SAFETY: The type is a transparent `struct file`. The reference is ours, and the file
            // has no descriptor.
            raw: unsafe { ARef::from_raw(raw) },
            writable: flags != sys::O_RDONLY,
        })
    }

    /// Reads from `offset`, and returns what came.
    pub fn read_at<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        if self.writable {
            return Err(EBADF);
        }
        let (to, mut offset) = (buffer.as_mut_ptr().cast(), i64::try_from(offset)?);
        // SAFETY: The file is open for reading, and `buffer` is writable for the length given.
        let len = unsafe { sys::kernel_read(self.raw.as_ptr(), to, buffer.len(), &mut offset) };
        buffer.get(..length(len)?).ok_or(EIO)
    }

    /// Writes all of `bytes` at `offset`.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result {
        if !self.writable {
            return Err(EBADF);
        }
        let (from, mut offset) = (bytes.as_ptr().cast(), i64::try_from(offset)?);
        // SAFETY: The file is open for writing, and `bytes` is readable for the length given.
        let len = unsafe { sys::kernel_write(self.raw.as_ptr(), from, bytes.len(), &mut offset) };
        (length(len)? == bytes.len()).then_some(()).ok_or(ENOSPC)
    }

    /// Makes what was written durable.
    pub fn sync(&self) -> Result {
        // SAFETY: The file is open.
        to_result(unsafe { sys::vfs_fsync(self.raw.as_ptr(), 0) })
    }
}

fn length(result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| Error::from_errno(result as c_int))
}

/// Reads a one-line file, and returns its text without outer white space.
///
/// A module should not read sysfs or procfs, but Linux exports no other way to these facts. The
/// boot id is private to `random.c`, and the names of loop, md, dm, bcache, MMC and virtio disks to
/// their drivers. `get_unique_id` covers only SCSI and NVMe, and has other bytes than `wwid`, under
/// which records are stored.
pub fn read_attribute<'a>(path: &CStr, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
    let file = File::open(path, Purpose::Read)?;
    Ok(file.read_at(0, buffer)?.trim_ascii())
}
