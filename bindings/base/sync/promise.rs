// SPDX-License-Identifier: GPL-2.0

//! A result that one task leaves for another.

use kernel::{
    prelude::*,
    sync::{Arc, SetOnce},
};

use super::Bell;

/// Carries one result to the task that waits for it, which may have given up by then.
#[pin_data]
pub struct Promise<T> {
    result: SetOnce<Result<T>>,
    #[pin]
    given: Bell,
}

impl<T: Copy> Promise<T> {
    /// Makes one that has no result yet.
    pub fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            result: SetOnce::new(),
            given <- Bell::new(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Leaves the result, unless there is one. Any context.
    pub fn give(&self, result: Result<T>) {
        self.result.populate(result);
        self.given.ring();
    }

    /// Waits for the result, once. A fatal signal gives `EINTR`, and the timeout `ETIMEDOUT`.
    pub fn wait(&self, timeout_ms: Option<u64>) -> Result<T> {
        self.given.wait_killable(timeout_ms)?;
        self.result.copy().unwrap_or(Err(ETIMEDOUT))
    }

    /// The same, whatever signals come.
    pub fn wait_uninterruptible(&self, timeout_ms: Option<u64>) -> Result<T> {
        self.given.wait(timeout_ms);
        self.result.copy().unwrap_or(Err(ETIMEDOUT))
    }
}
