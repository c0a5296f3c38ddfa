// SPDX-License-Identifier: GPL-2.0

//! What a transport's senders, completion handlers and owner share.

use crate::{counters::Counters, exchange::Exchange};
use base::sync::Bell;
use kernel::{
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
};
use rdma::Handler;
use sunrpc::{Connecting, Xprt};

/// What SUNRPC wants of the owner.
#[derive(Default)]
pub(crate) struct Commands {
    pub(crate) connect: Option<Connecting>,
    pub(crate) stop: bool,
}

#[pin_data]
pub(crate) struct Shared<H: Handler> {
    pub(crate) xprt: Arc<Xprt>,
    pub(crate) counters: Arc<Counters>,
    /// Wakes the owner.
    pub(crate) bell: Arc<Bell>,
    #[pin]
    pub(crate) commands: SpinLock<Commands>,
    /// That of the connection, from its set-up until it has been drained.
    #[pin]
    pub(crate) exchange: SpinLock<Option<KBox<Exchange<H>>>>,
}

impl<H: Handler> Shared<H> {
    pub(crate) fn new(xprt: Arc<Xprt>) -> Result<Arc<Self>> {
        let counters = Arc::new(Counters::default(), GFP_KERNEL)?;
        let bell = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let shared = pin_init!(Self {
            xprt,
            counters,
            bell,
            commands <- new_spinlock!(Commands::default()),
            exchange <- new_spinlock!(None),
        });
        Arc::pin_init(shared, GFP_KERNEL)
    }

    /// Runs `f` under the lock, if there is a connection that has not failed.
    #[inline]
    pub(crate) fn with<R>(&self, f: impl FnOnce(&mut Exchange<H>) -> R) -> Option<R> {
        let mut exchange = self.exchange.lock();
        let exchange = exchange.as_deref_mut()?;
        (!exchange.health.has_failed()).then(|| f(exchange))
    }
}
