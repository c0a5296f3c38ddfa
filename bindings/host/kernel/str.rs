// SPDX-License-Identifier: GPL-2.0

//! C strings.

use crate::{alloc, error::code::EINVAL, error::Result};
use core::{ffi::CStr, fmt, ops::Deref};

pub struct CString(std::ffi::CString);

impl CString {
    pub fn try_from_fmt(text: fmt::Arguments<'_>) -> Result<Self> {
        alloc::attempt()?;
        let text = std::ffi::CString::new(text.to_string());
        text.map(Self).map_err(|_| EINVAL)
    }
}

impl Deref for CString {
    type Target = CStr;

    fn deref(&self) -> &CStr {
        &self.0
    }
}

pub trait CStrExt {
    /// # Safety
    ///
    /// As for [`CStr::from_ptr`].
    unsafe fn from_char_ptr<'a>(text: *const u8) -> &'a Self;

    fn as_char_ptr(&self) -> *const u8;
}

impl CStrExt for CStr {
    unsafe fn from_char_ptr<'a>(text: *const u8) -> &'a Self {
        // SAFETY: The caller has the same duties.
        unsafe { Self::from_ptr(text.cast()) }
    }

    fn as_char_ptr(&self) -> *const u8 {
        self.as_ptr().cast()
    }
}
