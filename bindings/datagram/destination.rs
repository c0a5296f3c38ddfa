// SPDX-License-Identifier: GPL-2.0

//! Where datagrams go: address handles, and the queue pairs behind them.

use crate::{
    path::{Path, RawHandle},
    port::Port,
    source::Source,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{sys, SocketAddress};

/// The highest number of a queue pair, which stands for all that are attached to a group.
pub(crate) const ALL_ATTACHED: u32 = 0xff_ffff;

/// The way from a [`Port`] to another, or to a group.
///
/// Making one sleeps and allocates, so keep it. Dropping the last reference sleeps too.
pub struct AddressHandle {
    // Declared first, since it is in the port's domain.
    raw: RawHandle,
    pub(crate) port: Arc<Port>,
}

impl AddressHandle {
    /// Finds the way to `host`, whose port number is ignored. Each of two steps may take
    /// `timeout_ms`.
    pub fn resolve(port: &Arc<Port>, host: SocketAddress, timeout_ms: u32) -> Result<Arc<Self>> {
        Self::new(port, Path::to_host(port, host, timeout_ms)?)
    }

    /// Finds the way back to the sender of a datagram, also of one that was sent to a group.
    pub fn back_to(port: &Arc<Port>, source: &Source) -> Result<Arc<Self>> {
        Self::new(port, Path::back_to(port, source)?)
    }

    /// `path` is one that was found for `port`.
    pub(crate) fn new(port: &Arc<Port>, path: Path) -> Result<Arc<Self>> {
        // SAFETY: The path starts from the port, whose domain is dropped after the handle.
        let raw = unsafe { path.into_handle(port.domain.pd()) }?;
        let port = port.clone();
        Ok(Arc::new(Self { raw, port }, GFP_KERNEL)?)
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ib_ah {
        self.raw.as_raw()
    }
}

/// A queue pair to send to.
#[derive(Clone)]
pub struct Destination {
    /// The way to its port.
    pub handle: Arc<AddressHandle>,
    /// Its number, of 24 bits.
    pub queue_pair: u32,
    /// Its queue key, without which it drops the datagram. One with the top bit set stands for the
    /// sender's own.
    pub key: u32,
}
