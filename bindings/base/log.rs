// SPDX-License-Identifier: GPL-2.0

//! Rate-limited logging.

use kernel::sync::atomic::{Atomic, Relaxed};

use crate::time::now_ms;

/// The kernel's default limit: ten lines in five seconds.
const BURST: u64 = 10;
const WINDOW_MS: u64 = 5000;

/// The state of one call site.
pub struct Limit {
    window_end: Atomic<u64>,
    calls: Atomic<u64>,
}

impl Limit {
    /// Makes a limit whose first window starts with its first line.
    #[allow(clippy::new_without_default, reason = "only statics are made")]
    pub const fn new() -> Self {
        Self {
            window_end: Atomic::new(0),
            calls: Atomic::new(0),
        }
    }

    /// Returns `None` to drop a line, or else how many dropped lines to report before it.
    #[cold]
    pub fn admit(&self) -> Option<u64> {
        let now = now_ms();
        let end = self.window_end.load(Relaxed);
        if now >= end && (self.window_end.cmpxchg(end, now + WINDOW_MS, Relaxed)).is_ok() {
            return Some(self.calls.xchg(1, Relaxed).saturating_sub(BURST));
        }
        (self.calls.fetch_add(1, Relaxed) < BURST).then_some(0)
    }
}

/// Calls the kernel's `$print` macro, subject to a limit of this call site's own.
#[doc(hidden)]
#[macro_export]
macro_rules! print_limited {
    ($print:ident, $($arg:tt)+) => {{
        static LIMIT: $crate::log::Limit = $crate::log::Limit::new();
        if let Some(dropped) = LIMIT.admit() {
            if dropped != 0 {
                ::kernel::$print!("{} lines like the next were suppressed\n", dropped);
            }
            ::kernel::$print!($($arg)+);
        }
    }};
}

/// Like `pr_err!`, but each call site prints at most ten lines in five seconds. Any context.
#[macro_export]
macro_rules! err_limited {
    ($($arg:tt)+) => { $crate::print_limited!(pr_err, $($arg)+) };
}

/// Like `pr_warn!`, with the limit of [`err_limited!`].
#[macro_export]
macro_rules! warn_limited {
    ($($arg:tt)+) => { $crate::print_limited!(pr_warn, $($arg)+) };
}

/// Like `pr_info!`, with the limit of [`err_limited!`].
#[macro_export]
macro_rules! info_limited {
    ($($arg:tt)+) => { $crate::print_limited!(pr_info, $($arg)+) };
}
