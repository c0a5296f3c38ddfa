// SPDX-License-Identifier: GPL-2.0

//! Where a datagram came from, as its completion and its network header tell.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use kernel::ffi::c_int;
use rdma::sys;

/// What an adapter writes in front of each datagram: an IPv6 header, InfiniBand's global route
/// header, which has the same layout, or 20 undefined bytes and an IPv4 header.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct Header(pub(crate) [u8; Self::LEN]);

impl Header {
    pub(crate) const LEN: usize = 40;
    pub(crate) const ABSENT: Self = Self([0; Self::LEN]);

    fn field<const AT: usize, const N: usize>(&self) -> [u8; N] {
        const { assert!(AT + N <= Self::LEN) };
        core::array::from_fn(|n| self.0[AT + n])
    }
}

/// The sender of a datagram. Anybody on the fabric can forge it.
#[derive(Clone, Copy)]
pub struct Source {
    header: Header,
    ipv4: bool,
    queue_pair: u32,
    flags: sys::ib_wc_flags,
    network: u8,
    lid: u32,
    path_bits: u8,
    service_level: u8,
    vlan: Option<u16>,
}

impl Source {
    pub(crate) fn new(completion: &sys::ib_wc, mut header: Header, roce: bool) -> Self {
        let mut flags = completion.wc_flags as sys::ib_wc_flags;
        // Adapters leave a field unwritten unless they set its flag.
        let has = |flag| completion.wc_flags as sys::ib_wc_flags & flag != 0;
        let stated = has(sys::ib_wc_flags_IB_WC_WITH_NETWORK_HDR_TYPE);
        let mut network = if stated {
            completion.network_hdr_type
        } else {
            0
        };
        let ipv4_network = sys::rdma_network_type_RDMA_NETWORK_IPV4 as u8;
        let ipv4 = roce
            && if stated {
                network == ipv4_network
            } else {
                // SAFETY: The header has the size and alignment of the union, and is only read.
                4 == unsafe { sys::ib_get_rdma_header_version((&raw const header).cast()) }
            };
        let mut vlan = None;
        if has(sys::ib_wc_flags_IB_WC_WITH_VLAN) {
            vlan = Some(completion.vlan_id);
        }
        if ipv4 {
            // ib_core takes a reply's traffic class from these bytes.
            header.0[..20].fill(0);
            flags |= sys::ib_wc_flags_IB_WC_WITH_NETWORK_HDR_TYPE;
            network = ipv4_network;
        }
        Self {
            header,
            ipv4,
            queue_pair: completion.src_qp,
            flags,
            network,
            lid: if roce { 0 } else { completion.slid },
            path_bits: completion.dlid_path_bits,
            service_level: completion.sl,
            vlan,
        }
    }

    /// The number of its queue pair.
    pub fn queue_pair(&self) -> u32 {
        self.queue_pair
    }

    /// Its IP address or global identifier. Within an InfiniBand subnet there may be none.
    pub fn address(&self) -> Option<IpAddr> {
        self.ends().map(|(from, _)| from)
    }

    /// The address that it sent to: one of the port's, or a group's.
    pub fn sent_to(&self) -> Option<IpAddr> {
        self.ends().map(|(_, to)| to)
    }

    /// Its local identifier on InfiniBand, and 0 on RoCE.
    pub fn lid(&self) -> u32 {
        self.lid
    }

    /// Whether one address handle leads back to both.
    pub fn same_host(&self, other: &Self) -> bool {
        let way = |s: &Self| {
            (
                s.ends(),
                s.network,
                s.lid,
                s.path_bits,
                s.service_level,
                s.vlan,
            )
        };
        way(self) == way(other)
    }

    fn ends(&self) -> Option<(IpAddr, IpAddr)> {
        let header = &self.header;
        (self.flags & sys::ib_wc_flags_IB_WC_GRH != 0).then(|| match self.ipv4 {
            true => (
                Ipv4Addr::from(header.field::<32, 4>()).into(),
                Ipv4Addr::from(header.field::<36, 4>()).into(),
            ),
            false => (
                Ipv6Addr::from(header.field::<8, 16>()).into(),
                Ipv6Addr::from(header.field::<24, 16>()).into(),
            ),
        })
    }

    /// What ib_core needs to find the way back.
    ///
    /// It answers from the address that was sent to, so `own` takes the place of a group's.
    pub(crate) fn for_reply(&self, own: &[u8; 16]) -> (sys::ib_wc, Header) {
        let mut header = self.header;
        match self.sent_to() {
            Some(IpAddr::V4(to)) if to.is_multicast() => header.0[36..].copy_from_slice(&own[12..]),
            Some(IpAddr::V6(to)) if to.is_multicast() => header.0[24..].copy_from_slice(own),
            Some(_) | None => (),
        }
        let completion = sys::ib_wc {
            wc_flags: self.flags as c_int,
            network_hdr_type: self.network,
            slid: self.lid,
            dlid_path_bits: self.path_bits,
            sl: self.service_level,
            vlan_id: self.vlan.unwrap_or(0),
            ..Default::default()
        };
        (completion, header)
    }
}
