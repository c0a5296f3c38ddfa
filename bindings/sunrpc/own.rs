// SPDX-License-Identifier: GPL-2.0

//! Our half of a transport: how SUNRPC's half leads to it, and its end.

use crate::{sys, xprt::Xprt, Transport};
use kernel::{prelude::*, sync::Arc};

/// What `xprt_alloc` allocates.
#[repr(C)]
pub(crate) struct Block<T> {
    xprt: sys::rpc_xprt,
    /// A leaked box, from the end of `setup` until `destroy`.
    pub(crate) own: *mut Own<T>,
}

pub(crate) struct Own<T> {
    pub(crate) transport: T,
    pub(crate) xprt: Arc<Xprt>,
}

impl<T> Own<T> {
    /// # Safety
    ///
    /// `xprt` must be from `setup::<T>`, and not be destroyed during `'a`.
    #[inline]
    pub(crate) unsafe fn of<'a>(xprt: *mut sys::rpc_xprt) -> &'a Self {
        // SAFETY: By the caller's promise.
        unsafe { &*(*xprt.cast::<Block<T>>()).own }
    }
}

/// # Safety
///
/// Only SUNRPC may call this, as the `destroy` of a transport from `setup::<T>`.
pub(crate) unsafe extern "C" fn destroy<T: Transport>(xprt: *mut sys::rpc_xprt) {
    // SAFETY: The transport is live, and its reference to the module keeps the class.
    let (own, owner) = unsafe { ((*xprt.cast::<Block<T>>()).own, (*(*xprt).xprt_class).owner) };
    // SAFETY: It is a leaked box, and no other operation runs now or later.
    drop(unsafe { KBox::from_raw(own) });
    // SAFETY: This is the reference that `setup` took.
    unsafe { sys::module_put(owner) };
}
