// SPDX-License-Identifier: GPL-2.0

//! A link as the session's handler sees it.

use crate::Address;
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        Arc,
    },
};
use rtrs::{proto::connect::Request, Cause, Health};

/// Why a link is closed, or a connection refused, at the word of the session's handler.
pub(crate) const BARRED: Cause = Cause::new(
    EACCES,
    "the allow-list has no rule for this path's address, for a device that the session has open",
);

struct Inner {
    request: Request,
    client: Address,
    health: Arc<Health>,
    barred: Atomic<bool>,
    /// The client is to be told to look at its session again.
    news: Atomic<bool>,
}

/// One link of a client's path. A reconnect makes another.
///
/// It holds none of the link's buffers, connections or devices, and may be dropped in any context.
#[derive(Clone)]
pub struct Path(Arc<Inner>);

impl Path {
    pub(crate) fn new(request: Request, client: Address, health: Arc<Health>) -> Result<Self> {
        let inner = Inner {
            request,
            client,
            health,
            barred: Atomic::new(false),
            news: Atomic::new(false),
        };
        Ok(Self(Arc::new(inner, GFP_KERNEL)?))
    }

    /// The client's address.
    pub fn address(&self) -> Address {
        self.0.client
    }

    /// The number that the client has drawn for its session. It keeps it across reconnects.
    pub fn session_uuid(&self) -> [u8; 16] {
        self.0.request.session
    }

    /// Whether the client had tried to connect this path before.
    pub fn is_reconnect(&self) -> bool {
        // Both the C client and ours count from 1.
        self.0.request.attempt != 1
    }

    /// Whether the link has not failed.
    pub fn is_up(&self) -> bool {
        !self.0.health.has_failed()
    }

    /// Whether both stand for the same link.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Closes the link because its address has no right to the session. Never sleeps.
    pub fn bar(&self) {
        self.0.health.fail(BARRED);
        self.0.barred.store(true, Release);
    }

    /// Tells the client to look at its session again. Never sleeps.
    ///
    /// A client that has agreed on no extension is not told.
    pub fn notify(&self) {
        self.0.news.xchg(true, Full);
        self.0.health.bell.ring();
    }

    #[inline]
    pub(crate) fn is_barred(&self) -> bool {
        self.0.barred.load(Acquire)
    }

    /// Whether [`Path::notify`] has been called since this was last.
    pub(crate) fn take_news(&self) -> bool {
        self.0.news.xchg(false, Full)
    }
}
