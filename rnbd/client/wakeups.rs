// SPDX-License-Identifier: GPL-2.0

//! How RTRS, sysfs and the I/O path wake a session's threads, and a disk's keeper.

use base::prelude::*;
use block::mq::Backlog;

#[pin_data]
pub(crate) struct Wakeups {
    pub(crate) backlog: Arc<Backlog>,
    #[pin]
    pub(crate) watch: Bell,
    #[pin]
    pub(crate) admin: Bell,
    /// Some device may have to be reopened.
    pub(crate) must_scan: Atomic<bool>,
    /// Counts the times that the server has said that something has changed, or acted as if it had.
    notices: Atomic<u32>,
    /// The watching thread looks at every device of its own accord, for some `io_timeout`.
    pub(crate) timing: Atomic<bool>,
    pub(crate) stopping: Atomic<bool>,
}

impl Wakeups {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = try_pin_init!(Self {
            backlog: Backlog::new()?,
            watch <- Bell::new(),
            admin <- Bell::new(),
            must_scan: Atomic::new(false),
            notices: Atomic::new(0),
            timing: Atomic::new(false),
            stopping: Atomic::new(false),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn wake_both(&self) {
        self.must_scan.store(true, Release);
        self.watch.ring();
        self.admin.ring();
    }

    /// Any context.
    pub(crate) fn notice(&self) {
        self.notices.fetch_add(1, Release);
        self.admin.ring();
    }

    pub(crate) fn notices(&self) -> u32 {
        self.notices.load(Acquire)
    }
}

impl rtrs_client::Events for Wakeups {
    fn connectivity_changed(&self) {
        self.wake_both();
    }

    fn noticed(&self) {
        self.notice();
    }

    fn room(&self) {
        self.backlog.restart_one();
    }
}

/// Wakes a disk's keeper, without a ring for every write.
pub(crate) struct Alarm {
    pub(crate) bell: Arc<Bell>,
    /// The keeper has no timer running.
    pub(crate) asleep: Atomic<bool>,
    /// It has been told that the pool is filling.
    pub(crate) crowded: Atomic<bool>,
    /// Somebody waits for it to flush.
    pub(crate) hurried: Atomic<bool>,
}

impl Alarm {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            bell: Arc::pin_init(Bell::new(), GFP_KERNEL)?,
            asleep: Atomic::new(false),
            crowded: Atomic::new(false),
            hurried: Atomic::new(false),
        })
    }

    /// A write has got its ticket, which was fully ordered.
    #[inline]
    pub(crate) fn written(&self, is_crowded: bool) {
        let crowds = is_crowded && !self.crowded.load(Relaxed) && !self.crowded.xchg(true, Relaxed);
        if crowds || self.asleep.load(Relaxed) {
            self.asleep.store(false, Relaxed);
            self.bell.ring();
        }
    }
}
