// SPDX-License-Identifier: GPL-2.0

//! Whether a set of connections still works, as handlers tell its owner.

use super::cause::Cause;
use base::prelude::*;
use rdma::{Event, Handler, QueuePair, SendQueue};

/// The first failure of a set of connections that share an owner, and their signs of life.
#[pin_data]
pub struct Health {
    /// Wakes the owner.
    pub bell: Arc<Bell>,
    failed: Atomic<bool>,
    heard: Atomic<bool>,
    disconnected: Atomic<bool>,
    #[pin]
    cause: SpinLockIrq<Option<Cause>>,
}

impl Health {
    /// Starts healthy.
    pub fn new(bell: Arc<Bell>) -> impl PinInit<Self> {
        pin_init!(Self {
            bell,
            failed: Atomic::new(false),
            heard: Atomic::new(true),
            disconnected: Atomic::new(false),
            cause <- base::shared_spinlock_irq!(None, "dial::Health"),
        })
    }

    /// Has the owner close the connections. The first cause stands. Any context.
    #[cold]
    pub fn fail(&self, cause: Cause) {
        self.cause.lock().get_or_insert(cause);
        self.failed.xchg(true, Full);
        self.bell.ring();
    }

    /// Fails if `result` is an error.
    #[inline]
    pub fn require(&self, result: Result<(), Cause>) {
        if let Err(cause) = result {
            self.fail(cause);
        }
    }

    /// Fails if `event` means that a connection is of no more use.
    pub fn watch(&self, event: &Event<'_>) {
        self.fail(match *event {
            Event::AddressResolved | Event::RouteResolved | Event::Established(_) => return,
            Event::Unresolved(text) => Cause::with_text(EHOSTUNREACH, "no way to the server", text),
            Event::Rejected(_, reason) => Cause::refused(reason),
            Event::Disconnected => {
                self.disconnected.xchg(true, Full);
                Cause::new(ECONNRESET, "the peer disconnected")
            }
            Event::DeviceRemoved => Cause::new(ECONNABORTED, "the RDMA device was removed"),
            Event::Failed(text) => Cause::with_text(ECONNRESET, "the connection failed", text),
        });
    }

    /// Whether the peer has closed a connection, or has confirmed that we did.
    pub fn is_disconnected(&self) -> bool {
        self.disconnected.load(Relaxed)
    }

    /// Something has arrived from the peer.
    #[inline]
    pub fn heard(&self) {
        // Reading first keeps the cache line shared between CPUs.
        if !self.heard.load(Relaxed) {
            self.heard.store(true, Relaxed);
        }
    }

    /// Whether something has arrived since the last call.
    pub fn take_heard(&self) -> bool {
        self.heard.xchg(false, Relaxed)
    }

    /// Whether [`Health::fail`] has been called.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// The first failure, if any.
    pub fn check(&self) -> Result<(), Cause> {
        self.cause.lock().map_or(Ok(()), Err)
    }

    /// For the owner: sleeps until `ready` has a result, the connections fail, or time is up.
    pub fn wait_for<T>(
        &self,
        timeout_ms: u64,
        what: &'static str,
        mut ready: impl FnMut() -> Result<Option<T>, Cause>,
    ) -> Result<T, Cause> {
        let deadline = now_ms().saturating_add(timeout_ms);
        loop {
            self.check()?;
            if let Some(result) = ready()? {
                return Ok(result);
            }
            match deadline.saturating_sub(now_ms()) {
                0 => return Err(Cause::with_text(ETIMEDOUT, "timed out waiting for", what)),
                left => self.bell.wait(Some(left)),
            };
        }
    }

    /// For the owner: sleeps until `queue_pair` has that much `room`, and lets `post` use it.
    ///
    /// The connection's handler must ring the bell when room returns.
    pub fn post<H: Handler, T>(
        &self,
        queue_pair: &QueuePair<H>,
        room: usize,
        timeout_ms: u64,
        mut post: impl FnMut(&mut SendQueue<'_>) -> Result<T>,
    ) -> Result<T, Cause> {
        self.wait_for(timeout_ms, "room in the send queue", || {
            let posted = queue_pair.with(|queue, _| (queue.room() >= room).then(|| post(queue)));
            Ok(posted.ok_or(ENOTCONN)?.transpose()?)
        })
    }
}
