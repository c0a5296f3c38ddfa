// SPDX-License-Identifier: GPL-2.0

//! The connection manager's ids and events.

use crate::{check, created, sys};
use std::{ffi::CStr, io, net::SocketAddrV4, ptr, rc::Rc, slice};

const RESOLVE_TIMEOUT_MS: i32 = 10_000;
const BACKLOG: i32 = 16;

/// Reports the events of its ids.
pub struct Channel(*mut sys::rdma_event_channel);

/// What has happened to one of a channel's ids.
pub enum Event {
    /// An address or a route has been found.
    Resolved,
    /// A peer wants to connect, with this private data.
    Request(Id, Vec<u8>),
    /// A connection is up. The active side gets the peer's private data.
    Established(Vec<u8>),
    /// The peer has refused, with this private data.
    Rejected(Vec<u8>),
    /// The peer has closed a connection.
    Disconnected,
    /// A multicast group has been joined, and the id's queue pair attached to it.
    Joined,
    /// Anything else, by name.
    Other(String),
}

impl Channel {
    /// A channel without ids.
    pub fn new() -> io::Result<Rc<Self>> {
        // SAFETY: The call has no requirements.
        created(unsafe { sys::rdma_create_event_channel() }).map(|raw| Rc::new(Self(raw)))
    }

    /// The next event, if one comes within `timeout_ms`.
    pub fn next_event(self: &Rc<Self>, timeout_ms: u16) -> io::Result<Option<Event>> {
        let mut waited = libc::pollfd {
            // SAFETY: The channel is live.
            fd: unsafe { (*self.0).fd },
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: There is one entry, and it outlives the call.
        match unsafe { libc::poll(&mut waited, 1, timeout_ms.into()) } {
            0 => return Ok(None),
            1 => (),
            _ => return Err(io::Error::last_os_error()),
        }
        let mut raw = ptr::null_mut();
        // SAFETY: The channel is live.
        check(unsafe { sys::rdma_get_cm_event(self.0, &mut raw) })?;
        // SAFETY: It has just come from this channel, and is valid until it is acknowledged.
        let event = unsafe { self.copy_event(&*raw) };
        // SAFETY: This is the event's last use.
        check(unsafe { sys::rdma_ack_cm_event(raw) })?;
        Ok(Some(event))
    }

    /// # Safety
    ///
    /// `event` must be an unacknowledged one of this channel, and be passed here only once.
    unsafe fn copy_event(self: &Rc<Self>, event: &sys::rdma_cm_event) -> Event {
        // SAFETY: Any bytes are valid, and a datagram id's form begins with the same two fields.
        let parameters = unsafe { event.param.conn };
        let (start, len) = (parameters.private_data, parameters.private_data_len);
        let data = match start.is_null() {
            true => Vec::new(),
            // SAFETY: The event holds that many bytes there.
            false => unsafe { slice::from_raw_parts(start.cast(), len.into()) }.to_vec(),
        };
        match event.event {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED | sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Event::Resolved,
            sys::RDMA_CM_EVENT_CONNECT_REQUEST => {
                // INVARIANT: A request brings a new id on the listener's channel.
                let id = Id {
                    raw: event.id,
                    _channel: self.clone(),
                };
                Event::Request(id, data)
            }
            sys::RDMA_CM_EVENT_ESTABLISHED => Event::Established(data),
            sys::RDMA_CM_EVENT_REJECTED => Event::Rejected(data),
            sys::RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected,
            sys::RDMA_CM_EVENT_MULTICAST_JOIN => Event::Joined,
            other => {
                // SAFETY: The call returns a static string for any value.
                let name = unsafe { CStr::from_ptr(sys::rdma_event_str(other)) };
                Event::Other(name.to_string_lossy().into())
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: The channel is ours. Its ids are gone, since each holds a reference.
        unsafe { sys::rdma_destroy_event_channel(self.0) };
    }
}

/// A listener, or one end of a connection. Dropping it refuses or closes the connection.
///
/// # Invariants
///
/// `raw` is a live id of `_channel` that nothing else owns.
pub struct Id {
    pub(crate) raw: *mut sys::rdma_cm_id,
    _channel: Rc<Channel>,
}

pub(crate) fn c_address(address: SocketAddrV4) -> libc::sockaddr_in {
    libc::sockaddr_in {
        sin_family: libc::AF_INET as libc::sa_family_t,
        sin_port: address.port().to_be(),
        sin_addr: libc::in_addr {
            s_addr: address.ip().to_bits().to_be(),
        },
        sin_zero: [0; 8],
    }
}

impl Id {
    fn new(channel: &Rc<Channel>, space: sys::rdma_port_space) -> io::Result<Self> {
        let (mut raw, context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The channel is live, and the id keeps it so.
        check(unsafe { sys::rdma_create_id(channel.0, &mut raw, context, space) })?;
        Ok(Self {
            raw,
            _channel: channel.clone(),
        })
    }

    pub(crate) fn bind(
        channel: &Rc<Channel>,
        space: sys::rdma_port_space,
        address: SocketAddrV4,
    ) -> io::Result<Self> {
        let (id, mut address) = (Self::new(channel, space)?, c_address(address));
        // SAFETY: The id is live, and the call copies the address, whose family gives its size.
        check(unsafe { sys::rdma_bind_addr(id.raw, (&raw mut address).cast()) })?;
        Ok(id)
    }

    /// Listens on `address`.
    pub fn listen(channel: &Rc<Channel>, address: SocketAddrV4) -> io::Result<Self> {
        let id = Self::bind(channel, sys::RDMA_PS_TCP, address)?;
        // SAFETY: The id is live.
        check(unsafe { sys::rdma_listen(id.raw, BACKLOG) })?;
        Ok(id)
    }

    /// Starts to look for the device that leads to `to`. [`Event::Resolved`] follows.
    pub fn resolve_address(
        channel: &Rc<Channel>,
        from: SocketAddrV4,
        to: SocketAddrV4,
    ) -> io::Result<Self> {
        let id = Self::new(channel, sys::RDMA_PS_TCP)?;
        let (mut from, mut to) = (c_address(from), c_address(to));
        let (from, to) = ((&raw mut from).cast(), (&raw mut to).cast());
        // SAFETY: The id is live, and the call copies the addresses, whose family gives their size.
        check(unsafe { sys::rdma_resolve_addr(id.raw, from, to, RESOLVE_TIMEOUT_MS) })?;
        Ok(id)
    }

    /// Starts to look for a route, once the address is resolved. [`Event::Resolved`] follows.
    pub fn resolve_route(&self) -> io::Result<()> {
        self.device()?;
        // SAFETY: The id is live, and has a device.
        check(unsafe { sys::rdma_resolve_route(self.raw, RESOLVE_TIMEOUT_MS) })
    }

    /// Refuses a request.
    pub fn reject(self, data: &[u8]) -> io::Result<()> {
        let len = private_len(data)?;
        // SAFETY: The id is live, and the call copies the data, which fits its buffer.
        check(unsafe { sys::rdma_reject(self.raw, data.as_ptr().cast(), len) })
    }

    /// The device, which stays open at least as long as the id lives.
    pub(crate) fn device(&self) -> io::Result<*mut sys::ibv_context> {
        // SAFETY: The id is live.
        let device = unsafe { (*self.raw).verbs };
        match device.is_null() {
            true => Err(io::Error::other("the id has no device yet")),
            false => Ok(device),
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: The id is ours. Its events have been acknowledged, and any queue pair has been
        // destroyed by its owner.
        unsafe { sys::rdma_destroy_id(self.raw) };
    }
}

/// The length of private data. librdmacm has room for any that fits the type.
pub(crate) fn private_len(data: &[u8]) -> io::Result<u8> {
    data.len().try_into().map_err(io::Error::other)
}
