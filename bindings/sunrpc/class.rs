// SPDX-License-Identifier: GPL-2.0

//! Registering a kind of transport, and making each one.

use crate::{
    address,
    operations::Operations,
    own::{Block, Own},
    sys,
    xprt::{Xprt, HZ},
    Transport,
};
use base::net::Namespace;
use core::{mem::offset_of, ptr};
use kernel::{
    error::to_result,
    prelude::*,
    sync::atomic::{Acquire, Atomic, Release},
    types::Opaque,
    ModuleMetadata,
};

/// For RPCs whose client names no timeout.
static TIMEOUT: sys::rpc_timeout = sys::rpc_timeout {
    to_initval: 60 * HZ,
    to_maxval: 60 * HZ,
    to_increment: 0,
    to_retries: 0,
    to_exponential: 0,
};
const IDLE_CLOSE: usize = 300 * HZ;

/// The class that is registered. `setup` is not told which class it was called for, so this module
/// serves one at a time.
static CLASS: Atomic<*mut sys::xprt_class> = Atomic::new(ptr::null_mut());

#[repr(C)]
struct Class {
    class: sys::xprt_class,
    netids: [*const c_char; 3],
}

static_assert!(offset_of!(Class, netids) == offset_of!(sys::xprt_class, netid));

/// Makes SUNRPC use a kind of [`Transport`], until the module that owns this is unloaded.
///
/// Each transport holds a reference to that module.
pub struct Registration(*mut Opaque<Class>);

// SAFETY: Any task may unregister the class.
unsafe impl Send for Registration {}
// SAFETY: A shared reference gives no access to anything.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers `T` for `module`, whose type is `M`, under that module's name.
    ///
    /// `EEXIST` means that its number is taken, and `EBUSY` that another registration exists.
    pub fn new<M: ModuleMetadata, T: Transport>(module: &'static ThisModule) -> Result<Self> {
        let mut class = sys::xprt_class {
            ident: T::IDENT,
            setup: Some(setup::<T>),
            owner: module.as_ptr(),
            ..Default::default()
        };
        let room = class.name.len() - 1;
        for (to, from) in class.name[..room].iter_mut().zip(M::NAME.to_bytes()) {
            *to = *from;
        }
        let netids = [T::NETIDS[0], T::NETIDS[1], c""].map(CStr::as_char_ptr);
        let class = KBox::new(Opaque::new(Class { class, netids }), GFP_KERNEL)?;
        let raw = class.get().cast();
        (CLASS.cmpxchg(ptr::null_mut(), raw, Release)).map_err(|_| EBUSY)?;
        // SAFETY: The class is complete, and `drop` unregisters it before it is freed.
        to_result(unsafe { sys::xprt_register_transport(raw) })
            .inspect_err(|_| CLASS.store(ptr::null_mut(), Release))?;
        Ok(Self(KBox::into_raw(class)))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `new` has registered it.
        unsafe { sys::xprt_unregister_transport(self.0.cast()) };
        // SAFETY: The class is ours.
        let owner = unsafe { (*self.0.cast::<sys::xprt_class>()).owner };
        // SAFETY: It is null, or the module that is running this.
        if !unsafe { sys::rpc_owner_is_leaving(owner) } {
            // Transports may exist or be in the making, and they refer to the class.
            return;
        }
        CLASS.store(ptr::null_mut(), Release);
        // SAFETY: It is a leaked box. Nobody holds the module, so no transport is left.
        drop(unsafe { KBox::from_raw(self.0) });
        // `destroy` drops its module reference a few instructions before it leaves the module.
        base::thread::wait_for_preempted();
    }
}

/// # Safety
///
/// Only SUNRPC may call this, for the registered class.
unsafe extern "C" fn setup<T: Transport>(arguments: *mut sys::xprt_create) -> *mut sys::rpc_xprt {
    // SAFETY: By the caller's promise; the arguments are valid during the call.
    unsafe { make::<T>(&*arguments) }.unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// As for `setup`.
unsafe fn make<T: Transport>(arguments: &sys::xprt_create) -> Result<*mut sys::rpc_xprt> {
    // SAFETY: SUNRPC's caller holds the namespace.
    let namespace = unsafe { Namespace::from_raw(arguments.net) };
    let xprt = Xprt::new(namespace, size_of::<Block<T>>(), T::slots())?;
    let (raw, class) = (xprt.raw, CLASS.load(Acquire));
    // SAFETY: The transport is new.
    unsafe { address::set(raw, arguments, T::NETIDS) }?;
    // SAFETY: As above.
    if unsafe { address::get(raw) }?.port() != 0 {
        // SAFETY: As above.
        unsafe { sys::xprt_set_bound(raw) };
    }
    {
        // SAFETY: Nobody else sees it yet.
        let raw = unsafe { &mut *raw };
        (raw.ops, raw.xprt_class, raw.timeout) = (Operations::<T>::TABLE, class, &TIMEOUT);
        // The server's port is asked for over TCP.
        raw.prot = sys::RUST_IPPROTO_TCP;
        raw.max_payload = T::MAX_PAYLOAD;
        raw.bind_timeout = TIMEOUT.to_initval;
        raw.connect_timeout = TIMEOUT.to_initval;
        raw.max_reconnect_timeout = TIMEOUT.to_maxval;
        raw.idle_timeout = IDLE_CLOSE;
    }

    let transport = T::new(xprt.clone())?;
    let own = KBox::into_raw(KBox::new(Own { transport, xprt }, GFP_KERNEL)?);
    // SAFETY: The block was allocated with this size, and only we know of the field.
    unsafe { (*raw.cast::<Block<T>>()).own = own };
    // SAFETY: SUNRPC holds the class's module during the set-up.
    unsafe { sys::__module_get((*class).owner) };
    Ok(raw)
}
