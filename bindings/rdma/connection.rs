// SPDX-License-Identifier: GPL-2.0

//! The owning half of a connection: creating its queues, and tearing them down in order.

use crate::{
    dma_buffer::DmaBuffer,
    drain::poll_until,
    receive::{ReceiveRing, BATCH, MAX_FIRST},
    send::MAX_SEGMENTS,
    soft_poller::Stopped,
    sys, Handler, Id, ProtectionDomain, QueuePair,
};
use base::prelude::*;
use core::{mem, ptr};
use kernel::error::{from_err_ptr, to_result};

/// How long a sender pauses when it finds no receive posted: 0.64 ms, not the default 655 ms.
const RNR_TIMER: u8 = 12;
/// The most that the three bits of a count of retries can say.
const MOST_RETRIES: u8 = 7;

/// Where a queue pair's completions are handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polling {
    /// In a soft interrupt. Handlers must not sleep.
    SoftIrq,
    /// On a workqueue. Handlers may sleep.
    Workqueue,
    /// In [`QueuePair::poll`], with no interrupt. Handlers must not sleep.
    Direct,
}

/// The shape of a queue pair. Sizes beyond the device's limits are lowered to them.
#[non_exhaustive]
pub struct Config<'a> {
    /// The protection domain.
    pub domain: &'a Arc<ProtectionDomain>,
    /// Where completions are handled.
    pub polling: Polling,
    /// The send queue's size, which is rounded down to a power of two.
    pub send_depth: usize,
    /// The most pieces that one work request gathers.
    pub send_segments: usize,
    /// Messages up to this size are copied into the work request, where that is known to work.
    pub inline_len: u32,
    /// How many receives stay posted. Beyond that, the peer's adapter waits and retries.
    pub receive_depth: usize,
    /// The completion vector, modulo their number.
    pub vector: usize,
    /// How often the adapter resends to a silent peer before it fails, up to 7.
    ///
    /// Only rxe takes 7 to mean for ever. Each resend waits for the route's ACK timeout.
    pub retries: u8,
    /// Whether the peer may do RDMA reads, of what [`share`](crate::DmaPayload::share) opens.
    pub peer_reads: bool,
}

impl<'a> Config<'a> {
    /// A small queue pair.
    pub fn new(domain: &'a Arc<ProtectionDomain>, polling: Polling) -> Self {
        Self {
            domain,
            polling,
            send_depth: 64,
            send_segments: 1,
            inline_len: 64,
            receive_depth: 64,
            vector: 0,
            retries: MOST_RETRIES,
            peer_reads: false,
        }
    }

    /// The depths of the send queue and of the receive ring.
    pub fn depths(&self) -> Result<(usize, usize)> {
        let limits = self.domain.limits();
        // Each queue keeps a slot for its drain, and the receive queue some for its first buffers.
        let most = limits.entries_per_queue().saturating_sub(1 + MAX_FIRST);
        let sends = self.send_depth.max(BATCH).min(most);
        let receives = self.receive_depth.saturating_add(2 * BATCH - 1).min(most);
        if sends < BATCH {
            return Err(EOPNOTSUPP);
        }
        Ok((1 << sends.ilog2(), receives / BATCH * BATCH))
    }

    /// The parameters of a connection that starts no RDMA read, and waits for ever for a receive.
    pub(crate) fn parameters(&self, private_data: &[u8]) -> Result<sys::rdma_conn_param> {
        Ok(sys::rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: private_data.len().try_into()?,
            responder_resources: match self.peer_reads {
                true => self.domain.limits().peer_reads.min(u8::MAX.into()) as u8,
                false => 0,
            },
            retry_count: self.retries.min(MOST_RETRIES),
            rnr_retry_count: 7,
            ..Default::default()
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Open,
    /// It takes no posts. If it still has a queue pair, the markers are on that.
    Draining,
    Closed,
}

/// A queue pair and its completion queue, while they are being made and unmade. It is for a
/// reliable connection or for datagrams, as its id is.
///
/// Every call sleeps, and so does dropping it. None may come from its own handlers.
///
/// # Invariants
///
/// `cq` and `qp` are each null or live. The id of `shared` is live. The domain counts the queue
/// pair until it is `Stage::Closed`. `stopped` is set exactly while `cq` is live and its soft
/// interrupt is stopped.
pub struct Queues<H: Handler> {
    shared: Arc<QueuePair<H>>,
    domain: Arc<ProtectionDomain>,
    reliable: bool,
    polling: Polling,
    receive_depth: usize,
    cq: *mut sys::ib_cq,
    stopped: Option<Stopped>,
    qp: *mut sys::ib_qp,
    stage: Stage,
}

// SAFETY: Verbs objects may be used and destroyed by any task.
unsafe impl<H: Handler> Send for Queues<H> {}
// SAFETY: `shared` and `domain` are `Sync`, and drivers lock a queue pair themselves.
unsafe impl<H: Handler> Sync for Queues<H> {}

impl<H: Handler> Queues<H> {
    /// Gives `id` a queue pair.
    ///
    /// # Safety
    ///
    /// `id` must be bound to a device, have no queue pair, and outlive the result, which must not
    /// be leaked. If it is for datagrams, nothing but datagrams may be added to the send queue.
    pub unsafe fn new(
        id: *mut sys::rdma_cm_id,
        config: &Config<'_>,
        handler: H,
        state: H::State,
    ) -> Result<Self> {
        let domain = config.domain;
        // SAFETY: The caller vouches for `id`.
        let (device, qp_type) = unsafe { ((*id).device, (*id).qp_type) };
        if device != domain.device() {
            return Err(EXDEV);
        }
        let reliable = qp_type == sys::ib_qp_type_IB_QPT_RC;
        if reliable {
            // SAFETY: The id is a live one for a reliable connection.
            to_result(unsafe { sys::rdma_set_min_rnr_timer(id, RNR_TIMER) })?;
        }
        let (send_depth, receive_depth) = config.depths()?;
        let shared = QueuePair::new(id, domain, send_depth, handler, state)?;
        domain.activate()?;
        let mut this = Self {
            shared,
            domain: domain.clone(),
            reliable,
            polling: config.polling,
            receive_depth,
            cq: ptr::null_mut(),
            stopped: None,
            qp: ptr::null_mut(),
            stage: Stage::Open,
        };
        let context = Arc::as_ptr(&this.shared).cast_mut().cast();

        let segments = config.send_segments.min(domain.limits().send_segments);
        let capacity = sys::ib_qp_cap {
            max_send_wr: send_depth as u32 + 1,
            max_recv_wr: (receive_depth + 1 + MAX_FIRST) as u32,
            max_send_sge: segments.clamp(1, MAX_SEGMENTS) as u32,
            max_recv_sge: 1,
            max_inline_data: config.inline_len.min(domain.adapter.inline_len),
            max_rdma_ctxs: 0,
        };
        // SAFETY: The device is registered and the name static. `drop` frees the queue before its
        // context, and the context's domain.
        this.cq = from_err_ptr(unsafe {
            sys::__ib_alloc_cq(
                domain.device(),
                context,
                (capacity.max_send_wr + capacity.max_recv_wr) as c_int,
                config
                    .vector
                    .checked_rem(domain.limits().vectors)
                    .unwrap_or(0) as c_int,
                match config.polling {
                    Polling::SoftIrq => sys::ib_poll_context_IB_POLL_SOFTIRQ,
                    Polling::Workqueue => sys::ib_poll_context_IB_POLL_WORKQUEUE,
                    Polling::Direct => sys::ib_poll_context_IB_POLL_DIRECT,
                },
                c"rdma_rust_verbs".as_char_ptr(),
            )
        })?;

        let create = |cap: sys::ib_qp_cap| {
            let mut attributes = sys::ib_qp_init_attr {
                event_handler: Some(QueuePair::<H>::event),
                qp_context: context,
                send_cq: this.cq,
                recv_cq: this.cq,
                cap,
                sq_sig_type: sys::ib_sig_type_IB_SIGNAL_REQ_WR,
                qp_type,
                ..Default::default()
            };
            // SAFETY: The id has no queue pair. `drop` destroys the new one before its domain,
            // completion queue and context.
            to_result(unsafe { sys::rdma_create_qp(id, domain.pd(), &mut attributes) })?;
            // Some drivers grant less inline data than is asked for, and still succeed.
            let inline = attributes.cap.max_inline_data.min(cap.max_inline_data);
            Ok::<_, Error>((cap.max_send_sge, inline))
        };
        // No attribute says how much inline data a driver takes, or whether the
        // most gather entries still fit a work request beside what a registration needs.
        let mut modest = capacity;
        modest.max_send_sge = (capacity.max_send_sge).min(domain.limits().sure_segments() as u32);
        let mut least = modest;
        least.max_inline_data = 0;
        let (segments, inline) =
            (create(capacity).or_else(|_| create(modest))).or_else(|_| create(least))?;
        // SAFETY: The id is live, and only we change its queue pair.
        this.qp = unsafe { (*id).qp };

        // SAFETY: It was created with these limits, and `close` shuts it first.
        unsafe {
            this.shared
                .open(this.qp, segments as usize, inline as usize)
        };
        if config.polling == Polling::Direct {
            this.shared.pollable.store(this.cq, Release);
        }
        Ok(this)
    }

    /// The queue pair, which is live until `close`.
    pub fn qp(&self) -> *mut sys::ib_qp {
        self.qp
    }

    /// The part that others may share.
    pub fn queue_pair(&self) -> &Arc<QueuePair<H>> {
        &self.shared
    }

    /// Starts to receive into `buffers`; once per queue pair.
    ///
    /// # Safety
    ///
    /// Their number must be a multiple of [`BATCH`] that fits the receive queue. They must not
    /// overlap, and nothing else may use their memory until `close` has returned.
    pub unsafe fn receive_into(&self, buffers: KVVec<DmaBuffer>) -> Result {
        // SAFETY: By the caller's promise.
        let ring = unsafe { ReceiveRing::over(QueuePair::<H>::RECEIVE_DONE, buffers) };
        self.shared.receive(ring)
    }

    /// Afterwards the adapter touches no memory for this queue pair, and no completion is handled.
    /// One that may be `connected` is disconnected first.
    pub fn close(&mut self, connected: bool) {
        self.begin_close(connected);
        poll_until(|| self.finish_close());
    }

    /// Stops posts, and has the adapter flush both queues.
    fn begin_close(&mut self, connected: bool) {
        if self.stage != Stage::Open {
            return;
        }
        self.stage = Stage::Draining;
        self.shared.shut();
        if self.qp.is_null() {
            return;
        }
        if self.polling == Polling::Direct {
            // An open direct queue is pollable unless somebody is polling it, which is never long.
            poll_until(|| !(self.shared.pollable.xchg(ptr::null_mut(), Acquire)).is_null());
        }
        if connected {
            // SAFETY: The id is live. This fails harmlessly if the set-up never got that far.
            unsafe { sys::rdma_disconnect(self.shared.id) };
        }

        let mut error = sys::ib_qp_attr {
            qp_state: sys::ib_qp_state_IB_QPS_ERR,
            ..Default::default()
        };
        let mask = sys::ib_qp_attr_mask_IB_QP_STATE as c_int;
        // SAFETY: The queue pair is live.
        let marked = to_result(unsafe { sys::ib_modify_qp(self.qp, &mut error, mask) })
            // SAFETY: It is in the error state and shut, and `drop` frees its completion queue
            // before `shared`.
            .and_then(|()| unsafe { self.shared.markers.post(self.qp, self.reliable) });
        if marked.is_err() {
            // Each queue has a spare slot, so the adapter is broken. Only this can still stop it.
            self.destroy();
        }
    }

    /// Ends a close that has begun, if the flush is over. Returns whether it is closed.
    fn finish_close(&mut self) -> bool {
        if self.stage == Stage::Draining && !self.qp.is_null() {
            if self.polling == Polling::Direct {
                // SAFETY: The queue is live, and `begin_close` has taken it from all other pollers.
                unsafe { sys::ib_process_cq_direct(self.cq, c_int::MAX) };
            }
            // All completions share one queue, so no handler runs after the last marker's.
            if !self.shared.markers.have_passed() {
                return false;
            }
            if !self.reliable {
                // Its send queue has had no marker.
                self.destroy();
            }
        }
        if self.stage == Stage::Draining {
            self.stop_poller();
            self.stage = Stage::Closed;
            self.domain.deactivate();
        }
        self.stage == Stage::Closed
    }

    fn stop_poller(&mut self) {
        if self.polling == Polling::SoftIrq && !self.cq.is_null() && self.stopped.is_none() {
            // SAFETY: The queue is live, has such a poller, and has not been stopped.
            self.stopped = Some(unsafe { Stopped::new(self.cq) });
        }
    }

    fn destroy(&mut self) {
        if !mem::replace(&mut self.qp, ptr::null_mut()).is_null() {
            // SAFETY: The id is live and has this queue pair, which takes no more posts.
            unsafe { sys::rdma_destroy_qp(self.shared.id) };
        }
        self.stop_poller();
        let cq = mem::replace(&mut self.cq, ptr::null_mut());
        if cq.is_null() {
            return;
        }
        if let Some(stopped) = self.stopped.take() {
            // SAFETY: By the type invariant.
            unsafe { stopped.release(cq) };
        }
        if self.polling == Polling::Workqueue {
            // `ib_free_cq` only cancels the work, and on most drivers a late interrupt can then
            // queue it again.
            // SAFETY: The queue is live, and is polled by its work.
            unsafe { sys::cq_work_disable(cq) };
        }
        // SAFETY: Its only queue pair is gone, and no poller runs or can start.
        unsafe { sys::ib_free_cq(cq) };
    }
}

impl<H: Handler> Drop for Queues<H> {
    fn drop(&mut self) {
        self.close(false);
        self.destroy();
    }
}

/// Owns a reliable connection: its id, queue pair and completion queue.
///
/// Every call sleeps, and so does dropping it. None may come from the connection's own handlers.
pub struct Connection<H: Handler> {
    // Declared first, since the queue pair belongs to the id.
    queues: Queues<H>,
    id: Id,
}

impl<H: Handler> Connection<H> {
    /// Creates the queues for an `id` whose route is resolved, and asks the peer to connect.
    pub fn connect(
        id: Id,
        config: &Config<'_>,
        handler: H,
        state: H::State,
        private_data: &[u8],
    ) -> Result<Self> {
        let mut parameters = config.parameters(private_data)?;
        // SAFETY: The id has a device, and no queue pair since only a `Connection` gives it one.
        // The two are joined at once.
        let queues = unsafe { Queues::new(id.bound()?, config, handler, state) }?;
        let this = Self::join(queues, id);
        // SAFETY: The id is live, and the call copies the parameters.
        to_result(unsafe { sys::rdma_connect(this.id.as_raw(), &mut parameters) })?;
        Ok(this)
    }

    pub(crate) fn join(queues: Queues<H>, id: Id) -> Self {
        Self { queues, id }
    }

    /// The part that others may share.
    pub fn queue_pair(&self) -> &Arc<QueuePair<H>> {
        &self.queues.shared
    }

    /// Starts to receive messages of up to `len` bytes; once per connection.
    ///
    /// Unless `first_len` is zero, it is the limit for the very first message.
    pub fn receive(&self, first_len: usize, len: usize) -> Result {
        self.receive_after([first_len, 0], len)
    }

    /// The same, with a limit for each of the first two messages. A zero is passed over.
    pub fn receive_after(&self, first: [usize; MAX_FIRST], len: usize) -> Result {
        let queues = &self.queues;
        let (domain, count) = (&queues.domain, queues.receive_depth);
        let ring = ReceiveRing::new(domain, QueuePair::<H>::RECEIVE_DONE, first, count, len)?;
        queues.shared.receive(ring)
    }

    /// Stops posts, disconnects and drains. Afterwards the adapter touches no memory for this
    /// connection, and no completion handler runs.
    pub fn close(&mut self) {
        self.queues.close(true);
    }

    /// Closes `all`, which are connections or options of them, in about the time that one takes.
    pub fn close_all<T>(all: &mut [T])
    where
        for<'a> &'a mut T: Into<Option<&'a mut Self>>,
    {
        for connection in all.iter_mut().filter_map(Into::into) {
            connection.queues.begin_close(true);
        }
        poll_until(|| {
            // Each is polled every time: irdma flushes only into a completion queue that is empty.
            let mut closed = true;
            for connection in all.iter_mut().filter_map(Into::into) {
                closed &= connection.queues.finish_close();
            }
            closed
        });
    }
}

impl<H: Handler> Drop for Connection<H> {
    fn drop(&mut self) {
        self.close();
    }
}
