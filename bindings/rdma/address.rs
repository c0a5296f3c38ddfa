// SPDX-License-Identifier: GPL-2.0

//! Socket addresses as the connection manager takes them.

use crate::sys;
use base::prelude::*;
use core::{
    net::{Ipv6Addr, SocketAddr, SocketAddrV6},
    ptr,
};
use zerocopy::big_endian::{U16, U64};
use zerocopy_derive::Immutable;

/// The service ids of InfiniBand's own port space; the port is the low 16 bits.
const IB_SERVICE: u64 = 0x013f_0000;

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketAddress {
    /// An IP address and port.
    Ip(SocketAddr),
    /// An InfiniBand global identifier in the default partition, and a port.
    Gid([u8; 16], u16),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Inet {
    family: u16,
    port: U16,
    address: [u8; 4],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Inet6 {
    family: u16,
    port: U16,
    flow: u32,
    address: [u8; 16],
    scope: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ib {
    family: u16,
    partition: U16,
    flow: u32,
    address: [u8; 16],
    service: U64,
    service_mask: U64,
}

static_assert!(size_of::<Storage>() == size_of::<sys::__kernel_sockaddr_storage>());

/// A `struct sockaddr_storage`. All zeros is "unspecified".
#[repr(C, align(8))]
pub struct Storage([u8; 128]);

impl Storage {
    /// Encodes `address`.
    pub fn new(address: Option<SocketAddress>) -> Self {
        let mut storage = Self([0; 128]);
        let mut put = |bytes: &[u8]| storage.0[..bytes.len()].copy_from_slice(bytes);
        match address {
            None => (),
            Some(SocketAddress::Ip(SocketAddr::V4(ip))) => put(Inet {
                family: sys::AF_INET as u16,
                port: ip.port().into(),
                address: ip.ip().octets(),
            }
            .as_bytes()),
            Some(SocketAddress::Ip(SocketAddr::V6(ip))) => put(Inet6 {
                family: sys::AF_INET6 as u16,
                port: ip.port().into(),
                flow: 0,
                address: ip.ip().octets(),
                scope: ip.scope_id(),
            }
            .as_bytes()),
            Some(SocketAddress::Gid(address, port)) => put(Ib {
                family: sys::AF_IB as u16,
                partition: U16::MAX_VALUE,
                flow: 0,
                address,
                service: (IB_SERVICE | u64::from(port)).into(),
                service_mask: U64::MAX_VALUE,
            }
            .as_bytes()),
        }
        storage
    }

    /// The C structure.
    pub fn as_mut_ptr(&mut self) -> *mut sys::sockaddr {
        ptr::from_mut(self).cast()
    }

    fn decode(&self) -> Option<SocketAddress> {
        let (inet, _) = Inet::read_from_prefix(&self.0).ok()?;
        Some(match inet.family.into() {
            sys::AF_INET => SocketAddress::Ip((inet.address, inet.port.get()).into()),
            sys::AF_INET6 => {
                let (ip, _) = Inet6::read_from_prefix(&self.0).ok()?;
                let address = Ipv6Addr::from(ip.address);
                SocketAddress::Ip(SocketAddrV6::new(address, ip.port.get(), 0, ip.scope).into())
            }
            sys::AF_IB => {
                let (ib, _) = Ib::read_from_prefix(&self.0).ok()?;
                SocketAddress::Gid(ib.address, ib.service.get() as u16)
            }
            _ => return None,
        })
    }
}

impl SocketAddress {
    pub(crate) fn port_space(&self, kind: sys::ib_qp_type) -> sys::rdma_ucm_port_space {
        match (self, kind) {
            (Self::Ip(_), sys::ib_qp_type_IB_QPT_UD) => sys::rdma_ucm_port_space_RDMA_PS_UDP,
            (Self::Ip(_), _) => sys::rdma_ucm_port_space_RDMA_PS_TCP,
            (Self::Gid(..), _) => sys::rdma_ucm_port_space_RDMA_PS_IB,
        }
    }

    /// The same host, with the choice of a port number left to the connection manager.
    pub fn with_any_port(mut self) -> Self {
        match &mut self {
            Self::Ip(socket) => socket.set_port(0),
            Self::Gid(_, port) => *port = 0,
        }
        self
    }

    /// The local and the remote address of `id`.
    ///
    /// # Safety
    ///
    /// `id` must be live and bound to a device, after which its addresses do not change.
    pub(crate) unsafe fn ends_of(id: *mut sys::rdma_cm_id) -> Result<(Self, Self)> {
        // SAFETY: The caller vouches for `id`. `Storage` has the size and alignment of the fields.
        let (local, remote) = unsafe {
            (
                (&raw const (*id).route.addr.src_addr)
                    .cast::<Storage>()
                    .read(),
                (&raw const (*id).route.addr.dst_addr)
                    .cast::<Storage>()
                    .read(),
            )
        };
        local.decode().zip(remote.decode()).ok_or(EAFNOSUPPORT)
    }
}
