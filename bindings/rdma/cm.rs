// SPDX-License-Identifier: GPL-2.0

//! Connection manager ids and their events.

use crate::{address::Storage, sys, ProtectionDomain, SocketAddress};
use base::{net::Namespace, prelude::*};
use core::{ptr, slice};
use kernel::error::{from_err_ptr, to_result};

/// What the connection manager reports about one connection.
#[derive(Debug)]
pub enum Event<'a> {
    /// [`Id::resolve_address`] has succeeded.
    AddressResolved,
    /// [`Id::resolve_route`] has succeeded.
    RouteResolved,
    /// One of the two has failed.
    Unresolved(&'static str),
    /// The connection is up. The active side gets the peer's private data.
    Established(&'a [u8]),
    /// The peer has refused the connection. The text is the connection manager's, for logs.
    Rejected(Rejection<'a>, &'static str),
    /// The peer has closed the connection, or has confirmed that we did.
    Disconnected,
    /// The device is going away, and waits for the id and its [`ProtectionDomain`] to be dropped.
    DeviceRemoved,
    /// Anything else that makes the connection useless.
    Failed(&'static str),
}

/// Why a peer has refused a connection.
#[derive(Clone, Copy, Debug)]
pub enum Rejection<'a> {
    /// Its application has, with this private data.
    Application(&'a [u8]),
    /// Its connection manager still remembers a connection that had our queue pair's number.
    Stale,
    /// Its connection manager has another reason, such as that nobody listens.
    Other,
}

/// Receives the events of an [`Id`].
pub trait Watcher: Send + Sync {
    /// Runs in process context, one call at a time per id. Dropping that id here would deadlock:
    /// record the event and wake the owner.
    fn event(&self, event: Event<'_>);
}

/// What an id's `context` points to.
pub(crate) struct Context {
    watcher: Arc<dyn Watcher>,
    /// The id has a device and addresses, which stay until it is destroyed.
    bound: Atomic<bool>,
}

impl Context {
    pub(crate) fn new(watcher: Arc<dyn Watcher>, bound: bool) -> Result<Arc<Self>> {
        let bound = Atomic::new(bound);
        Ok(Arc::new(Self { watcher, bound }, GFP_KERNEL)?)
    }
}

/// An owned `struct rdma_cm_id`. Dropping it sleeps until its handler has ended.
pub struct RawId(pub(crate) *mut sys::rdma_cm_id);

// SAFETY: rdma_cm's calls work from any task, and lock the id themselves.
unsafe impl Send for RawId {}
// SAFETY: As above.
unsafe impl Sync for RawId {}

impl RawId {
    /// An id for a reliable connection.
    ///
    /// # Safety
    ///
    /// `context` must be what `handler` expects, and outlive the id.
    pub(crate) unsafe fn new(
        namespace: &Namespace,
        family: &SocketAddress,
        handler: sys::rdma_cm_event_handler,
        context: *const c_void,
    ) -> Result<Self> {
        let kind = sys::ib_qp_type_IB_QPT_RC;
        // SAFETY: By the caller's promise.
        unsafe { Self::of_kind(kind, namespace, family, handler, context) }
    }

    /// The C structure.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.0
    }

    /// An id for that `kind` of queue pair.
    ///
    /// # Safety
    ///
    /// `context` must be what `handler` expects, and outlive the id. `handler` must return 0 for
    /// this id's events, since anything else frees it.
    pub unsafe fn of_kind(
        kind: sys::ib_qp_type,
        namespace: &Namespace,
        family: &SocketAddress,
        handler: sys::rdma_cm_event_handler,
        context: *const c_void,
    ) -> Result<Self> {
        // SAFETY: The id takes a reference to the live namespace, the name is static, and the
        // caller vouches for the rest.
        let id = unsafe {
            sys::__rdma_create_kernel_id(
                namespace.as_raw(),
                handler,
                context.cast_mut(),
                family.port_space(kind),
                kind,
                c"rdma_rust_verbs".as_char_ptr(),
            )
        };
        from_err_ptr(id).map(Self)
    }
}

impl Drop for RawId {
    fn drop(&mut self) {
        // SAFETY: The id is ours, and no handler of ours frees an id that has an owner.
        unsafe { sys::rdma_destroy_id(self.0) };
    }
}

/// One end of a connection that is being set up.
///
/// All of its calls sleep, and so does dropping it.
pub struct Id {
    // Declared first, so that the handler has ended before its context goes.
    raw: RawId,
    context: Arc<Context>,
}

impl Id {
    /// Starts to find the device that leads to `destination`, in the initial network namespace.
    pub fn resolve_address(
        source: Option<SocketAddress>,
        destination: SocketAddress,
        type_of_service: Option<u8>,
        timeout_ms: u32,
        watcher: Arc<dyn Watcher>,
    ) -> Result<Self> {
        let (namespace, tos) = (Namespace::initial(), type_of_service);
        Self::resolve_address_in(namespace, source, destination, tos, timeout_ms, watcher)
    }

    /// Like [`Id::resolve_address`], in any `namespace`.
    pub fn resolve_address_in(
        namespace: &Namespace,
        source: Option<SocketAddress>,
        destination: SocketAddress,
        type_of_service: Option<u8>,
        timeout_ms: u32,
        watcher: Arc<dyn Watcher>,
    ) -> Result<Self> {
        let context = Context::new(watcher, false)?;
        let pointer = Arc::as_ptr(&context).cast();
        // SAFETY: `handle` expects a `Context`, and `Id` drops it after the id.
        let raw = unsafe { RawId::new(namespace, &destination, Some(handle), pointer) }?;
        let id = Self { raw, context };

        // SAFETY: The id is live.
        to_result(unsafe { sys::rdma_set_reuseaddr(id.as_raw(), 1) })?;
        if let Some(tos) = type_of_service {
            // SAFETY: The id is live.
            unsafe { sys::rdma_set_service_type(id.as_raw(), tos.into()) };
        }
        let (mut from, mut to) = (Storage::new(source), Storage::new(Some(destination)));
        // SAFETY: The id is live, and the call copies both addresses.
        to_result(unsafe {
            sys::rdma_resolve_addr(
                id.as_raw(),
                from.as_mut_ptr(),
                to.as_mut_ptr(),
                timeout_ms as usize,
            )
        })?;
        Ok(id)
    }

    /// Takes over the id of a connection request.
    ///
    /// # Safety
    ///
    /// The caller must be that request's handler, and must return 0.
    pub(crate) unsafe fn adopt(id: *mut sys::rdma_cm_id, context: Arc<Context>) -> Self {
        // SAFETY: The id is live, and its next event waits for the handler's lock, which we hold.
        unsafe {
            (*id).context = Arc::as_ptr(&context).cast_mut().cast();
            (*id).event_handler = Some(handle);
        }
        let raw = RawId(id);
        Self { raw, context }
    }

    /// Starts to find the route. Follows [`Event::AddressResolved`].
    pub fn resolve_route(&self, timeout_ms: u32) -> Result {
        // SAFETY: The id is live and has a device.
        to_result(unsafe { sys::rdma_resolve_route(self.bound()?, timeout_ms as usize) })
    }

    /// A new protection domain on the id's device.
    ///
    /// An adapter that cannot do all that a connection offers gives the errno of an
    /// [`Unfit`](crate::Unfit).
    pub fn new_domain(&self) -> Result<Arc<ProtectionDomain>> {
        let domain = self.new_domain_without_immediates()?;
        domain.adapter.check_all()?;
        Ok(domain)
    }

    /// The same for connections that carry no immediate data, and so also work over iWARP.
    pub fn new_domain_without_immediates(&self) -> Result<Arc<ProtectionDomain>> {
        // SAFETY: The id is live and has a device.
        let domain = unsafe { ProtectionDomain::new(self.bound()?) }?;
        domain.adapter.check_keys()?;
        Ok(domain)
    }

    /// The local and the remote address.
    pub fn ends(&self) -> Result<(SocketAddress, SocketAddress)> {
        // SAFETY: The id is live and has a device.
        unsafe { SocketAddress::ends_of(self.bound()?) }
    }

    pub(crate) fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.raw.0
    }

    /// The id, provided that it has a device.
    pub fn bound(&self) -> Result<*mut sys::rdma_cm_id> {
        match self.context.bound.load(Acquire) {
            true => Ok(self.as_raw()),
            false => Err(ENOTCONN),
        }
    }
}

/// # Safety
///
/// `event` must be of a kind that has connection parameters, and still be in its handler.
pub(crate) unsafe fn private_data(event: &sys::rdma_cm_event) -> &[u8] {
    // SAFETY: The caller vouches for the union's member.
    let conn = unsafe { &event.param.conn };
    if conn.private_data.is_null() {
        return &[];
    }
    // SAFETY: The message was received whole and is kept until the handler returns.
    unsafe { slice::from_raw_parts(conn.private_data.cast(), conn.private_data_len.into()) }
}

/// # Safety
///
/// Only rdma_cm may call this, for an id whose context is a [`Context`].
unsafe extern "C" fn handle(id: *mut sys::rdma_cm_id, raw: *mut sys::rdma_cm_event) -> c_int {
    // SAFETY: Both are valid during the call, and the context outlives the id.
    let (context, event) = unsafe { (&*(*id).context.cast::<Context>(), &*raw) };
    // SAFETY: The function takes any number, and returns a string literal.
    let name = unsafe { crate::message(sys::rdma_event_msg(event.event)) };
    let event = match event.event {
        sys::rdma_cm_event_type_RDMA_CM_EVENT_ADDR_RESOLVED => {
            context.bound.store(true, Release);
            Event::AddressResolved
        }
        sys::rdma_cm_event_type_RDMA_CM_EVENT_ROUTE_RESOLVED => Event::RouteResolved,
        sys::rdma_cm_event_type_RDMA_CM_EVENT_ADDR_ERROR
        | sys::rdma_cm_event_type_RDMA_CM_EVENT_ROUTE_ERROR => Event::Unresolved(name),
        sys::rdma_cm_event_type_RDMA_CM_EVENT_ESTABLISHED => {
            // SAFETY: On a reliable connection this event has connection parameters.
            Event::Established(unsafe { private_data(event) })
        }
        sys::rdma_cm_event_type_RDMA_CM_EVENT_REJECTED => {
            let mut len = 0;
            // SAFETY: This is the rejection of `id`, which has a device since it tried to connect.
            let data = unsafe { sys::rdma_consumer_reject_data(id, raw, ptr::from_mut(&mut len)) };
            let rejection = if !data.is_null() {
                // SAFETY: This event has connection parameters.
                Rejection::Application(unsafe { private_data(event) })
            } else if event.status == sys::ib_cm_rej_reason_IB_CM_REJ_STALE_CONN as c_int {
                // iWARP's reasons are negative errnos, so none is mistaken for this.
                Rejection::Stale
            } else {
                Rejection::Other
            };
            // SAFETY: The id has a device, as above. The function returns a string literal.
            let reason = unsafe { crate::message(sys::rdma_reject_msg(id, event.status)) };
            Event::Rejected(rejection, reason)
        }
        sys::rdma_cm_event_type_RDMA_CM_EVENT_DISCONNECTED
        | sys::rdma_cm_event_type_RDMA_CM_EVENT_TIMEWAIT_EXIT => Event::Disconnected,
        sys::rdma_cm_event_type_RDMA_CM_EVENT_DEVICE_REMOVAL => Event::DeviceRemoved,
        _ => Event::Failed(name),
    };
    context.watcher.event(event);
    // Anything else would free the id under its owner.
    0
}
