// SPDX-License-Identifier: GPL-2.0

//! Finding the way to another port, and telling the adapter about it.

use crate::{port::Port, source::Source, waiter::Waiter};
use core::net::Ipv6Addr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};
use rdma::{sys, Id, SocketAddress};

/// How much longer than rdma_cm's own timeout we wait for its verdict.
const GRACE_MS: u64 = 1000;

/// The attributes of an address handle.
///
/// # Invariants
///
/// Their entry in the table of global identifiers is null or a counted reference.
#[derive(Default)]
pub(crate) struct Path(sys::rdma_ah_attr);

// SAFETY: Any task may use and release an entry.
unsafe impl Send for Path {}

impl Path {
    /// Asks the neighbour table, and on InfiniBand the subnet administrator. Sleeps.
    pub(crate) fn to_host(port: &Port, host: SocketAddress, timeout_ms: u32) -> Result<Self> {
        let (waiter, patience) = (Waiter::<()>::new()?, u64::from(timeout_ms) + GRACE_MS);
        let (namespace, from) = (port.namespace(), Some(port.address));
        let id = Id::resolve_address_in(namespace, from, host, None, timeout_ms, waiter.clone())?;
        waiter.take(patience)?;
        let raw = id.bound()?;
        // SAFETY: The id is live and has a device.
        unsafe { port.check(raw) }?;
        id.resolve_route(timeout_ms)?;
        waiter.take(patience)?;

        // SAFETY: The id is live, and its route is resolved and stays as it is.
        let (record, entry) =
            unsafe { ((*raw).route.path_rec, (*raw).route.addr.dev_addr.sgid_attr) };
        let (device, number) = (port.domain.device(), port.domain.port());
        let mut this = Self::default();
        // SAFETY: A route on a port that is not iWARP has a record, which the id keeps along with
        // the entry. The attributes get a reference of their own, and only on success.
        to_result(unsafe {
            sys::ib_init_ah_attr_from_path(device, number, record, &mut this.0, entry)
        })?;
        Ok(this)
    }

    /// Sleeps, on RoCE for up to a second.
    pub(crate) fn back_to(port: &Port, source: &Source) -> Result<Self> {
        let (completion, header) = source.for_reply(&port.gid);
        let (device, number) = (port.domain.device(), port.domain.port());
        let (header, mut this) = ((&raw const header).cast(), Self::default());
        // SAFETY: The device is registered, and the header has the size and alignment that the call
        // reads. The attributes get a reference of their own, and only on success.
        to_result(unsafe {
            sys::ib_init_ah_attr_from_wc(device, number, &completion, header, &mut this.0)
        })?;
        Ok(this)
    }

    /// Within an InfiniBand subnet. RoCE refuses to make a handle of it.
    pub(crate) fn to_lid(port: &Port, lid: u16) -> Self {
        let mut this = Self::default();
        (this.0.type_, this.0.port_num) = (port.kind, port.domain.port());
        // SAFETY: The call only sets a field.
        unsafe { sys::rdma_ah_set_dlid(&mut this.0, lid.into()) };
        this
    }

    /// # Safety
    ///
    /// `joined` must be from the event of a successful join, and that still be in its handler.
    pub(crate) unsafe fn to_group(joined: &sys::rdma_ah_attr) -> Self {
        let mut this = Self::default();
        // SAFETY: The caller vouches for `joined`. The copy gets a reference of its own.
        unsafe { sys::rdma_copy_ah_attr(&mut this.0, joined) };
        if this.0.type_ == sys::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_ROCE {
            // rdma_cm leaves it out.
            let mac = group_mac(this.gid().into());
            sys::set_destination_mac(&mut this.0, mac);
        }
        this
    }

    /// The global identifier that it leads to.
    pub(crate) fn gid(&self) -> [u8; 16] {
        sys::gid_bytes(&self.0.grh.dgid)
    }

    /// The local identifier that it leads to, and 0 on RoCE.
    pub(crate) fn lid(&self) -> u16 {
        // SAFETY: The call only reads fields.
        unsafe { sys::rdma_ah_get_dlid(&self.0) as u16 }
    }

    /// Makes an address handle. Sleeps.
    ///
    /// # Safety
    ///
    /// `pd` must be on the device that the path starts from, and outlive the result.
    pub(crate) unsafe fn into_handle(mut self, pd: *mut sys::ib_pd) -> Result<RawHandle> {
        let sleepable = sys::rdma_create_ah_flags_RDMA_CREATE_AH_SLEEPABLE;
        // SAFETY: By the caller's promise. The handle takes its own reference to the entry.
        from_err_ptr(unsafe { sys::rdma_create_ah(pd, &mut self.0, sleepable) }).map(RawHandle)
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { sys::rdma_destroy_ah_attr(&mut self.0) };
    }
}

/// The Ethernet address of a group, by RFC 1112 for IPv4 and RFC 2464 for IPv6.
fn group_mac(group: Ipv6Addr) -> [u8; 6] {
    let [.., a, b, c, d] = group.octets();
    match group.to_ipv4_mapped() {
        Some(_) => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        None => [0x33, 0x33, a, b, c, d],
    }
}

/// An owned `struct ib_ah`. Each send keeps its handle until it has ended. Dropping it sleeps.
pub(crate) struct RawHandle(*mut sys::ib_ah);

// SAFETY: Verbs objects may be used and destroyed by any task.
unsafe impl Send for RawHandle {}
// SAFETY: Sends only read a handle.
unsafe impl Sync for RawHandle {}

impl RawHandle {
    pub(crate) fn as_raw(&self) -> *mut sys::ib_ah {
        self.0
    }
}

impl Drop for RawHandle {
    fn drop(&mut self) {
        let sleepable = sys::rdma_destroy_ah_flags_RDMA_DESTROY_AH_SLEEPABLE;
        // SAFETY: The handle is ours, its protection domain is live, and no send has it.
        unsafe { sys::rdma_destroy_ah(self.0, sleepable) };
    }
}
