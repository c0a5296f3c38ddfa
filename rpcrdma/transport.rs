// SPDX-License-Identifier: GPL-2.0

//! One transport, as SUNRPC calls it.

use crate::{
    counters::Counters,
    exchange::Exchange,
    owner, params,
    proto::{terms::Terms, PLAIN_HEADER},
};
use base::{
    sync::Bell,
    thread::{without_io, Thread},
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    seq_file::SeqFile,
    sync::{new_spinlock, Arc, SpinLock},
};
use rdma::Cause;
use sunrpc::{Call, Connecting, Outgoing, Statistics, Transport, Xprt};

/// What SUNRPC wants of the owner.
#[derive(Default)]
pub(crate) struct Wishes {
    pub(crate) connect: Option<Connecting>,
    pub(crate) stop: bool,
}

/// What senders, completion handlers and the connection's owner share.
#[pin_data]
pub(crate) struct Shared {
    pub(crate) xprt: Arc<Xprt>,
    pub(crate) counters: Counters,
    /// Wakes the owner.
    pub(crate) bell: Arc<Bell>,
    #[pin]
    pub(crate) wishes: SpinLock<Wishes>,
    /// That of the connection, from its set-up until it has been drained.
    #[pin]
    pub(crate) exchange: SpinLock<Option<KBox<Exchange>>>,
}

impl Shared {
    /// Runs `f` under the lock, if there is a connection that has not failed.
    #[inline]
    pub(crate) fn with<R>(&self, f: impl FnOnce(&mut Exchange) -> R) -> Option<R> {
        let mut exchange = self.exchange.lock();
        let exchange = exchange.as_deref_mut()?;
        (!exchange.link.health.has_failed()).then(|| f(exchange))
    }
}

pub(crate) struct Rdma {
    shared: Arc<Shared>,
    _owner: Thread,
}

impl Transport for Rdma {
    const IDENT: i32 = 256;
    const NETIDS: [&'static CStr; 2] = [c"rdma", c"rdma6"];
    /// NFS takes its headers off this, and rounds down to a power of two.
    const MAX_PAYLOAD: usize = (1 << 20) + PAGE_SIZE;

    fn slots() -> usize {
        params::slots.get() as usize
    }

    fn new(xprt: Arc<Xprt>) -> Result<Self> {
        let bell = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let shared = pin_init!(Shared {
            xprt,
            counters: Counters::default(),
            bell,
            wishes <- new_spinlock!(Wishes::default()),
            exchange <- new_spinlock!(None),
        });
        let shared = Arc::pin_init(shared, GFP_KERNEL)?;
        let owned = shared.clone();
        // Writeback may be waiting for the connection.
        let run = move || without_io(|| owner::run(&owned));
        Ok(Self {
            shared,
            _owner: Thread::spawn(fmt!("rpcrdma"), run)?,
        })
    }

    fn connect(&self, connecting: Connecting) {
        self.shared.wishes.lock().connect = Some(connecting);
        self.shared.bell.ring();
    }

    fn close(&self) {
        let cause = Cause::new(ECANCELED, "closed by request");
        self.shared
            .with(|exchange| exchange.link.health.fail(cause));
    }

    fn send(&self, call: Call<'_>) -> Result {
        // The call is dropped under the lock, so its reply can always be claimed.
        let sent = self
            .shared
            .with(|exchange| exchange.send(&self.shared, call));
        sent.unwrap_or(Err(ENOTCONN))
    }

    fn answer(&self, answer: Outgoing<'_>) -> Result {
        let sent = self
            .shared
            .with(|exchange| exchange.answer(&self.shared, &answer));
        sent.unwrap_or(Err(ENOTCONN))
    }

    fn recall(&self, slot: usize) {
        // A connection that has failed gives everything back by itself.
        self.shared
            .with(|exchange| exchange.invalidate(&self.shared, slot));
    }

    fn callback_limit(&self) -> usize {
        let terms = self.shared.with(|exchange| exchange.terms);
        let terms = terms.unwrap_or(Terms::LEAST);
        terms.send.min(terms.receive) - PLAIN_HEADER
    }

    fn show(&self, statistics: &Statistics, file: &SeqFile) {
        self.shared.counters.show(statistics, file);
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        // No attempt is under way, since that holds off the transport's destruction.
        self.shared.wishes.lock().stop = true;
        self.close();
        self.shared.bell.ring();
    }
}
