// SPDX-License-Identifier: GPL-2.0

//! Sleeping until one of ib_core's or rdma_cm's handlers has an answer.

use crate::{Event, Health, Watcher};
use base::sync::Bell;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

/// Passes an answer from a handler in process context to the one task that waits for it.
#[pin_data]
pub(super) struct Waiter<T> {
    #[pin]
    pub(super) health: Health,
    #[pin]
    answer: Mutex<Option<T>>,
}

impl<T: Unpin> Waiter<T> {
    pub(super) fn new() -> Result<Arc<Self>> {
        let bell = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let this = pin_init!(Self {
            health <- Health::new(bell),
            answer <- new_mutex!(None),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Gives the answer, unless another has not been taken yet.
    pub(super) fn offer(&self, answer: T) {
        self.answer.lock().get_or_insert(answer);
        self.health.bell.ring();
    }

    pub(super) fn take(&self, timeout_ms: u64) -> Result<T> {
        let answer = || Ok(self.answer.lock().take());
        (self.health.wait_for(timeout_ms, "an answer", answer)).map_err(|cause| cause.error)
    }
}

/// Answers when an address or a route has been found.
impl Watcher for Waiter<()> {
    fn event(&self, event: Event<'_>) {
        match event {
            Event::AddressResolved | Event::RouteResolved => self.offer(()),
            _ => self.health.watch(&event),
        }
    }
}
