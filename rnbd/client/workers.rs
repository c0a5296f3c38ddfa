// SPDX-License-Identifier: GPL-2.0

//! The two threads that take a session's disks through an outage.
//!
//! One keeps time and never waits for the network. The other talks to the server, which may be
//! silent, and so must not be what a timeout depends on.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base::{
    sync::Bell,
    thread::{without_io, Thread},
    time::now_ms,
};
use block::mq::Backlog;
use kernel::{prelude::*, sync::Arc};

use crate::session::Session;

/// How often a server that refuses a device is asked again while its I/O waits.
const REOPEN_INTERVAL_MS: u64 = 500;

/// What RTRS and sysfs use to wake a session.
#[pin_data]
pub(crate) struct Signals {
    pub(crate) backlog: Arc<Backlog>,
    #[pin]
    pub(crate) watch: Bell,
    #[pin]
    pub(crate) reopen: Bell,
    stopping: AtomicBool,
}

impl Signals {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            try_pin_init!(Self {
                backlog: Backlog::new()?,
                watch <- Bell::new(),
                reopen <- Bell::new(),
                stopping: AtomicBool::new(false),
            }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn wake_both(&self) {
        self.watch.ring();
        self.reopen.ring();
    }
}

impl rtrs_client::Events for Signals {
    fn connectivity_changed(&self) {
        self.wake_both();
    }

    fn room(&self) {
        self.backlog.restart_one();
    }
}

/// Owns a session's connection and threads. Dropping it fails what is in flight, and sleeps.
pub(crate) struct Running {
    pub(crate) session: Arc<Session>,
    /// Dropped before the threads are joined, which ends any call that one of them is in.
    _connection: rtrs_client::Session,
    threads: [Option<Thread>; 2],
}

impl Running {
    pub(crate) fn start(session: Arc<Session>, connection: rtrs_client::Session) -> Result<Self> {
        let (watched, reopened) = (session.clone(), session.clone());
        let mut this = Self {
            session,
            _connection: connection,
            threads: [None, None],
        };
        this.threads[0] = Some(Thread::spawn(fmt!("rnbd_watch"), move || {
            run(&watched, &watched.signals.watch, watch)
        })?);
        this.threads[1] = Some(Thread::spawn(fmt!("rnbd_reopen"), move || {
            run(&reopened, &reopened.signals.reopen, reopen)
        })?);
        Ok(this)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.session.signals.stopping.store(true, Relaxed);
        self.session.signals.wake_both();
    }
}

/// Calls `pass` whenever `bell` rings, or the milliseconds that it returned have passed.
fn run(session: &Session, bell: &Bell, pass: fn(&Session) -> Option<u64>) {
    let mut timeout = None;
    loop {
        bell.wait(timeout);
        if session.signals.stopping.load(Relaxed) {
            return;
        }
        // Reclaim could wait for the very I/O that this thread has to release.
        timeout = without_io(|| pass(session));
    }
}

fn watch(session: &Session) -> Option<u64> {
    let now = now_ms();
    let mut next = None;
    session.for_each_device(|device| next = [device.tick(now), next].into_iter().flatten().min());
    next.map(|deadline| deadline.saturating_sub(now_ms()))
}

fn reopen(session: &Session) -> Option<u64> {
    let mut again = false;
    session.for_each_device(|device| again |= device.reopen_if_due());
    // It fails only for lack of a path, and the next path rings the bell.
    let _ = session.close_orphans();
    again.then_some(REOPEN_INTERVAL_MS)
}
