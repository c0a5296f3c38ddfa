// SPDX-License-Identifier: GPL-2.0

//! The shared half of a connection: posting, and the handlers of its completions.

use crate::{
    domain::ProtectionDomain,
    drain::Markers,
    receive::{ReceiveRing, Received},
    send::{Chain, SendQueue},
    send_ring::{Position, SendRing, Tag},
    sys,
};
use base::prelude::*;
use core::ptr;

/// Why a queue pair has stopped working.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    /// The driver refused a work request.
    Post(Error),
    /// A work request failed or was flushed.
    Completion(&'static str),
    /// The adapter reported an error of the queue pair itself.
    Event(&'static str),
}

/// Reacts to what happens on one queue pair.
///
/// `received` and `sent` run one at a time, where [`Polling`](crate::Polling) says, perhaps before
/// the post that caused them has returned. None runs once the connection is closed.
pub trait Handler: Send + Sync + Sized + 'static {
    /// What the send queue's lock protects besides.
    type State: Send + Unpin;

    /// A message has arrived. Its buffer is posted again afterwards.
    fn received(completion: &Completion<'_, Self>, message: Received<'_>);

    /// A signalled work request has succeeded, and the send queue has more room.
    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>);

    /// The connection must be closed. Runs in any context, any number of times.
    fn failed(&self, failure: Failure);
}

/// What a handler may use while it handles a completion.
pub struct Completion<'a, H: Handler> {
    queue_pair: ArcBorrow<'a, QueuePair<H>>,
    domain: &'a ProtectionDomain,
}

impl<'a, H: Handler> Completion<'a, H> {
    /// The queue pair.
    #[inline]
    pub fn queue_pair(&self) -> ArcBorrow<'a, QueuePair<H>> {
        self.queue_pair
    }

    /// Its handler.
    #[inline]
    pub fn handler(&self) -> &H {
        &self.queue_pair.handler
    }

    /// Its domain.
    #[inline]
    pub fn domain(&self) -> &'a ProtectionDomain {
        self.domain
    }

    /// What [`SendQueue::retired`] would return, without the queue's lock.
    #[inline]
    pub fn retired(&self) -> u64 {
        self.queue_pair.sends.retired()
    }

    #[inline]
    pub(crate) fn has_passed(&self, position: Position) -> bool {
        self.queue_pair.sends.has_passed(position)
    }
}

struct Locked<S> {
    /// Null before the queue pair exists and from the start of its drain.
    qp: *mut sys::ib_qp,
    chain: Chain,
    state: S,
}

// SAFETY: A queue pair may be posted to from any task and context.
unsafe impl<S: Send> Send for Locked<S> {}

/// A reliable-connected queue pair, as its users see it. It may outlive its connection.
///
/// # Invariants
///
/// - While `Locked::qp` is not null, it and `domain` are live.
/// - `domain` is live during every completion and event handler.
/// - Whoever swaps a completion queue out of `pollable` may poll it, and it is live meanwhile.
#[pin_data]
pub struct QueuePair<H: Handler> {
    handler: H,
    /// Not a counted reference, because dropping the last one sleeps.
    domain: *const ProtectionDomain,
    pub(crate) id: *mut sys::rdma_cm_id,
    sends: SendRing,
    receives: SetOnce<ReceiveRing>,
    pub(crate) pollable: Atomic<*mut sys::ib_cq>,
    pub(crate) markers: Markers,
    /// A work request has failed. Later completions could not be matched by counting.
    failed: Atomic<bool>,
    #[pin]
    locked: SpinLockIrq<Locked<H::State>>,
}

// SAFETY: The pointers lead to objects that any task may use, under the invariants above.
unsafe impl<H: Handler> Send for QueuePair<H> {}
// SAFETY: As above; the handler is `Sync` and the state is behind the lock.
unsafe impl<H: Handler> Sync for QueuePair<H> {}

impl<H: Handler> QueuePair<H> {
    /// What the receives of its ring complete with.
    pub(crate) const RECEIVE_DONE: sys::ib_cqe = sys::ib_cqe {
        done: Some(Self::receive_done),
    };

    pub(crate) fn new(
        id: *mut sys::rdma_cm_id,
        domain: &ProtectionDomain,
        send_depth: usize,
        handler: H,
        state: H::State,
    ) -> Result<Arc<Self>> {
        let done = sys::ib_cqe {
            done: Some(Self::send_done),
        };
        let sends = SendRing::new(send_depth, done)?;
        let locked = Locked {
            qp: ptr::null_mut(),
            chain: Chain::new()?,
            state,
        };
        let this = pin_init!(Self {
            handler,
            domain: ptr::from_ref(domain),
            id,
            sends,
            receives: SetOnce::new(),
            pollable: Atomic::new(ptr::null_mut()),
            markers: Markers::new(),
            failed: Atomic::new(false),
            locked <- base::shared_spinlock_irq!(locked, "rdma::QueuePair"),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// The handler.
    #[inline]
    pub fn handler(&self) -> &H {
        &self.handler
    }

    /// Runs `f` under the send queue's lock, with interrupts off, and posts what it added.
    ///
    /// Returns `None`, without running `f`, once the connection is closed. Any context.
    #[inline(always)]
    pub fn with<R>(&self, f: impl FnOnce(&mut SendQueue<'_>, &mut H::State) -> R) -> Option<R> {
        let mut guard = self.locked.lock();
        let Locked { qp, chain, state } = &mut *guard;
        if qp.is_null() {
            return None;
        }
        let mut queue = SendQueue {
            qp: *qp,
            // SAFETY: By the type invariant, since `qp` is not null and we hold the lock.
            domain: unsafe { &*self.domain },
            ring: &self.sends,
            chain,
        };
        let result = f(&mut queue, state);
        // SAFETY: As above, and a drain begins by clearing `qp`.
        let posted = unsafe { chain.post(*qp) };
        drop(guard);
        if let Err(error) = posted {
            self.handler.failed(Failure::Post(error));
        }
        Some(result)
    }

    /// Handles up to `budget` completions of a queue with [`Polling::Direct`](crate::Polling),
    /// and returns how many. Does nothing while another CPU polls. Never sleeps.
    pub fn poll(&self, budget: u16) -> usize {
        // A poller that lost its CPU would keep the others out.
        let _busy = kernel::sync::rcu::read_lock();
        let cq = self.pollable.xchg(ptr::null_mut(), Acquire);
        if cq.is_null() {
            return 0;
        }
        // SAFETY: By the type invariant the queue is live, and ours to poll.
        let handled = unsafe { sys::ib_process_cq_direct(cq, budget.into()) };
        self.pollable.store(cq, Release);
        handled.max(0) as usize
    }

    /// Allows posts.
    ///
    /// # Safety
    ///
    /// `qp` must have the given limits and the depth given to `new`. It and the domain must live
    /// until `shut` has returned.
    pub(crate) unsafe fn open(&self, qp: *mut sys::ib_qp, segments: usize, inline: usize) {
        let mut locked = self.locked.lock();
        locked.chain.set_limits(segments, inline);
        locked.qp = qp;
    }

    /// Refuses every later post.
    pub(crate) fn shut(&self) {
        self.locked.lock().qp = ptr::null_mut();
    }

    /// Runs `f` under the send queue's lock, also once the queue pair is closed.
    pub fn with_state<R>(&self, f: impl FnOnce(&mut H::State) -> R) -> R {
        f(&mut self.locked.lock().state)
    }

    /// Fills the receive queue, which must have room for all of `ring`. That must have been made
    /// with [`Self::RECEIVE_DONE`].
    pub(crate) fn receive(&self, ring: ReceiveRing) -> Result {
        if !self.receives.populate(ring) {
            return Err(EALREADY);
        }
        let ring = self.receives.as_ref().ok_or(EALREADY)?;
        // SAFETY: `with` vouches for the queue pair, and its lock holds back reposts. The ring is
        // new, and stays in place until after the drain.
        self.post_receives(|queue| unsafe { ring.fill(queue.qp, queue.domain) })
    }

    fn post_receives(&self, post: impl FnOnce(&SendQueue<'_>) -> Result) -> Result {
        let posted = self.with(|queue, _| {
            // After a gap in the ring, a later batch would be taken for the missing one.
            let posted = match self.failed.load(Relaxed) {
                true => Err(ENOTCONN),
                false => post(queue),
            };
            posted.inspect_err(|_| self.failed.store(true, Relaxed))
        });
        posted.unwrap_or(Err(ENOTCONN))
    }

    /// Returns the context of a successful completion, and reports any other.
    ///
    /// # Safety
    ///
    /// The caller must be handling `wc` from `cq`, whose context is an `Arc<Self>` that outlives
    /// it, and must not keep the result beyond that.
    #[inline]
    unsafe fn succeeded<'a>(cq: *mut sys::ib_cq, wc: &sys::ib_wc) -> Option<Completion<'a, H>> {
        // SAFETY: By the caller's promise.
        let queue_pair = unsafe { ArcBorrow::<Self>::from_raw((*cq).cq_context.cast()) };
        if queue_pair.failed.load(Relaxed) {
            return None;
        }
        if wc.status != sys::ib_wc_status_IB_WC_SUCCESS {
            queue_pair.failed.store(true, Relaxed);
            // SAFETY: The function takes any number, and returns a string literal.
            let status = unsafe { crate::message(sys::ib_wc_status_msg(wc.status)) };
            queue_pair.handler.failed(Failure::Completion(status));
            return None;
        }
        // SAFETY: By the type invariant.
        let domain = unsafe { &*queue_pair.domain };
        Some(Completion { queue_pair, domain })
    }

    /// # Safety
    ///
    /// Only ib_core may call this, for a send of a `QueuePair<H>`.
    unsafe extern "C" fn send_done(cq: *mut sys::ib_cq, wc: *mut sys::ib_wc) {
        // SAFETY: The completion is valid during the call.
        let wc = unsafe { &*wc };
        // SAFETY: We are handling it, and `Queues` gave the queue its context.
        if let Some(completion) = unsafe { Self::succeeded(cq, wc) } {
            // SAFETY: It succeeded, and one poller at a time passes them on in order.
            let tag = unsafe { completion.queue_pair.sends.retire(sys::completed_cqe(wc)) };
            H::sent(&completion, tag);
        }
    }

    /// # Safety
    ///
    /// Only ib_core may call this, for a receive of a `QueuePair<H>`.
    unsafe extern "C" fn receive_done(cq: *mut sys::ib_cq, wc: *mut sys::ib_wc) {
        // SAFETY: The completion is valid during the call.
        let wc = unsafe { &*wc };
        // SAFETY: We are handling it, and `Queues` gave the queue its context.
        let Some(completion) = (unsafe { Self::succeeded(cq, wc) }) else {
            return;
        };
        let this = &*completion.queue_pair;
        let Some(ring) = this.receives.as_ref() else {
            return;
        };
        let handler = |message: Received<'_>| H::received(&completion, message);
        // SAFETY: One poller at a time passes them on in order. Once one is left out, all are.
        let Some(start) = (unsafe { ring.deliver(wc, completion.domain, handler) }) else {
            return;
        };
        // SAFETY: `with` vouches for the queue pair. The batch is due, and no longer lent.
        match this.post_receives(|queue| unsafe { ring.repost(queue.qp, queue.domain, start) }) {
            Err(error) if error != ENOTCONN => this.handler.failed(Failure::Post(error)),
            Ok(()) | Err(_) => (),
        }
    }

    /// # Safety
    ///
    /// Only a driver may call this, for a live queue pair whose context is a `QueuePair<H>`.
    pub(crate) unsafe extern "C" fn event(event: *mut sys::ib_event, context: *mut c_void) {
        // SAFETY: Both are valid during the call.
        let (this, event) = unsafe { (&*context.cast::<Self>(), (*event).event) };
        match event {
            // Data has overtaken the last message of the connection's set-up.
            sys::ib_event_type_IB_EVENT_COMM_EST => {
                // SAFETY: The id outlives its queue pair.
                unsafe { sys::rdma_notify(this.id, event) };
            }
            sys::ib_event_type_IB_EVENT_QP_FATAL
            | sys::ib_event_type_IB_EVENT_QP_REQ_ERR
            | sys::ib_event_type_IB_EVENT_QP_ACCESS_ERR => {
                // SAFETY: The function takes any number, and returns a string literal.
                let name = unsafe { crate::message(sys::ib_event_msg(event)) };
                this.handler.failed(Failure::Event(name));
            }
            _ => (),
        }
    }
}
