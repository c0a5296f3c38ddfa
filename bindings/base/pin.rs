// SPDX-License-Identifier: GPL-2.0

//! Keeping a module loaded.

use kernel::prelude::*;

use crate::sys;

/// Makes the removal of a module fail for as long as it exists.
///
/// Whoever drops it in that module's own code must be somebody for whom its exit waits.
///
/// # Invariants
///
/// It owns a reference on the module.
pub struct ModulePin(&'static ThisModule);

impl ModulePin {
    /// Pins `module`, unless that is being removed.
    pub fn new(module: &'static ThisModule) -> Option<Self> {
        // SAFETY: A `ThisModule` is valid for as long as its module's code can run.
        let got = unsafe { sys::owner_get(module.as_ptr().cast()) };
        // INVARIANT: The reference was just taken.
        got.then(|| Self(module))
    }
}

impl Drop for ModulePin {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { sys::owner_put(self.0.as_ptr().cast()) };
    }
}
