// SPDX-License-Identifier: GPL-2.0

//! SUNRPC's half of a transport, and what the other half may ask of it.

use crate::{address, locked::Locked, message::Reply, slot::Slot, sys};
use base::{net::Namespace, prelude::*};
use core::{net::SocketAddr, ptr::NonNull};

pub(crate) const HZ: usize = sys::CONFIG_HZ as usize;

/// What SUNRPC has counted for a transport.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Statistics {
    /// Queries for the server's port.
    pub binds: u64,
    /// Connections made.
    pub connects: u64,
    /// The time that those took.
    pub connect_seconds: u64,
    /// How long the connection has been unused.
    pub idle_seconds: u64,
    /// Messages sent.
    pub sends: u64,
    /// Replies received.
    pub receives: u64,
    /// Replies to no RPC.
    pub bad_xids: u64,
    /// The RPCs on the wire, summed over all sends.
    pub in_flight_sum: u64,
    /// The RPCs that waited for a slot, likewise.
    pub backlog_sum: u64,
    /// Bytes allocated because an RPC outgrew its slot's buffers.
    pub regrown_bytes: u64,
}

/// SUNRPC's half of a transport. Dropping the last reference sleeps.
///
/// # Invariants
///
/// `raw` is from `xprt_alloc`, and ours to free. Its only requests are `slots`. Once `started`,
/// SUNRPC has finished setting it up; from its destruction on, it stays locked.
pub struct Xprt {
    pub(crate) raw: *mut sys::rpc_xprt,
    slots: KVVec<KBox<Slot>>,
    started: Atomic<bool>,
    pub(crate) regrown_bytes: Atomic<u64>,
    /// How many are waiting or being served.
    pub(crate) callbacks: Atomic<u32>,
}

// SAFETY: SUNRPC's calls work from any task, and take the locks that they need.
unsafe impl Send for Xprt {}
// SAFETY: As above.
unsafe impl Sync for Xprt {}

impl Xprt {
    /// Allocates a block of `size` bytes that begins with the C structure.
    pub(crate) fn new(namespace: &Namespace, size: usize, slots: usize) -> Result<Arc<Self>> {
        let count = slots.try_into()?;
        if size < size_of::<sys::rpc_xprt>() || !(1..=1 << 16).contains(&count) {
            return Err(EINVAL);
        }
        // SAFETY: The namespace is live, and the block is large enough.
        let raw = unsafe { sys::xprt_alloc(namespace.as_raw(), size, 0, count) };
        let mut this = Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?.as_ptr(),
            slots: KVVec::new(),
            started: Atomic::new(false),
            regrown_bytes: Atomic::new(0),
            callbacks: Atomic::new(0),
        };
        // SAFETY: Nobody else sees it. With these, SUNRPC neither allocates nor frees a request.
        unsafe { ((*raw).min_reqs, (*raw).num_reqs) = (count, count) };
        this.slots.reserve(slots, GFP_KERNEL)?;
        for number in 0..slots {
            this.slots.push(Slot::new(number)?, GFP_KERNEL)?;
        }
        for slot in &this.slots {
            // SAFETY: Nobody else sees either. The slot stays in its box until `drop`.
            unsafe { sys::xprt_add_slot(raw, slot.request()) };
        }
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// How many RPCs it may have at once.
    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    /// Finds the RPC that a reply belongs to. Never sleeps.
    ///
    /// There is none if it has ended, is being sent, or has been claimed already.
    #[inline]
    pub fn claim(&self, xid: u32) -> Option<Reply> {
        // SAFETY: By the type invariant.
        let _locked = unsafe { Locked::new(&raw mut (*self.raw).queue_lock) };
        // SAFETY: We hold the lock.
        let request = NonNull::new(unsafe { sys::xprt_lookup_rqst(self.raw, xid.to_be()) })?;
        // SAFETY: By the type invariant it is one of our slots.
        if !unsafe { Slot::of(request.as_ptr()) }.hold() {
            return None;
        }
        // SAFETY: We hold the lock, so it is still queued.
        unsafe { sys::xprt_pin_rqst(request.as_ptr()) };
        // SAFETY: It is queued, held and pinned.
        Some(unsafe { Reply::new(request) })
    }

    /// Lets that many calls be without a reply: at least one, and at most the slots. A connection
    /// starts with one. Never sleeps.
    pub fn set_credits(&self, credits: usize) {
        // SAFETY: By the type invariant.
        let _locked = unsafe { Locked::new(&raw mut (*self.raw).transport_lock) };
        // SAFETY: We hold the field's lock.
        unsafe { (*self.raw).cwnd = credits.clamp(1, self.slots()) << sys::RPC_CWNDSHIFT };
    }

    /// Holds back all sends until [`Xprt::room`], or until the connection closes. Never sleeps.
    pub fn wait_for_room(&self) {
        // SAFETY: By the type invariant.
        unsafe { sys::xprt_wait_for_buffer_space(self.raw) };
    }

    /// Has sends tried again. Never sleeps.
    pub fn room(&self) {
        if self.has_started() {
            // SAFETY: By the type invariant.
            unsafe { sys::xprt_write_space(self.raw) };
        }
    }

    /// Has [`Transport::close`](crate::Transport::close) called soon, and the RPCs sent again over
    /// another connection. Never sleeps.
    pub fn disconnect(&self) {
        if self.has_started() {
            // SAFETY: By the type invariant its work item is set up, and not queued once destroyed.
            unsafe { sys::xprt_force_disconnect(self.raw) };
        }
    }

    pub(crate) fn has_started(&self) -> bool {
        self.started.load(Acquire)
    }

    pub(crate) fn statistics(&self) -> Statistics {
        // SAFETY: The transport is live. These are plain numbers, and only shown.
        let (counts, last_used, connected) = unsafe {
            (
                (&raw const (*self.raw).stat).read_volatile(),
                (&raw const (*self.raw).last_used).read_volatile(),
                sys::xprt_connected(self.raw),
            )
        };
        let idle = (jiffies().wrapping_sub(last_used) as isize).max(0) as usize;
        Statistics {
            binds: counts.bind_count as u64,
            connects: counts.connect_count as u64,
            connect_seconds: (counts.connect_time / HZ) as u64,
            idle_seconds: if connected { (idle / HZ) as u64 } else { 0 },
            sends: counts.sends as u64,
            receives: counts.recvs as u64,
            bad_xids: counts.bad_xids as u64,
            in_flight_sum: counts.req_u,
            backlog_sum: counts.bklog_u,
            regrown_bytes: self.regrown_bytes.load(Relaxed),
        }
    }
}

impl Drop for Xprt {
    fn drop(&mut self) {
        // SAFETY: SUNRPC never had it or has destroyed it, since the transport held a reference.
        unsafe { address::free(self.raw) };
        // SAFETY: As above. The slots are ours to free.
        unsafe { sys::INIT_LIST_HEAD(&raw mut (*self.raw).free) };
        // SAFETY: As above.
        unsafe { sys::xprt_free(self.raw) };
    }
}

fn jiffies() -> usize {
    // SAFETY: It is an aligned word that anybody may read.
    unsafe { (&raw const sys::jiffies).read_volatile() }
}

/// An attempt to connect. Every RPC of the transport waits until it has ended, and so does the
/// transport's destruction.
///
/// # Invariants
///
/// We hold the transport's write lock, with the address of `xprt` as the cookie.
pub struct Connecting {
    xprt: Arc<Xprt>,
    result: Result,
}

impl Connecting {
    /// # Safety
    ///
    /// The caller must be the `connect` operation of `xprt`, for `task`.
    pub(crate) unsafe fn new(xprt: &Arc<Xprt>, task: *mut sys::rpc_task) -> Option<Self> {
        xprt.started.store(true, Release);
        let cookie = Arc::as_ptr(xprt).cast_mut().cast();
        // SAFETY: Both are live. This takes the lock over from the task, which has it.
        unsafe { sys::xprt_lock_connect(xprt.raw, task, cookie) }.then(|| Self {
            xprt: xprt.clone(),
            result: Err(ENOTCONN),
        })
    }

    /// The server's address, which an admin can change between connections.
    pub fn server(&self) -> Result<SocketAddr> {
        // SAFETY: By the type invariant.
        unsafe { address::get(self.xprt.raw) }
    }

    /// The network namespace to connect in.
    pub fn namespace(&self) -> &Namespace {
        // SAFETY: The transport holds a reference to it until it is freed.
        unsafe { Namespace::from_raw((*self.xprt.raw).xprt_net) }
    }

    /// The longest pause between attempts that the transport's user can bear.
    pub fn longest_pause_ms(&self) -> u64 {
        // SAFETY: The transport is live, and this is a plain number.
        let most = unsafe { (&raw const (*self.xprt.raw).max_reconnect_timeout).read_volatile() };
        (most as u64).saturating_mul(1000) / HZ as u64
    }

    /// Ends the attempt. `ECONNREFUSED`, `EHOSTUNREACH` and `ETIMEDOUT` fail only RPCs that do not
    /// wait for a server. `ENETUNREACH` and `ENETDOWN` also fail those of a mount with
    /// `fatal_neterrors`, and most other errors fail all.
    pub fn finish(mut self, result: Result) {
        self.result = result;
    }

    /// Starts a connection's credits afresh, and counts it.
    fn connected(&self) {
        let raw = self.xprt.raw;
        self.xprt.set_credits(1);
        // SAFETY: The transport is live.
        let _locked = unsafe { Locked::new(&raw mut (*raw).transport_lock) };
        for slot in &self.xprt.slots {
            // SAFETY: We hold the field's lock. Clearing a free slot stores the same value.
            unsafe { (&raw mut (*slot.request()).rq_cong).write_volatile(0) };
        }
        // SAFETY: We hold both of the locks that these fields are changed under.
        unsafe {
            (*raw).cong = 0;
            (*raw).connect_cookie = (*raw).connect_cookie.wrapping_add(1);
            (*raw).stat.connect_count += 1;
            (*raw).stat.connect_time += jiffies().wrapping_sub((*raw).stat.connect_start);
        }
        // SAFETY: The transport is live.
        unsafe { sys::xprt_set_connected(raw) };
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if self.result.is_ok() {
            self.connected();
        }
        let (raw, cookie) = (self.xprt.raw, Arc::as_ptr(&self.xprt).cast_mut().cast());
        // SAFETY: The transport is live.
        unsafe { sys::xprt_clear_connecting(raw) };
        // SAFETY: By the type invariant.
        unsafe { sys::xprt_unlock_connect(raw, cookie) };
        let status = self.result.err().unwrap_or(EAGAIN);
        // SAFETY: Its memory is live. If it has been destroyed just now, its queues are empty.
        unsafe { sys::xprt_wake_pending_tasks(raw, status.to_errno()) };
    }
}
