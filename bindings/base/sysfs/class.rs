// SPDX-License-Identifier: GPL-2.0

//! Directories in `/sys/class`.

use core::ptr::{self, NonNull};

use kernel::{
    error::from_err_ptr,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

use super::{
    attr::{self, Handlers},
    files::{Files, Host},
    name::Name,
    Attr, Dir,
};
use crate::sys;

/// A device class. It is removed once this and all its devices have been dropped.
///
/// # Invariants
///
/// `raw` is from `class_create`.
#[pin_data(PinnedDrop)]
pub struct Class {
    raw: NonNull<sys::class>,
    owner: &'static ThisModule,
    /// The driver core forgets a device before its directory is gone, and answers a duplicate
    /// with a stack trace, so we keep track ourselves.
    #[pin]
    names: Mutex<KVec<Arc<Name>>>,
}

// SAFETY: A class belongs to no task.
unsafe impl Send for Class {}
// SAFETY: The driver core locks what it changes in a class.
unsafe impl Sync for Class {}

impl Class {
    /// Makes `/sys/class/NAME`. `owner` is the module whose code its files run.
    pub fn new(name: &'static CStr, owner: &'static ThisModule) -> Result<Arc<Self>> {
        Name::check(name.to_bytes())?;
        Arc::pin_init(
            try_pin_init!(Self {
                owner,
                names <- new_mutex!(KVec::new()),
                // INVARIANT: This comes last, so nothing fails after it.
                // SAFETY: The class keeps `name`, which is static.
                raw: NonNull::new(from_err_ptr(unsafe { sys::class_create(name.as_char_ptr()) })?)
                    .ok_or(ENOMEM)?,
            }),
            GFP_KERNEL,
        )
    }

    /// Adds a device without a node. Its `add` uevent is sent once `attrs` exist.
    ///
    /// Fails like [`Dir::child`].
    pub fn device<T: Send + Sync>(
        self: &Arc<Self>,
        name: &[u8],
        data: Arc<T>,
        attrs: &'static [Attr<T>],
    ) -> Result<Dir> {
        self.add_device(name, attr::bind(data, attrs)?)
    }

    fn add_device(self: &Arc<Self>, name: &[u8], handlers: Handlers) -> Result<Dir> {
        let files = Files::new(Host::Device, handlers, self.owner)?;
        let claim = Claim::new(self, name)?;
        let name = claim.name.as_ptr();
        let groups = files.group_list();
        let create = || {
            // SAFETY: The class is live. The format takes one string, which `claim` holds and
            // which is copied. The `Dir` keeps `groups` until it has deleted the device.
            from_err_ptr(unsafe {
                sys::device_create_with_groups(
                    self.raw.as_ptr(),
                    ptr::null_mut(),
                    0,
                    ptr::null_mut(),
                    groups,
                    c"%s".as_char_ptr(),
                    name,
                )
            })
        };
        // SAFETY: `create` returns a new device with these files.
        unsafe { Dir::for_device(create, files, claim, self.owner) }
    }
}

#[pinned_drop]
impl PinnedDrop for Class {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is from `class_create`, and each device holds a reference to `self`.
        unsafe { sys::class_destroy(self.raw.as_ptr()) };
    }
}

/// The sole use of a device name in a class.
pub(super) struct Claim {
    class: Arc<Class>,
    name: Arc<Name>,
}

impl Claim {
    fn new(class: &Arc<Class>, name: &[u8]) -> Result<Self> {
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
