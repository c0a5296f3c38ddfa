// SPDX-License-Identifier: GPL-2.0

//! A `struct class`, and the names of its devices, each of which keeps it.

use kernel::{
    error::from_err_ptr,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

use super::name::Name;
use crate::sys;

/// # Invariants
///
/// `raw` is from `class_create`.
#[pin_data(PinnedDrop)]
pub(super) struct RawClass {
    raw: *mut sys::class,
    /// The driver core forgets a device before its directory is gone, and answers a duplicate
    /// with a stack trace, so we keep track ourselves.
    #[pin]
    names: Mutex<KVec<Arc<Name>>>,
}

// SAFETY: A class belongs to no task.
unsafe impl Send for RawClass {}
// SAFETY: The driver core locks what it changes in a class.
unsafe impl Sync for RawClass {}

impl RawClass {
    pub(super) fn new(name: &'static CStr) -> Result<Arc<Self>> {
        Name::check(name.to_bytes())?;
        let this = try_pin_init!(Self {
            names <- new_mutex!(KVec::new()),
            // INVARIANT: This comes last, so nothing fails after it.
            // SAFETY: The class keeps `name`, which is static.
            raw: from_err_ptr(unsafe { sys::class_create(name.as_char_ptr()) })?,
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(super) fn as_raw(&self) -> *mut sys::class {
        self.raw
    }
}

#[pinned_drop]
impl PinnedDrop for RawClass {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is from `class_create`, and each device holds a reference to `self`.
        unsafe { sys::class_destroy(self.raw) };
    }
}

/// The sole use of a device name in a class.
pub(super) struct Claim {
    class: Arc<RawClass>,
    pub(super) name: Arc<Name>,
}

impl Claim {
    pub(super) fn new(class: &Arc<RawClass>, name: &[u8]) -> Result<Self> {
        let name = Arc::new(Name::new(name)?, GFP_KERNEL)?;
        let mut names = class.names.lock();
        if names.iter().any(|taken| **taken == *name) {
            return Err(EEXIST);
        }
        crate::thread::without_io(|| names.push(name.clone(), GFP_KERNEL))?;
        Ok(Self {
            class: class.clone(),
            name,
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut names = self.class.names.lock();
        names.retain(|taken| !Arc::ptr_eq(taken, &self.name));
    }
}
