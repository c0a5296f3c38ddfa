// SPDX-License-Identifier: GPL-2.0

//! Directories in `/sys/class`.

use core::ptr;

use kernel::{error::from_err_ptr, prelude::*, sync::Arc};

use super::{
    attr::{self, Attr, Handlers},
    claim::{Claim, RawClass},
    dir::Dir,
    files::{Files, Host},
};
use crate::sys;

/// A device class. It is removed once this and all its devices have been dropped.
pub struct Class {
    raw: Arc<RawClass>,
    owner: &'static ThisModule,
}

impl Class {
    /// Makes `/sys/class/NAME`. `owner` is the module whose code its files run.
    pub fn new(name: &'static CStr, owner: &'static ThisModule) -> Result<Arc<Self>> {
        let raw = RawClass::new(name)?;
        Ok(Arc::new(Self { raw, owner }, GFP_KERNEL)?)
    }

    /// Adds a device without a node. Its `add` uevent is sent once `attrs` exist.
    ///
    /// Fails like [`Dir::child`].
    pub fn device<T: Send + Sync>(
        &self,
        name: &[u8],
        data: Arc<T>,
        attrs: &'static [Attr<T>],
    ) -> Result<Dir> {
        self.add_device(name, attr::bind(data, attrs)?)
    }

    fn add_device(&self, name: &[u8], handlers: Handlers) -> Result<Dir> {
        let files = Files::new(Host::Device, handlers, self.owner)?;
        let claim = Claim::new(&self.raw, name)?;
        let name = claim.name.as_ptr();
        let groups = files.group_list();
        let create = || {
            // SAFETY: The class is live. The format takes one string, which `claim` holds and
            // which is copied. The `Dir` keeps `groups` until it has deleted the device.
            from_err_ptr(unsafe {
                sys::device_create_with_groups(
                    self.raw.as_raw(),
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
