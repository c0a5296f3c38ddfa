// SPDX-License-Identifier: GPL-2.0

//! The two threads that take a session's disks through an outage.
//!
//! One keeps time and never waits for the network. The other talks to the server, which may be
//! silent, and so must not be what a timeout depends on.

use core::sync::atomic::{
    AtomicBool,
    Ordering::{AcqRel, Relaxed, Release},
};

use base::{
    sync::Bell,
    thread::{without_io, Thread},
    time::now_ms,
};
use block::mq::Backlog;
use kernel::{prelude::*, sync::Arc};

use crate::{control::Control, session::Session};

/// How often the server is asked again: for a device whose I/O waits, or after a lack of memory.
const REOPEN_INTERVAL_MS: u64 = 500;

/// What RTRS and sysfs use to wake a session.
#[pin_data]
pub(crate) struct Signals {
    pub(crate) backlog: Arc<Backlog>,
    #[pin]
    pub(crate) watch: Bell,
    #[pin]
    pub(crate) admin: Bell,
    paths_changed: AtomicBool,
    stopping: AtomicBool,
}

impl Signals {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            try_pin_init!(Self {
                backlog: Backlog::new()?,
                watch <- Bell::new(),
                admin <- Bell::new(),
                paths_changed: AtomicBool::new(false),
                stopping: AtomicBool::new(false),
            }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn wake_both(&self) {
        self.paths_changed.store(true, Release);
        self.watch.ring();
        self.admin.ring();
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
        let (watched, served) = (session.clone(), session.clone());
        let mut this = Self {
            session,
            _connection: connection,
            threads: [None, None],
        };
        this.threads[0] = Some(Thread::spawn(fmt!("rnbd_watch"), move || watch(&watched))?);
        this.threads[1] = Some(Thread::spawn(fmt!("rnbd_admin"), move || admin(&served))?);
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
fn run(signals: &Signals, bell: &Bell, mut pass: impl FnMut() -> Option<u64>) {
    let mut timeout = None;
    loop {
        bell.wait(timeout);
        if signals.stopping.load(Relaxed) {
            return;
        }
        // Reclaim could wait for the very I/O that this thread has to release.
        timeout = without_io(&mut pass);
    }
}

fn watch(session: &Session) {
    run(&session.signals, &session.signals.watch, || {
        let now = now_ms();
        let mut next = None;
        session.for_each_device(|device| {
            next = [device.tick(now), next].into_iter().flatten().min();
        });
        next.map(|deadline| deadline.saturating_sub(now_ms()))
    });
}

fn admin(session: &Session) {
    let signals = &session.signals;
    let mut control = Control::new(session.transport.clone());
    let mut again = false;
    run(signals, &signals.admin, || {
        session.errands.run(&mut control, false);
        // An errand alone does not make it look at every device.
        if signals.paths_changed.swap(false, AcqRel) || again {
            again = false;
            session.for_each_device(|device| again |= device.reopen_if_due(&mut control));
        }
        let short_of_memory = control.close_orphans() == Err(ENOMEM);
        (again || short_of_memory).then_some(REOPEN_INTERVAL_MS)
    });
    // The connection is closing, so these fail at once.
    session.errands.run(&mut control, true);
}
