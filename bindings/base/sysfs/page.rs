// SPDX-License-Identifier: GPL-2.0

//! The output of a file.

use core::fmt;

use kernel::{page::PAGE_SIZE, prelude::*};

/// What a file reads as. `write!` and `writeln!` append to it and return the kernel's [`Result`].
///
/// It holds one byte less than a page; more gives `EFBIG`.
pub struct Page<'a> {
    buffer: &'a mut [u8],
    written: usize,
}

impl Page<'_> {
    /// # Safety
    ///
    /// `buffer` must be an initialised page that nothing else uses while the result lives.
    pub(crate) unsafe fn from_raw(buffer: *mut c_char) -> Self {
        Self {
            // SAFETY: By this function's requirements.
            buffer: unsafe { core::slice::from_raw_parts_mut(buffer, PAGE_SIZE - 1) },
            written: 0,
        }
    }

    pub(crate) fn written(&self) -> usize {
        self.written
    }

    /// Appends `bytes`, or nothing if they do not fit.
    pub fn put(&mut self, bytes: &[u8]) -> Result {
        let free = &mut self.buffer[self.written..];
        free.get_mut(..bytes.len())
            .ok_or(EFBIG)?
            .copy_from_slice(bytes);
        self.written += bytes.len();
        Ok(())
    }

    /// Appends formatted text. This is what `write!` calls.
    pub fn write_fmt(&mut self, args: fmt::Arguments<'_>) -> Result {
        fmt::write(self, args).map_err(|_| EFBIG)
    }
}

impl fmt::Write for Page<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.put(text.as_bytes()).map_err(|_| fmt::Error)
    }
}
