// SPDX-License-Identifier: GPL-2.0

//! The two threads that take a session's disks through an outage.
//!
//! One keeps time and never waits for the network. The other talks to the server, which may be
//! silent, and so must not be what a timeout depends on.

use crate::{admin::AdminClient, session::Session, wakeups::Wakeups};
use base::{
    prelude::*,
    thread::{without_io, Thread},
};

/// How soon the server is asked again after a lack of memory, or about a device that is slow.
const RETRY_MS: u64 = 250;

/// Owns a session's connection and threads. Dropping it fails what is in flight, and sleeps.
pub(crate) struct Running {
    pub(crate) session: Arc<Session>,
    /// Dropped before the threads are joined, which ends any call that one of them is in.
    pub(crate) connection: rtrs_client::Session,
    threads: [Option<Thread>; 2],
}

impl Running {
    pub(crate) fn start(session: Arc<Session>, connection: rtrs_client::Session) -> Result<Self> {
        let (watched, served) = (session.clone(), session.clone());
        let mut this = Self {
            session,
            connection,
            threads: [None, None],
        };
        this.threads[0] = Some(Thread::spawn(fmt!("rnbd_watch"), move || watch(&watched))?);
        this.threads[1] = Some(Thread::spawn(fmt!("rnbd_admin"), move || talk(&served))?);
        Ok(this)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.session.wakeups.stopping.store(true, Relaxed);
        self.session.wakeups.wake_both();
    }
}

/// Calls `pass` whenever `bell` rings, or the milliseconds that it returned have passed.
fn run(wakeups: &Wakeups, bell: &Bell, mut pass: impl FnMut() -> Option<u64>) {
    let mut timeout = None;
    loop {
        bell.wait(timeout);
        if wakeups.stopping.load(Relaxed) {
            return;
        }
        // Reclaim could wait for the very I/O that this thread has to release.
        timeout = without_io(&mut pass);
    }
}

fn earliest(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    [a, b].into_iter().flatten().min()
}

fn watch(session: &Session) {
    run(&session.wakeups, &session.wakeups.watch, || {
        let now = now_ms();
        let mut next = None;
        session.wakeups.timing.xchg(false, Full);
        session.for_each_device(|device| next = earliest(device.tick(now), next));
        next.map(|deadline| deadline.saturating_sub(now_ms()))
    });
}

fn talk(session: &Session) {
    let wakeups = &session.wakeups;
    let mut admin = AdminClient::new(session.transport.clone());
    let mut next: Option<u64> = None;
    let (mut notices, mut unchecked) = (0, false);
    run(wakeups, &wakeups.admin, || {
        session.admin_queue.run(&mut admin, false);
        let seen = core::mem::replace(&mut notices, wakeups.notices());
        let noticed = core::mem::take(&mut unchecked) || seen != notices;
        let is_due = next.is_some_and(|at| at <= now_ms());
        // A queued operation alone does not make it look at every device.
        if wakeups.must_scan.xchg(false, Full) || noticed || is_due {
            next = None;
            session.for_each_device(|device| {
                if noticed || device.next_check().is_some_and(|at| at <= now_ms()) {
                    unchecked |= device.check(&mut admin) == Err(ENOMEM);
                }
                next = earliest(device.reopen_if_due(&mut admin, noticed), next);
                next = earliest(device.next_check(), next);
            });
        }
        let again = admin.close_orphans() || unchecked;
        let wait = next.map(|at| at.saturating_sub(now_ms()));
        earliest(
            earliest(wait, session.watch_scans()),
            again.then_some(RETRY_MS),
        )
    });
    // The connection is closing, so these fail at once.
    session.admin_queue.run(&mut admin, true);
    admin.release_waiters();
}
