// SPDX-License-Identifier: GPL-2.0

//! Admin messages that a sysfs write leaves to the session's own thread.
//!
//! A signal can take the writer away, but not its message: that may still reach the server, for
//! instance after a failover. A close that came late would hit the next device with its id. So only
//! a thread that gets no signals sends them, one at a time and in order.

use base::linux::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{new_mutex, Arc, Mutex, SetOnce},
};
use base::sync::Bell;

use crate::{
    channel::Route,
    control::{Control, Opened, OrphanPlace},
    device::Device,
    proto::{attach::Attach, name::Name},
    wakeups::Signals,
};

/// Where the thread leaves a result.
#[pin_data]
pub(crate) struct Answer<T> {
    result: SetOnce<Result<T>>,
    #[pin]
    given: Bell,
}

impl<T: Copy> Answer<T> {
    fn new() -> Result<Arc<Self>> {
        let answer = pin_init!(Self {
            result: SetOnce::new(),
            given <- Bell::new(),
        });
        Arc::pin_init(answer, GFP_KERNEL)
    }

    fn give(&self, result: Result<T>) {
        self.result.populate(result);
        self.given.ring();
    }

    /// Waits for the result. After `EINTR` or `ETIMEDOUT`, the errand is still carried out.
    pub(crate) fn wait(&self, timeout_ms: Option<u64>) -> Result<T> {
        self.given.wait_interruptible(timeout_ms)?;
        self.result.copy().unwrap_or(Err(ETIMEDOUT))
    }

    /// Gives the errand that long to be carried out, whatever signals come.
    pub(crate) fn allow(&self, timeout_ms: u64) {
        self.given.wait(Some(timeout_ms));
    }
}

enum Errand {
    Open(Attach, Arc<Answer<Opened>>),
    Close(Name, Option<Route>, OrphanPlace, Arc<Answer<()>>),
    /// By force, if it says so.
    Reopen(Arc<Device>, bool, Arc<Answer<()>>),
}

/// The memory for one errand.
struct Form<T> {
    place: RBTreeNodeReservation<usize, Errand>,
    answer: Arc<Answer<T>>,
}

impl<T: Copy> Form<T> {
    fn new() -> Result<Self> {
        Ok(Self {
            place: RBTreeNodeReservation::new(GFP_KERNEL)?,
            answer: Answer::new()?,
        })
    }
}

/// The memory to close one device with, set aside before it is opened. A close that was dropped
/// would leave the device open on the server, and keep other writers out.
pub(crate) struct Farewell {
    form: Form<()>,
    orphan_place: OrphanPlace,
}

impl Farewell {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            form: Form::new()?,
            orphan_place: OrphanPlace::new(GFP_KERNEL)?,
        })
    }
}

#[pin_data]
pub(crate) struct Errands {
    signals: Arc<Signals>,
    /// By their place in line. `None` once the thread has stopped.
    #[pin]
    queue: Mutex<Option<RBTree<usize, Errand>>>,
}

impl Errands {
    pub(crate) fn new(signals: Arc<Signals>) -> impl PinInit<Self> {
        pin_init!(Self {
            signals,
            queue <- new_mutex!(Some(RBTree::new())),
        })
    }

    pub(crate) fn open(&self, attach: Attach) -> Result<Arc<Answer<Opened>>> {
        self.add(Form::new()?, |answer| Errand::Open(attach, answer))
    }

    /// Has the server close `name`: by `route` if that is known and still valid, or else by name,
    /// once it can be reached.
    pub(crate) fn close(
        &self,
        name: &Name,
        route: Option<Route>,
        Farewell { form, orphan_place }: Farewell,
    ) -> Result<Arc<Answer<()>>> {
        self.add(form, |answer| {
            Errand::Close(name.clone(), route, orphan_place, answer)
        })
    }

    pub(crate) fn reopen(&self, device: &Arc<Device>, force: bool) -> Result<Arc<Answer<()>>> {
        self.add(Form::new()?, |answer| {
            Errand::Reopen(device.clone(), force, answer)
        })
    }

    fn add<T>(
        &self,
        Form { place, answer }: Form<T>,
        make: impl FnOnce(Arc<Answer<T>>) -> Errand,
    ) -> Result<Arc<Answer<T>>> {
        let mut queue = self.queue.lock();
        let queue = (*queue).as_mut().ok_or(ECONNABORTED)?;
        let number = queue.cursor_back().map_or(0, |last| last.current().0 + 1);
        queue.insert(place.into_node(number, make(answer.clone())));
        self.signals.admin.ring();
        Ok(answer)
    }

    /// Carries out those that are waiting. With `last`, no more are taken.
    pub(crate) fn run(&self, control: &mut Control, last: bool) {
        let next = (!last).then(RBTree::new);
        let mut errands = core::mem::replace(&mut *self.queue.lock(), next).unwrap_or_default();
        for errand in (0..).map_while(|number| errands.remove(&number)) {
            match errand {
                Errand::Open(attach, answer) => answer.give(control.open_afresh(&attach)),
                Errand::Close(name, route, orphan_place, answer) => {
                    control.give_up(name, route, orphan_place);
                    answer.give(Ok(()));
                }
                Errand::Reopen(device, force, answer) => answer.give(device.remap(control, force)),
            }
        }
    }
}
