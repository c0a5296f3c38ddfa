// SPDX-License-Identifier: GPL-2.0

//! Admin messages that a sysfs write leaves to the session's own thread.
//!
//! A signal can take the writer away, but not its message: that may still reach the server, for
//! instance after a failover. A close that came late would hit the next device with its id. So only
//! a thread that gets no signals sends them, one at a time and in order.

use base::sync::Bell;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex, SetOnce},
};

use crate::{
    channel::Route,
    control::{Control, Opened},
    device::Device,
    proto::{access::AccessMode, name::Name},
    workers::Signals,
};

/// Where the thread leaves a result.
#[pin_data]
pub(crate) struct Answer<T> {
    result: SetOnce<Result<T>>,
    #[pin]
    given: Bell,
}

impl<T: Copy> Answer<T> {
    fn give(&self, result: Result<T>) {
        self.result.populate(result);
        self.given.ring();
    }

    /// Waits for the result. After `EINTR` or `ETIMEDOUT`, the errand is still carried out.
    pub(crate) fn wait(&self, timeout_ms: Option<u64>) -> Result<T> {
        self.given.wait_interruptible(timeout_ms)?;
        self.result.copy().unwrap_or(Err(ETIMEDOUT))
    }
}

enum Errand {
    Open(Name, AccessMode, Arc<Answer<Opened>>),
    Close(Name, Option<Route>, Arc<Answer<()>>),
    Reopen(Arc<Device>, Arc<Answer<()>>),
}

#[pin_data]
pub(crate) struct Errands {
    signals: Arc<Signals>,
    /// `None` once the thread has stopped.
    #[pin]
    queue: Mutex<Option<KVec<Errand>>>,
}

impl Errands {
    pub(crate) fn new(signals: Arc<Signals>) -> impl PinInit<Self> {
        pin_init!(Self {
            signals,
            queue <- new_mutex!(Some(KVec::new())),
        })
    }

    pub(crate) fn open(&self, name: &Name, mode: AccessMode) -> Result<Arc<Answer<Opened>>> {
        self.add(|answer| Errand::Open(name.clone(), mode, answer))
    }

    /// Has the server close `name`: by `route` if that is known and still valid, or else by name,
    /// once it can be reached.
    pub(crate) fn close(&self, name: &Name, route: Option<Route>) -> Result<Arc<Answer<()>>> {
        self.add(|answer| Errand::Close(name.clone(), route, answer))
    }

    pub(crate) fn reopen(&self, device: &Arc<Device>) -> Result<Arc<Answer<()>>> {
        self.add(|answer| Errand::Reopen(device.clone(), answer))
    }

    fn add<T>(&self, make: impl FnOnce(Arc<Answer<T>>) -> Errand) -> Result<Arc<Answer<T>>> {
        let answer = pin_init!(Answer::<T> {
            result: SetOnce::new(),
            given <- Bell::new(),
        });
        let answer: Arc<Answer<T>> = Arc::pin_init(answer, GFP_KERNEL)?;
        let mut queue = self.queue.lock();
        let queue = (*queue).as_mut().ok_or(ECONNABORTED)?;
        queue.push(make(answer.clone()), GFP_KERNEL)?;
        self.signals.admin.ring();
        Ok(answer)
    }

    /// Carries out those that are waiting. With `last`, no more are taken.
    pub(crate) fn run(&self, control: &mut Control, last: bool) {
        let next = (!last).then(KVec::new);
        let errands = core::mem::replace(&mut *self.queue.lock(), next);
        for errand in errands.into_iter().flatten() {
            match errand {
                Errand::Open(name, mode, answer) => answer.give(control.open_afresh(&name, mode)),
                Errand::Close(name, route, answer) => answer.give(control.give_up(name, route)),
                Errand::Reopen(device, answer) => answer.give(device.reopen(control)),
            }
        }
    }
}
