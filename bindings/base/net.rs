// SPDX-License-Identifier: GPL-2.0

//! Network namespaces and interfaces.

use kernel::{sync::rcu, types::Opaque};

use crate::sys;

/// A network namespace.
///
/// # Invariants
///
/// Somebody holds a counted reference to it.
#[repr(transparent)]
pub struct Namespace(Opaque<sys::net>);

impl Namespace {
    /// The initial namespace.
    pub fn initial() -> &'static Self {
        // SAFETY: It holds a reference to itself.
        unsafe { Self::from_raw(&raw mut sys::init_net) }
    }

    /// # Safety
    ///
    /// Somebody must hold a counted reference to `raw` for `'a`.
    pub unsafe fn from_raw<'a>(raw: *mut sys::net) -> &'a Self {
        // SAFETY: The type is transparent, and the caller vouches for the rest.
        unsafe { &*raw.cast() }
    }

    /// The C structure.
    pub fn as_raw(&self) -> *mut sys::net {
        self.0.get()
    }
}

/// Returns the index of the interface called `name` in the initial network namespace.
pub fn interface_index(name: &[u8]) -> Option<u32> {
    let mut terminated = [0u8; sys::IFNAMSIZ as usize];
    if name.len() >= terminated.len() || name.contains(&0) {
        return None;
    }
    terminated[..name.len()].copy_from_slice(name);

    let _rcu = rcu::read_lock();
    // SAFETY: `init_net` lives for ever, the name ends in a NUL, and the RCU read lock is held.
    let device = unsafe { sys::dev_get_by_name_rcu(&raw mut sys::init_net, terminated.as_ptr()) };
    if device.is_null() {
        return None;
    }
    // SAFETY: The RCU read lock keeps the device.
    unsafe { sys::netdev_ifindex(device) }.try_into().ok()
}
