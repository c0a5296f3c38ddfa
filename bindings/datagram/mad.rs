// SPDX-License-Identifier: GPL-2.0

//! Management datagrams. ib_core owns the two queue pairs for them, and shares them among agents.

mod message;

pub use message::Mad;

use crate::{
    path::{Path, RawHandle},
    port::Port,
    source::{Header, Source},
    waiter::Waiter,
};
use base::prelude::*;
use core::ptr;
use kernel::error::{from_err_ptr, to_result};
use rdma::{sys, SocketAddress};

/// How long each step of finding a host may take.
const RESOLVE_TIMEOUT_MS: u32 = 2000;

/// One of the two special queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// Queue pair 0, for the two classes of subnet management. Only InfiniBand has it.
    Subnet = 0,
    /// Queue pair 1, for every other class.
    General = 1,
}

impl Interface {
    fn of(class: u8) -> Self {
        match class.into() {
            sys::IB_MGMT_CLASS_SUBN_LID_ROUTED | sys::IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE => {
                Self::Subnet
            }
            _ => Self::General,
        }
    }
}

/// The port that a management datagram goes to.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The one that has this address, whose port number is ignored.
    Host(SocketAddress),
    /// The one that has this local identifier on InfiniBand; 0xffff for a directed route.
    Lid(u16),
}

/// Answers the requests of a [`Service`].
pub trait Responder: Send + Sync {
    /// Returns what to send back, if anything: usually a changed [`Mad::response`].
    ///
    /// Runs in process context, and holds up all of the port's management datagrams, those of its
    /// connections too. So it must be quick, and not wait for any of them or drop an agent.
    fn request(&self, source: &Source, request: &Mad) -> Option<Mad>;
}

/// The requests that an agent receives. On a port, each method of a class has one agent.
pub struct Service<'a> {
    /// The management class.
    pub class: u8,
    /// The version of that class.
    pub class_version: u8,
    /// The vendor, which classes 0x30 to 0x4f need.
    pub vendor: [u8; 3],
    /// The methods, each below 0x80.
    pub methods: &'a [u8],
    /// Who answers.
    pub responder: Arc<dyn Responder>,
}

/// What an agent's `context` points to.
struct Context {
    port: Arc<Port>,
    interface: Interface,
    responder: Option<Arc<dyn Responder>>,
}

type Outcome = Waiter<Result<Mad>>;

/// What the first `context` of a send buffer points to, from its post to its send handler.
struct Sending {
    handle: RawHandle,
    outcome: Option<Arc<Outcome>>,
}

/// Sends and receives management datagrams on one port.
///
/// Every call sleeps, and so does dropping it. ib_core allocates for each datagram.
///
/// # Invariants
///
/// `raw` is a registered agent of the context's port and interface, with our handlers.
pub struct Agent {
    raw: *mut sys::ib_mad_agent,
    context: Arc<Context>,
    requests: Atomic<u32>,
}

// SAFETY: ib_core locks an agent itself, and any task may unregister it.
unsafe impl Send for Agent {}
// SAFETY: As above.
unsafe impl Sync for Agent {}

impl Agent {
    /// Registers an agent, which without a `service` receives only the responses to its requests.
    ///
    /// An interface that the port lacks gives `EPROTONOSUPPORT`, and a method that is taken
    /// `EINVAL`.
    /// Omni-Path gives `EOPNOTSUPP`.
    pub fn register(
        port: &Arc<Port>,
        interface: Interface,
        service: Option<Service<'_>>,
    ) -> Result<Self> {
        // ib_core takes every message of such a port to be 2048 bytes long.
        if port.kind == sys::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_OPA {
            return Err(EOPNOTSUPP);
        }
        let mut wanted = service.as_ref().map(registration).transpose()?;
        let context = Context {
            port: port.clone(),
            interface,
            responder: service.map(|service| service.responder),
        };
        let context = Arc::new(context, GFP_KERNEL)?;
        // SAFETY: The device is registered, and the call copies `wanted`. The handlers expect a
        // `Context`, which outlives the agent and, by its port, keeps ib_core's queue pairs.
        let raw = from_err_ptr(unsafe {
            sys::ib_register_mad_agent(
                port.domain.device(),
                port.domain.port(),
                match interface {
                    Interface::Subnet => sys::ib_qp_type_IB_QPT_SMI,
                    Interface::General => sys::ib_qp_type_IB_QPT_GSI,
                },
                wanted.as_mut().map_or(ptr::null_mut(), ptr::from_mut),
                0,
                Some(sent),
                Some(received),
                Arc::as_ptr(&context).cast_mut().cast(),
                0,
            )
        })?;
        Ok(Self {
            raw,
            context,
            requests: Atomic::new(0),
        })
    }

    /// Sends `request` under a new transaction id, and returns its response.
    ///
    /// After `timeout_ms` without one it is sent again, up to `retries` times, and then gives
    /// `ETIMEDOUT`. Over RoCE v2 with IPv4 that is all it gives: ib_core drops those responses.
    pub fn request(&self, to: Target, request: &Mad, timeout_ms: u16, retries: u8) -> Result<Mad> {
        if timeout_ms == 0 {
            return Err(EINVAL);
        }
        // SAFETY: The agent is registered, and its number does not change.
        let agent = u64::from(unsafe { (*self.raw).hi_tid });
        let mut request = *request;
        // ib_core finds a response's agent by the upper half.
        request.transaction =
            ((agent << 32) | u64::from(self.requests.fetch_add(1, Relaxed))).into();
        let outcome = Outcome::new()?;
        self.post(to, &request, Some((outcome.clone(), timeout_ms, retries)))?;
        // The send handler runs in any case.
        outcome.take(u64::MAX)?
    }

    /// Sends `message` as it is, and does not wait for it to leave.
    pub fn send(&self, to: Target, message: &Mad) -> Result {
        self.post(to, message, None)
    }

    fn post(&self, to: Target, message: &Mad, expect: Option<(Arc<Outcome>, u16, u8)>) -> Result {
        let Context {
            port, interface, ..
        } = &*self.context;
        let path = match to {
            Target::Host(host) => Path::to_host(port, host, RESOLVE_TIMEOUT_MS)?,
            Target::Lid(lid) => Path::to_lid(port, lid),
        };
        let target = (*interface as u32, port.partition_index);
        // SAFETY: By the type invariant, and the path was found for that port.
        unsafe { self.context.post(self.raw, path, target, message, expect) }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // SAFETY: The agent is ours. This cancels its sends, and waits for all of its handlers.
        unsafe { sys::ib_unregister_mad_agent(self.raw) };
    }
}

fn registration(service: &Service<'_>) -> Result<sys::ib_mad_reg_req> {
    let mut wanted = sys::ib_mad_reg_req {
        mgmt_class: service.class,
        mgmt_class_version: service.class_version,
        oui: service.vendor,
        ..Default::default()
    };
    for method in service.methods.iter().copied().map(u32::from) {
        let word = wanted
            .method_mask
            .get_mut((method / c_ulong::BITS) as usize);
        *word.ok_or(EINVAL)? |= 1 << (method % c_ulong::BITS);
    }
    Ok(wanted)
}

impl Context {
    /// Sends `message` to a queue pair, in the partition that has that index. `expect` has who gets
    /// the response, the timeout and the retries.
    ///
    /// # Safety
    ///
    /// `agent` must be live and have this context, and `path` start from its port.
    unsafe fn post(
        &self,
        agent: *mut sys::ib_mad_agent,
        path: Path,
        (queue_pair, partition_index): (u32, u16),
        message: &Mad,
        expect: Option<(Arc<Outcome>, u16, u8)>,
    ) -> Result {
        // ib_core would give a directed route to a driver that may have no function for it.
        if Interface::of(message.class) != self.interface {
            return Err(EINVAL);
        }
        // SAFETY: A live agent has a queue pair, whose domain lasts as long as our port does. The
        // handle goes here or in `sent`, and so before the agent and the port.
        let handle = unsafe { path.into_handle((*(*agent).qp).pd) }?;
        let (timeout_ms, retries) = expect.as_ref().map_or((0, 0), |&(_, ms, n)| (ms, n));
        let outcome = expect.map(|(outcome, ..)| outcome);
        let sending = KBox::new(Sending { handle, outcome }, GFP_KERNEL)?;
        // SAFETY: The agent is live.
        let buffer = from_err_ptr(unsafe {
            sys::ib_create_send_mad(
                agent,
                queue_pair,
                partition_index,
                0,
                Mad::HEADER_LEN as c_int,
                message.data.len() as c_int,
                sys::GFP_KERNEL,
                Mad::BASE_VERSION,
            )
        })?;
        // SAFETY: The buffer is ours until it is posted.
        let fields = unsafe { &mut *buffer };
        // SAFETY: It has room for a `Mad`, which needs no alignment.
        unsafe { fields.mad.cast::<Mad>().write(*message) };
        (fields.timeout_ms, fields.retries) = (timeout_ms.into(), retries.into());
        fields.ah = sending.handle.as_raw();
        fields.context[0] = KBox::into_raw(sending).cast();

        // SAFETY: The buffer is complete, and keeps its handle until `sent` releases both.
        let posted = to_result(unsafe { sys::ib_post_send_mad(buffer, ptr::null_mut()) });
        // SAFETY: A buffer that is refused stays ours.
        posted.inspect_err(|_| drop(unsafe { release(buffer) }))
    }
}

/// Frees a send buffer, and returns what went with it.
///
/// # Safety
///
/// `buffer` must be from [`Context::post`], and ib_core have let go of it.
unsafe fn release(buffer: *mut sys::ib_mad_send_buf) -> KBox<Sending> {
    // SAFETY: `post` has leaked this box, and a buffer is released once.
    let sending = unsafe { KBox::from_raw((*buffer).context[0].cast::<Sending>()) };
    // SAFETY: By the caller's promise.
    unsafe { sys::ib_free_send_mad(buffer) };
    sending
}

/// # Safety
///
/// Only ib_core may call this, for a send of an [`Agent`].
unsafe extern "C" fn sent(_agent: *mut sys::ib_mad_agent, ended: *mut sys::ib_mad_send_wc) {
    // SAFETY: It is valid during the call.
    let ended = unsafe { *ended };
    // SAFETY: This is the last that ib_core does with the buffer, after passing on any response.
    let sending = unsafe { release(ended.send_buf) };
    if let Some(outcome) = &sending.outcome {
        // After a response, nobody takes this.
        outcome.offer(Err(match ended.status {
            sys::ib_wc_status_IB_WC_RESP_TIMEOUT_ERR => ETIMEDOUT,
            _ => EIO,
        }));
    }
}

/// # Safety
///
/// Only ib_core may call this, for an [`Agent`].
unsafe extern "C" fn received(
    agent: *mut sys::ib_mad_agent,
    cause: *mut sys::ib_mad_send_buf,
    arrival: *mut sys::ib_mad_recv_wc,
) {
    // SAFETY: The agent is live during the call, and its context outlives it.
    let context = unsafe { &*(*agent).context.cast::<Context>() };
    // SAFETY: Both are ours until the arrival is freed.
    let (buffer, completion) = unsafe { (&(*arrival).recv_buf, &*(*arrival).wc) };
    // SAFETY: A completion's queue pair is ib_core's own, and outlives the handling of it.
    let came_to = unsafe { ((*completion.qp).device, (*completion.qp).port) };
    // ib_core finds a response's agent on any port, and only the agent's own port orders this call
    // before `sent`. It does not clear its buffers, so a short message ends in an earlier one.
    if came_to != (context.port.domain.device(), context.port.domain.port())
        || (completion.byte_len as usize) < Header::LEN + size_of::<Mad>()
    {
        // SAFETY: It is ours to free, and is not used again.
        unsafe { sys::ib_free_recv_mad(arrival) };
        return base::warn_limited!("a management datagram is short, or on the wrong port\n");
    }
    let raw = sys::received_mad(buffer);
    // SAFETY: The adapter has let go of the buffer, which holds at least a `Mad` of initialised
    // bytes. Any are valid.
    let message = unsafe { raw.cast::<Mad>().read() };
    // SAFETY: As above, and it begins with a header.
    let is_response = unsafe { sys::ib_response_mad(raw.cast()) } != 0;
    let header = match buffer.grh.is_null() {
        true => Header::ABSENT,
        // SAFETY: It points to that many initialised bytes of the same buffer.
        false => Header(unsafe { buffer.grh.cast::<[u8; Header::LEN]>().read() }),
    };
    let source = Source::new(completion, header, context.port.is_roce());
    let target = (source.queue_pair(), completion.pkey_index);
    // SAFETY: It is ours to free, and all that we need has been copied.
    unsafe { sys::ib_free_recv_mad(arrival) };

    if is_response {
        // A directed route that ends on this port brings the sender's buffer, which may be
        // another agent's.
        //
        // SAFETY: A buffer that is given is live during the call.
        if !cause.is_null() && unsafe { (*cause).mad_agent } == agent {
            // SAFETY: It is from `post`, and ib_core runs `sent` for it only after this call.
            let sending = unsafe { &*(*cause).context[0].cast::<Sending>() };
            if let Some(outcome) = &sending.outcome {
                outcome.offer(Ok(message));
            }
        }
        return;
    }
    let responder = context.responder.as_ref();
    if let Some(response) = responder.and_then(|responder| responder.request(&source, &message)) {
        let posted = Path::back_to(&context.port, &source)
            // SAFETY: The agent is live during the call, and the path was found for its port.
            .and_then(|path| unsafe { context.post(agent, path, target, &response, None) });
        if let Err(error) = posted {
            base::warn_limited!("cannot answer a management datagram: {:?}\n", error);
        }
    }
}
