// SPDX-License-Identifier: GPL-2.0

//! Network interfaces.

use kernel::sync::rcu;

use crate::sys;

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
