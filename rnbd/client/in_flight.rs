// SPDX-License-Identifier: GPL-2.0

//! The requests that a disk has given to RTRS, and how it gives up on them.

use base::prelude::*;
use core::num::NonZeroU32;
use rtrs_client::{Share, Transport};

/// How long the adapters get to let go of abandoned requests, before their paths are closed.
const RELEASE_MS: u64 = 2000;
/// How often they are asked meanwhile.
pub(crate) const ABANDON_POLL_MS: u64 = 20;

pub(crate) struct InFlight {
    transport: Arc<Transport>,
    /// Tells them from those of the session's other disks.
    pub(crate) share: NonZeroU32,
    count: Atomic<usize>,
    /// Since when they are being abandoned, or zero.
    abandoning: Atomic<u64>,
}

impl InFlight {
    pub(crate) fn new(transport: Arc<Transport>) -> Self {
        static SHARES: Atomic<u32> = Atomic::new(0);

        Self {
            transport,
            share: NonZeroU32::MIN.saturating_add(SHARES.fetch_add(1, Relaxed)),
            count: Atomic::new(0),
            abandoning: Atomic::new(0),
        }
    }

    /// Counts a request, before it looks whether its disk is connected.
    #[inline]
    pub(crate) fn begin(&self) -> Share {
        let (number, in_flight) = (self.share, self.count.fetch_add(1, Full));
        Share { number, in_flight }
    }

    #[inline]
    pub(crate) fn end(&self) {
        self.count.fetch_sub(1, Release);
    }

    /// Whether there are none. If the disk has been disconnected, there will be none.
    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(Acquire) == 0
    }

    /// The age of the oldest. One that was abandoned counts until it can no longer start.
    pub(crate) fn oldest_ms(&self) -> Option<u64> {
        self.transport.oldest_ms(self.share).map(u64::from)
    }

    /// Fails those of a disk that is disconnected, and returns whether all have ended.
    ///
    /// Until they have, it must be called again every [`ABANDON_POLL_MS`].
    pub(crate) fn abandon(&self) -> bool {
        let now = now_ms().max(1);
        let since = self
            .abandoning
            .cmpxchg(0, now, Relaxed)
            .err()
            .unwrap_or(now);
        (self.transport).abandon(self.share, now.saturating_sub(since) >= RELEASE_MS);
        self.is_empty()
    }

    /// Whether the server may yet start one that was abandoned.
    pub(crate) fn has_abandoned(&self) -> bool {
        self.abandoning.load(Relaxed) != 0 && self.oldest_ms().is_some()
    }

    /// The disk goes on.
    pub(crate) fn resume(&self) {
        self.abandoning.store(0, Relaxed);
    }
}
