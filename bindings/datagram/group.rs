// SPDX-License-Identifier: GPL-2.0

//! A port's membership of a multicast group.

use crate::{
    destination::{AddressHandle, Destination, ALL_ATTACHED},
    path::Path,
    port::Port,
    waiter::Waiter,
};
use base::prelude::*;
use core::{net::IpAddr, ptr};
use kernel::error::to_result;
use rdma::{
    raw::{RawId, Storage},
    sys, SocketAddress,
};

/// What a member of a group does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It sends and receives.
    Full,
    /// It only sends, so the fabric need not bring it the group's datagrams.
    SendOnly,
}

/// Gets the way to a group, and its queue key.
type Joining = Waiter<(Path, u32)>;

/// A port's membership of a multicast group. Dropping the last reference leaves it, and sleeps.
///
/// Only sockets that [attach](crate::Socket::attach) to it receive the group's datagrams.
pub struct Group {
    // Destroying the id leaves the group. It is declared before its context.
    _id: RawId,
    _joining: Arc<Joining>,
    destination: Destination,
    pub(crate) gid: [u8; 16],
    pub(crate) lid: u16,
}

impl Group {
    /// Joins the group that has `address`, which must be of the same family as the port's. Sleeps.
    ///
    /// On RoCE v2, Linux has only IPv4 groups, and others give `EOPNOTSUPP`.
    pub fn join(
        port: &Arc<Port>,
        address: IpAddr,
        role: Role,
        timeout_ms: u32,
    ) -> Result<Arc<Self>> {
        if !address.is_multicast() {
            return Err(EINVAL);
        }
        if address.is_ipv4() != matches!(port.address, SocketAddress::Ip(own) if own.is_ipv4()) {
            return Err(EAFNOSUPPORT);
        }
        let joining = Joining::new()?;
        // An id of its own, because one that has a queue pair cannot join.
        //
        // SAFETY: `id_event` expects a `Joining`, which is dropped after the id here and in
        // `Group`.
        let id = unsafe { port.new_id(Some(id_event), Arc::as_ptr(&joining).cast()) }?;
        let mut address = Storage::new(Some(SocketAddress::Ip((address, 0).into())));
        let state = 1
            << match role {
                Role::Full => sys::ib_sa_mc_join_states_FULLMEMBER_JOIN,
                Role::SendOnly => sys::ib_sa_mc_join_states_SENDONLY_FULLMEMBER_JOIN,
            };
        // SAFETY: The id is live, has a device and no queue pair, and the call copies the address.
        to_result(unsafe {
            sys::rdma_join_multicast(id.as_raw(), address.as_mut_ptr(), state, ptr::null_mut())
        })
        .map_err(|error| if error == ENOTSUPP { EOPNOTSUPP } else { error })?;

        let (path, key) = joining.take(timeout_ms.into())?;
        let (gid, lid) = (path.gid(), path.lid());
        let destination = Destination {
            handle: AddressHandle::new(port, path)?,
            queue_pair: ALL_ATTACHED,
            key,
        };
        let this = Self {
            _id: id,
            _joining: joining,
            destination,
            gid,
            lid,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// Reaches every queue pair that is attached to the group and has the group's key.
    pub fn destination(&self) -> &Destination {
        &self.destination
    }
}

/// # Safety
///
/// Only rdma_cm may call this, for an id whose context is a [`Joining`].
unsafe extern "C" fn id_event(id: *mut sys::rdma_cm_id, event: *mut sys::rdma_cm_event) -> c_int {
    // SAFETY: Both are valid during the call, and the context outlives the id.
    let (joining, event) = unsafe { (&*(*id).context.cast::<Joining>(), &*event) };
    match event.event {
        sys::rdma_cm_event_type_RDMA_CM_EVENT_MULTICAST_JOIN => {
            // SAFETY: This event has datagram parameters.
            let joined = unsafe { &event.param.ud };
            // SAFETY: The join has succeeded, and we are its handler.
            joining.offer((unsafe { Path::to_group(&joined.ah_attr) }, joined.qkey));
        }
        sys::rdma_cm_event_type_RDMA_CM_EVENT_DEVICE_REMOVAL => joining.fail(ECONNABORTED),
        _ => joining.fail(ENETUNREACH),
    }
    // Anything else would free the id under its owner.
    0
}
