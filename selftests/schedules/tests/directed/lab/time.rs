// SPDX-License-Identifier: GPL-2.0

//! Waiting, on the virtual clock.

use kernel::sched::{self, MS, SECOND};
use std::{cell::RefCell, rc::Rc};

#[track_caller]
pub(crate) fn wait_for(seconds: u64, mut holds: impl FnMut() -> bool) {
    let (deadline, mut pause) = (sched::now() + seconds * SECOND, MS);
    while !holds() {
        assert!(sched::now() < deadline, "still not true after {seconds} s");
        sched::sleep(pause);
        pause = (2 * pause).min(50 * MS);
    }
}

/// Runs `f` beside the caller, and waits for it. It must end within `span`.
#[track_caller]
pub(crate) fn within<R: 'static>(span: u64, f: impl FnOnce() -> R + 'static) -> R {
    let (deadline, job) = (sched::now() + span, background(f));
    while job.1.borrow().is_none() {
        assert!(
            sched::now() < deadline,
            "it takes more than {} ms",
            span / MS
        );
        sched::sleep(MS.max(span / 100));
    }
    job.wait()
}

pub(crate) struct Background<R>(sched::TaskId, Rc<RefCell<Option<R>>>);

/// Runs `f` beside the caller.
pub(crate) fn background<R: 'static>(f: impl FnOnce() -> R + 'static) -> Background<R> {
    let result = Rc::new(RefCell::new(None));
    let place = result.clone();
    let run = move || drop(place.replace(Some(f())));
    Background(sched::spawn(sched::host(), "job", run), result)
}

impl<R> Background<R> {
    #[track_caller]
    pub(crate) fn expect_waiting(&self) {
        sched::sleep(SECOND);
        assert!(self.1.borrow().is_none(), "a job has ended");
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.1.borrow().is_some()
    }

    pub(crate) fn wait(self) -> R {
        sched::join(self.0);
        self.1.take().expect("a job that has ended")
    }
}
