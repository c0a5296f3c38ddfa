// SPDX-License-Identifier: GPL-2.0

//! A queue pair for unreliable datagrams, over RoCE v2 and IPv4.

use crate::{
    check, cm::c_address, created, queue_pair::QueuePair, sys, Channel, Id, ProtectionDomain,
};
use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, SocketAddrV4},
    ops::Range,
    ptr,
    rc::Rc,
};

/// The bytes at the start of each receive buffer, the last 20 of which get the IPv4 header.
pub const HEADER: usize = 40;

/// An address handle, and the domain that must outlive it.
struct Handle {
    raw: *mut sys::ibv_ah,
    _domain: Rc<ProtectionDomain>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: The handle is ours, and the queue pair that used it is gone.
        unsafe { sys::ibv_destroy_ah(self.raw) };
    }
}

/// A datagram queue pair with a [`ProtectionDomain`] of its own, which ranges are in.
pub struct Datagrams {
    // Declared first, since its sends use the handles.
    queue_pair: QueuePair,
    handles: HashMap<Ipv4Addr, Handle>,
    groups: Vec<Ipv4Addr>,
    local: Ipv4Addr,
}

impl Datagrams {
    /// Opens one on the device that has the `local` address, with `size` bytes of memory. Its key
    /// is the connection manager's default.
    pub fn open(channel: &Rc<Channel>, local: Ipv4Addr, size: usize) -> io::Result<Self> {
        let address = SocketAddrV4::new(local, 0);
        let id = Rc::new(Id::bind(channel, sys::RDMA_PS_UDP, address)?);
        let domain = ProtectionDomain::new(&id, size)?;
        Ok(Self {
            queue_pair: QueuePair::new(id, &domain, sys::IBV_QPT_UD)?,
            handles: HashMap::new(),
            groups: Vec::new(),
            local,
        })
    }

    /// Its memory and completions.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.queue_pair.domain
    }

    /// Starts to join `group`. [`Event::Joined`](crate::Event::Joined) follows.
    pub fn join(&mut self, group: Ipv4Addr) -> io::Result<()> {
        let (id, mut address) = (
            self.queue_pair.id.raw,
            c_address(SocketAddrV4::new(group, 0)),
        );
        // SAFETY: The id is live, and the call copies the address, whose family gives its size.
        check(unsafe { sys::rdma_join_multicast(id, (&raw mut address).cast(), ptr::null_mut()) })?;
        self.groups.push(group);
        Ok(())
    }

    /// Posts `buffer` for a [`HEADER`] and a datagram.
    pub fn receive(&self, tag: u64, buffer: Range<usize>) -> io::Result<()> {
        self.queue_pair.receive(tag, buffer)
    }

    /// Sends `bytes` to queue pair `number` of a host or group, with that queue `key`.
    pub fn send(
        &mut self,
        tag: u64,
        bytes: Range<usize>,
        (host, number): (Ipv4Addr, u32),
        key: u32,
        immediate: Option<u32>,
    ) -> io::Result<()> {
        let mut request = sys::ibv_send_wr {
            wr_id: tag,
            opcode: immediate.map_or(sys::IBV_WR_SEND, |_| sys::IBV_WR_SEND_WITH_IMM),
            ..Default::default()
        };
        request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
        request.wr.ud.ah = self.handle(host)?;
        request.wr.ud.remote_qpn = number;
        request.wr.ud.remote_qkey = key;
        // SAFETY: It is a request for a datagram, and its handle is dropped after the queue pair.
        unsafe { self.queue_pair.send(request, bytes) }
    }

    fn handle(&mut self, host: Ipv4Addr) -> io::Result<*mut sys::ibv_ah> {
        if let Some(handle) = self.handles.get(&host) {
            return Ok(handle.raw);
        }
        let mut attributes = sys::ibv_ah_attr {
            is_global: 1,
            // SAFETY: The id is live.
            port_num: unsafe { (*self.queue_pair.id.raw).port_num },
            ..Default::default()
        };
        attributes.grh.dgid.raw = host.to_ipv6_mapped().octets();
        attributes.grh.sgid_index = self.local_index(attributes.port_num)?;
        attributes.grh.hop_limit = 1;
        let _domain = self.queue_pair.domain.clone();
        // SAFETY: The domain is live, and the call copies the attributes.
        let raw = created(unsafe { sys::ibv_create_ah(_domain.pd, &mut attributes) })?;
        self.handles.insert(host, Handle { raw, _domain });
        Ok(raw)
    }

    /// Where the local address is among the global identifiers of `port`.
    fn local_index(&self, port: u8) -> io::Result<u8> {
        let device = self.queue_pair.id.device()?;
        for index in 0..=u8::MAX {
            let mut gid = sys::ibv_gid::default();
            // SAFETY: The device is open, and the call only fills in `gid`.
            check(unsafe { sys::ibv_query_gid(device, port, index.into(), &mut gid) })?;
            // SAFETY: Both members are sixteen bytes for which any value is valid.
            if unsafe { gid.raw } == self.local.to_ipv6_mapped().octets() {
                return Ok(index);
            }
        }
        Err(io::ErrorKind::AddrNotAvailable.into())
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        // An attached queue pair cannot be destroyed.
        for &group in &self.groups {
            let mut address = c_address(SocketAddrV4::new(group, 0));
            // SAFETY: The id is live, and its events have been acknowledged.
            unsafe { sys::rdma_leave_multicast(self.queue_pair.id.raw, (&raw mut address).cast()) };
        }
    }
}
