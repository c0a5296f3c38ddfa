// SPDX-License-Identifier: GPL-2.0

//! The passive side: listening, accepting and rejecting.

use crate::{
    address::Storage,
    cm::{self, Context, RawId},
    connection::Queues,
    sys, Config, Connection, Handler, Id, ProtectionDomain, SocketAddress, Watcher,
};
use base::{net::Namespace, prelude::*};
use kernel::error::to_result;

const BACKLOG: c_int = 128;

/// Decides on connection requests.
pub trait Acceptor: Send + Sync + 'static {
    /// Runs in process context, perhaps on several CPUs at once. A request that is neither
    /// accepted nor rejected is refused without private data.
    fn request(this: &Arc<Self>, request: &mut ConnectRequest<'_>);
}

/// Listens on every device, later ones too.
///
/// Dropping it sleeps until the last [`Acceptor::request`] has returned.
pub struct Listener<A: Acceptor> {
    // Declared first, so that the handler has ended before its context goes.
    raw: RawId,
    _context: Arc<Arc<A>>,
}

impl<A: Acceptor> Listener<A> {
    /// Binds to a wildcard `address` and listens. Sleeps.
    ///
    /// Any other address gives `EINVAL`: it would tie the listener to a device, and hold up that
    /// device's removal.
    pub fn new(address: SocketAddress, acceptor: Arc<A>) -> Result<Self> {
        let wildcard = match address {
            SocketAddress::Ip(socket) => socket.ip().is_unspecified(),
            SocketAddress::Gid(gid, _) => gid == [0; 16],
        };
        if !wildcard {
            return Err(EINVAL);
        }
        let context = Arc::new(acceptor, GFP_KERNEL)?;
        let (namespace, pointer) = (Namespace::initial(), Arc::as_ptr(&context).cast());
        // SAFETY: `handle` expects an `Arc<A>`, and `Listener` drops it after the id.
        let raw = unsafe { RawId::new(namespace, &address, Some(Self::handle), pointer) }?;
        let listener = Self {
            raw,
            _context: context,
        };
        let mut address = Storage::new(Some(address));
        // SAFETY: The id is live, and the call copies the address.
        to_result(unsafe { sys::rdma_bind_addr(listener.raw.0, address.as_mut_ptr()) })?;
        // SAFETY: The id is live.
        to_result(unsafe { sys::rdma_listen(listener.raw.0, BACKLOG) })?;
        Ok(listener)
    }

    /// # Safety
    ///
    /// Only rdma_cm may call this, for a listening id or the new id of one of its requests.
    unsafe extern "C" fn handle(id: *mut sys::rdma_cm_id, event: *mut sys::rdma_cm_event) -> c_int {
        // SAFETY: Both are valid during the call. A new id inherits the listener's context, which
        // outlives this call since destroying the listener waits for it.
        let (acceptor, event) = unsafe { (&*(*id).context.cast::<Arc<A>>(), &*event) };
        if event.event != sys::rdma_cm_event_type_RDMA_CM_EVENT_CONNECT_REQUEST {
            return 0;
        }
        let mut request = ConnectRequest {
            id,
            // SAFETY: On a reliable connection this event has connection parameters.
            private_data: unsafe { cm::private_data(event) },
            answer: Answer::None,
        };
        A::request(acceptor, &mut request);
        match request.answer {
            Answer::Accepted => 0,
            // This has rdma_cm destroy the new id.
            Answer::None | Answer::Rejected => ECONNREFUSED.to_errno(),
        }
    }
}

#[derive(PartialEq)]
enum Answer {
    None,
    Accepted,
    Rejected,
}

/// A peer's request to connect. It exists only inside the handler, whose lock accepting needs.
///
/// # Invariants
///
/// `id` is the live, new id of the request that the current task is handling, and has a device.
pub struct ConnectRequest<'a> {
    id: *mut sys::rdma_cm_id,
    private_data: &'a [u8],
    answer: Answer,
}

impl ConnectRequest<'_> {
    /// What the peer sent along, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.private_data
    }

    /// The local and the remote address.
    pub fn ends(&self) -> Result<(SocketAddress, SocketAddress)> {
        // SAFETY: By the type invariant.
        unsafe { SocketAddress::ends_of(self.id) }
    }

    /// Like [`Id::new_domain`], on the device that the request came in on.
    pub fn new_domain(&self) -> Result<Arc<ProtectionDomain>> {
        // SAFETY: By the type invariant.
        let domain = unsafe { ProtectionDomain::new(self.id) }?;
        domain.adapter.check_all()?;
        Ok(domain)
    }

    /// Accepts. Dropping the connection before [`Acceptor::request`] returns would deadlock.
    pub fn accept<H: Handler>(
        &mut self,
        config: &Config<'_>,
        watcher: Arc<dyn Watcher>,
        handler: H,
        state: H::State,
        private_data: &[u8],
    ) -> Result<Connection<H>> {
        if self.answer != Answer::None {
            return Err(EALREADY);
        }
        let context = Context::new(watcher, true)?;
        let mut parameters = config.parameters(private_data)?;
        // SAFETY: The id has a device. It outlives the queues: they are either dropped in this
        // function or joined with it in a `Connection`.
        let queues = unsafe { Queues::new(self.id, config, handler, state) }?;

        // A failed accept rejects by itself.
        self.answer = Answer::Rejected;
        // SAFETY: We hold the handler's lock, and the call copies the parameters.
        to_result(unsafe { sys::rdma_accept(self.id, &mut parameters) })?;
        self.answer = Answer::Accepted;
        // SAFETY: We are the handler, which returns 0 for an accepted request.
        let id = unsafe { Id::adopt(self.id, context) };
        Ok(Connection::join(queues, id))
    }

    /// Refuses, unless the request has been answered.
    pub fn reject(&mut self, private_data: &[u8]) -> Result {
        if self.answer != Answer::None {
            return Err(EALREADY);
        }
        let len = private_data.len().try_into()?;
        let reason = sys::ib_cm_rej_reason_IB_CM_REJ_CONSUMER_DEFINED as u8;
        self.answer = Answer::Rejected;
        // SAFETY: The id is live, and the call copies the data.
        to_result(unsafe { sys::rdma_reject(self.id, private_data.as_ptr().cast(), len, reason) })
    }
}
