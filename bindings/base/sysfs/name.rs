// SPDX-License-Identifier: GPL-2.0

//! Names of directory entries.

use crate::prelude::*;

/// Leaves room for the rest of a path.
const MAX_LEN: usize = 1024;

/// A name that sysfs stores unchanged and that a path can reach.
///
/// # Invariants
///
/// The last byte is a NUL.
#[derive(PartialEq)]
pub(super) struct Name(KVec<u8>);

impl Name {
    pub(super) fn new(name: &[u8]) -> Result<Self> {
        Self::check(name)?;
        let mut bytes = KVec::with_capacity(name.len() + 1, GFP_KERNEL)?;
        bytes.extend_from_slice(name, GFP_KERNEL)?;
        bytes.push(0, GFP_KERNEL)?;
        // INVARIANT: It was just pushed.
        Ok(Self(bytes))
    }

    pub(super) fn check(name: &[u8]) -> Result {
        if matches!(name, b"" | b"." | b"..") || name.iter().any(|byte| matches!(byte, 0 | b'/')) {
            return Err(EINVAL);
        }
        if name.len() > MAX_LEN {
            return Err(ENAMETOOLONG);
        }
        Ok(())
    }

    pub(super) fn as_ptr(&self) -> *const c_char {
        self.0.as_ptr()
    }
}
