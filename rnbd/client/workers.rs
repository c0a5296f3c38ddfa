// SPDX-License-Identifier: GPL-2.0

//! The two threads that take a session's disks through an outage.
//!
//! One keeps time and never waits for the network. The other talks to the server, which may be
//! silent, and so must not be what a timeout depends on.

use base::sync::atomic::Ordering::{AcqRel, Relaxed};

use base::linux::{prelude::*, sync::Arc};
use base::{
    sync::Bell,
    thread::{without_io, Thread},
    time::now_ms,
};

use crate::{control::Control, session::Session, wakeups::Signals};

/// How soon the server is asked again after a lack of memory.
const RETRY_MS: u64 = 500;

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
    let mut next: Option<u64> = None;
    let (mut notices, mut unchecked) = (0, false);
    run(signals, &signals.admin, || {
        session.errands.run(&mut control, false);
        let seen = core::mem::replace(&mut notices, signals.notices());
        let noticed = core::mem::take(&mut unchecked) || seen != notices;
        let is_due = next.is_some_and(|at| at <= now_ms());
        // An errand alone does not make it look at every device.
        if signals.stirred.swap(false, AcqRel) || noticed || is_due {
            next = None;
            session.for_each_device(|device| {
                unchecked |= noticed && device.check(&mut control) == Err(ENOMEM);
                let due = device.reopen_if_due(&mut control, noticed);
                next = [due, next].into_iter().flatten().min();
            });
        }
        let short_of_memory = (control.close_orphans() == Err(ENOMEM)) || unchecked;
        let wait = next.map(|at| at.saturating_sub(now_ms()));
        [wait, short_of_memory.then_some(RETRY_MS)]
            .into_iter()
            .flatten()
            .min()
    });
    // The connection is closing, so these fail at once.
    session.errands.run(&mut control, true);
}
