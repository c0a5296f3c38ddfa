// SPDX-License-Identifier: GPL-2.0

//! Sleeping until one of ib_core's or rdma_cm's handlers has an answer.

use base::prelude::*;
use rdma::{Event, Watcher};

/// Passes an answer from a handler in process context to the one task that waits for it.
#[pin_data]
pub(crate) struct Waiter<T> {
    #[pin]
    bell: Bell,
    #[pin]
    answer: Mutex<Option<Result<T>>>,
}

impl<T: Unpin> Waiter<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            bell <- Bell::new(),
            answer <- new_mutex!(None),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Gives the answer, unless another has not been taken yet.
    pub(crate) fn offer(&self, answer: T) {
        self.answer.lock().get_or_insert(Ok(answer));
        self.bell.ring();
    }

    /// Makes every later wait fail. The first error stands.
    pub(crate) fn fail(&self, error: Error) {
        let mut answer = self.answer.lock();
        if !matches!(*answer, Some(Err(_))) {
            *answer = Some(Err(error));
        }
        self.bell.ring();
    }

    pub(crate) fn take(&self, timeout_ms: u64) -> Result<T> {
        let deadline = now_ms().saturating_add(timeout_ms);
        loop {
            let mut answer = self.answer.lock();
            if let Some(Err(error)) = *answer {
                return Err(error);
            }
            if let Some(answer) = answer.take() {
                return answer;
            }
            drop(answer);
            match deadline.saturating_sub(now_ms()) {
                0 => return Err(ETIMEDOUT),
                left => self.bell.wait(Some(left)),
            };
        }
    }
}

/// Answers when an address or a route has been found.
impl Watcher for Waiter<()> {
    fn event(&self, event: Event<'_>) {
        match event {
            Event::AddressResolved | Event::RouteResolved => self.offer(()),
            Event::Unresolved(_) => self.fail(EHOSTUNREACH),
            Event::DeviceRemoved => self.fail(ECONNABORTED),
            _ => self.fail(ECONNRESET),
        }
    }
}
