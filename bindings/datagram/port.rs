// SPDX-License-Identifier: GPL-2.0

//! One port of a device: its state, its rate and its events.

use base::{net::Namespace, prelude::*};
use core::ptr;
use kernel::{error::to_result, types::Opaque};
use rdma::{
    raw::{RawId, Storage},
    sys, ProtectionDomain, SocketAddress,
};

/// What has happened to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortEvent {
    /// It carries traffic again.
    Active,
    /// It has lost its link, or its device has failed.
    Down,
    /// Its addresses, partitions, rate or subnet manager have changed. Address handles and
    /// memberships of groups may be stale.
    Changed,
    /// The device is going away, and waits until the port and all that was made from it is dropped.
    Removed,
}

/// Receives the events of a [`Port`].
pub trait PortWatcher: Send + Sync {
    /// Runs in process context, perhaps on several CPUs at once, under locks that opening, querying
    /// and dropping a port take: record the event and wake the owner.
    fn event(&self, event: PortEvent);
}

/// What a port is like now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortStatus {
    /// Whether it carries traffic.
    pub active: bool,
    /// The bytes in the largest datagram.
    pub mtu: usize,
    /// The link's rate.
    pub megabits_per_second: u32,
}

/// The context of both of a port's handlers.
#[repr(C)]
struct Subscriber {
    raw: Opaque<sys::ib_event_handler>,
    /// The port's number, which is set before `raw` is registered.
    number: Atomic<u32>,
    watcher: Arc<dyn PortWatcher>,
}

/// The port that has a local address, with a protection domain for datagrams.
///
/// Every call sleeps, and so does dropping the last reference.
///
/// # Invariants
///
/// `id` is bound to the domain's port, and the subscriber is registered with its device. While the
/// id lives, ib_core keeps its own queue pairs and protection domain on that port.
pub struct Port {
    pub(crate) domain: Arc<ProtectionDomain>,
    // Declared before the subscriber, so that the handler has ended before its context goes.
    id: RawId,
    subscriber: Arc<Subscriber>,
    pub(crate) address: SocketAddress,
    pub(crate) gid: [u8; 16],
    pub(crate) partition_index: u16,
    pub(crate) kind: sys::rdma_ah_attr_type,
}

// SAFETY: Only ib_core touches the registered handler, under its own lock, and any task may
// unregister it. Everything else is `Send` and `Sync`.
unsafe impl Send for Port {}
// SAFETY: As above.
unsafe impl Sync for Port {}

impl Port {
    /// Opens the port that has `address`, whose port number is ignored.
    ///
    /// A wildcard gives `EADDRNOTAVAIL`, and an iWARP device `EOPNOTSUPP`.
    pub fn open(
        namespace: &Namespace,
        address: SocketAddress,
        watcher: Arc<dyn PortWatcher>,
    ) -> Result<Arc<Self>> {
        let subscriber = Subscriber {
            raw: Opaque::zeroed(),
            number: Atomic::new(0),
            watcher,
        };
        let subscriber = Arc::new(subscriber, GFP_KERNEL)?;
        let context = Arc::as_ptr(&subscriber).cast();
        // SAFETY: `id_event` expects a `Subscriber`, which is dropped after the id here and in
        // `Port`.
        let id = unsafe { bound_id(namespace, address, Some(id_event), context) }?;
        // SAFETY: The id is live and has a device.
        let domain = unsafe { ProtectionDomain::new(id.as_raw()) }?;
        let (device, number) = (domain.device(), domain.port());
        // SAFETY: The device is registered and has that port.
        let kind = unsafe { sys::rdma_ah_find_type(device, number) };
        if kind == sys::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_UNDEFINED {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The id is live, and keeps the entry that binding has found until it is destroyed.
        let entry = unsafe { (*id.as_raw()).route.addr.dev_addr.sgid_attr };
        if entry.is_null() {
            return Err(EADDRNOTAVAIL);
        }
        // SAFETY: As above, and an entry's identifier does not change.
        let gid = sys::gid_bytes(unsafe { &(*entry).gid });
        let mut initial = sys::ib_qp_attr {
            qp_state: sys::ib_qp_state_IB_QPS_INIT,
            ..Default::default()
        };
        // SAFETY: The id is live and has a device. The call only fills in the other two.
        to_result(unsafe { sys::rdma_init_qp_attr(id.as_raw(), &mut initial, &mut 0) })?;

        subscriber.number.store(number, Relaxed);
        let raw = subscriber.raw.get();
        // SAFETY: Nothing else uses the handler yet.
        unsafe {
            (*raw).device = device;
            (*raw).handler = Some(device_event);
        }
        // SAFETY: The device is registered. The handler stays in place until `drop` unregisters it.
        unsafe { sys::ib_register_event_handler(raw) };
        // INVARIANT: Established above.
        let this = Self {
            domain,
            id,
            subscriber,
            address: address.with_any_port(),
            gid,
            partition_index: initial.pkey_index,
            kind,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// Asks the driver for the port's state, MTU and rate.
    pub fn status(&self) -> Result<PortStatus> {
        let (device, number) = (self.domain.device(), self.domain.port());
        let mut port = sys::ib_port_attr::default();
        // SAFETY: The device is registered, and the call only fills in `port`.
        to_result(unsafe { sys::ib_query_port(device, number, &mut port) })?;
        let mut speed = sys::ib_port_speed_info::default();
        // SAFETY: The call reads the one and fills in the other.
        to_result(unsafe { sys::ib_port_attr_to_speed_info(&mut port, &mut speed) })?;
        Ok(PortStatus {
            active: port.state == sys::ib_port_state_IB_PORT_ACTIVE,
            mtu: match port.active_mtu {
                code @ sys::ib_mtu_IB_MTU_256..=sys::ib_mtu_IB_MTU_4096 => 128 << code,
                _ => return Err(EINVAL),
            },
            megabits_per_second: u32::try_from(speed.rate)?.saturating_mul(100),
        })
    }

    /// Checks that what was made for this port may be used in `domain`.
    pub(crate) fn check_domain(&self, domain: &ProtectionDomain) -> Result {
        ptr::eq(&*self.domain, domain).then_some(()).ok_or(EXDEV)
    }

    pub(crate) fn is_roce(&self) -> bool {
        self.kind == sys::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_ROCE
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        // SAFETY: The id holds a reference to its namespace, which does not change.
        unsafe { Namespace::from_raw((*self.id.as_raw()).route.addr.dev_addr.net) }
    }

    /// Another id on this port.
    ///
    /// # Safety
    ///
    /// `context` must be what `handler` expects, and outlive the id. `handler` must return 0.
    pub(crate) unsafe fn new_id(
        &self,
        handler: sys::rdma_cm_event_handler,
        context: *const c_void,
    ) -> Result<RawId> {
        // SAFETY: By the caller's promise.
        let id = unsafe { bound_id(self.namespace(), self.address, handler, context) }?;
        // SAFETY: The id is live and has a device.
        unsafe { self.check(id.as_raw()) }?;
        Ok(id)
    }

    /// Checks that the address has not moved to another port since, and taken `id` there.
    ///
    /// # Safety
    ///
    /// `id` must be live and bound to a device.
    pub(crate) unsafe fn check(&self, id: *mut sys::rdma_cm_id) -> Result {
        // SAFETY: By the caller's promise.
        let place = unsafe { ((*id).device, (*id).port_num) };
        match place == (self.domain.device(), self.domain.port()) {
            true => Ok(()),
            false => Err(EXDEV),
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // SAFETY: By the type invariant it is registered. This waits until it no longer runs.
        unsafe { sys::ib_unregister_event_handler(self.subscriber.raw.get()) };
    }
}

/// An id for datagrams, bound to the device that has `address`.
///
/// # Safety
///
/// `context` must be what `handler` expects, and outlive the id. `handler` must return 0.
unsafe fn bound_id(
    namespace: &Namespace,
    address: SocketAddress,
    handler: sys::rdma_cm_event_handler,
    context: *const c_void,
) -> Result<RawId> {
    let kind = sys::ib_qp_type_IB_QPT_UD;
    // SAFETY: By the caller's promise.
    let id = unsafe { RawId::of_kind(kind, namespace, &address, handler, context) }?;
    let mut address = Storage::new(Some(address.with_any_port()));
    // SAFETY: The id is live, and the call copies the address.
    to_result(unsafe { sys::rdma_bind_addr(id.as_raw(), address.as_mut_ptr()) })?;
    // SAFETY: The id is live. A wildcard or loopback address has left it without a device.
    match unsafe { (*id.as_raw()).device }.is_null() {
        true => Err(EADDRNOTAVAIL),
        false => Ok(id),
    }
}

/// # Safety
///
/// Only rdma_cm may call this, for an id whose context is a [`Subscriber`].
unsafe extern "C" fn id_event(id: *mut sys::rdma_cm_id, event: *mut sys::rdma_cm_event) -> c_int {
    // SAFETY: Both are valid during the call, and the context outlives the id.
    let (subscriber, event) = unsafe { (&*(*id).context.cast::<Subscriber>(), (*event).event) };
    subscriber.watcher.event(match event {
        sys::rdma_cm_event_type_RDMA_CM_EVENT_DEVICE_REMOVAL => PortEvent::Removed,
        _ => PortEvent::Changed,
    });
    // Anything else would free the id under its owner.
    0
}

/// # Safety
///
/// Only ib_core may call this, for the handler of a [`Subscriber`].
unsafe extern "C" fn device_event(handler: *mut sys::ib_event_handler, event: *mut sys::ib_event) {
    // SAFETY: The handler is the first field of a subscriber, which lives while it is registered.
    // The event is valid during the call.
    let (subscriber, event) = unsafe { (&*handler.cast::<Subscriber>(), &*event) };
    let of_port = match event.event {
        sys::ib_event_type_IB_EVENT_DEVICE_FATAL => {
            return subscriber.watcher.event(PortEvent::Down);
        }
        sys::ib_event_type_IB_EVENT_DEVICE_SPEED_CHANGE => {
            return subscriber.watcher.event(PortEvent::Changed);
        }
        sys::ib_event_type_IB_EVENT_PORT_ACTIVE => PortEvent::Active,
        sys::ib_event_type_IB_EVENT_PORT_ERR => PortEvent::Down,
        sys::ib_event_type_IB_EVENT_GID_CHANGE
        | sys::ib_event_type_IB_EVENT_LID_CHANGE
        | sys::ib_event_type_IB_EVENT_PKEY_CHANGE
        | sys::ib_event_type_IB_EVENT_SM_CHANGE
        | sys::ib_event_type_IB_EVENT_CLIENT_REREGISTER => PortEvent::Changed,
        _ => return,
    };
    // SAFETY: Each of those events names a port.
    if unsafe { event.element.port_num } == subscriber.number.load(Relaxed) {
        subscriber.watcher.event(of_port);
    }
}
