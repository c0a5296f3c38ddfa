// SPDX-License-Identifier: GPL-2.0

//! Path look-ups from the initial root, which kernel threads do not have as their own.

use kernel::{error::from_err_ptr, prelude::*};

use crate::sys;

/// Runs `f` with the initial root and working directory.
pub(crate) fn from_initial_root<R>(f: impl FnOnce() -> R) -> R {
    // SAFETY: This changes only the current task, and is undone below.
    let old = unsafe { sys::override_init_fs() };
    let result = f();
    // SAFETY: `old` is what this task had.
    unsafe { sys::revert_init_fs(old) };
    result
}

/// Reads a one-line file of sysfs or procfs, and returns its text without outer white space.
///
/// This is for facts that the kernel gives to user space but not to modules. Sleeps.
pub fn read_attribute<'a>(path: &CStr, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
    let file = from_err_ptr(from_initial_root(|| {
        // SAFETY: `path` is a C string.
        unsafe { sys::filp_open(path.as_char_ptr(), sys::O_RDONLY as c_int, 0) }
    }))?;
    // SAFETY: `file` is open, and `buffer` is writable for the length given.
    let len = unsafe { sys::kernel_read(file, buffer.as_mut_ptr().cast(), buffer.len(), &mut 0) };
    // SAFETY: This gives up the reference from `filp_open`.
    unsafe { sys::fput(file) };
    let len = usize::try_from(len).map_err(|_| EIO)?;
    Ok(buffer.get(..len).ok_or(EIO)?.trim_ascii())
}
