// SPDX-License-Identifier: GPL-2.0

//! Admin messages that a sysfs write leaves to the session's own thread.
//!
//! A fatal signal can take the writer away, but not its message: that may still reach the server, for
//! instance after a failover. A close that came late would hit the next device with its id. So only
//! a thread that gets no signals sends them, one at a time and in order.

use crate::{
    admin::{AdminClient, Opened, Orphan, OrphanNode},
    channel::DeviceHandle,
    device::Device,
    proto::{access::AccessMode, attach::Attach, name::Name},
    wakeups::Wakeups,
};
use base::{prelude::*, sync::Promise};
use core::num::NonZeroU32;
use rtrs_client::Epoch;

/// How soon an admin's operation is tried again that has met a device which is slow.
const RETRY_MS: u64 = 100;

enum AdminOp {
    Open(Attach, Arc<Promise<Opened>>),
    Close(Name, Orphan, OrphanNode),
    /// By force, if it says so.
    Reopen(Arc<Device>, bool, Arc<Promise<()>>),
    ChangeMode(Arc<Device>, AccessMode, Arc<Promise<()>>),
    SettleMode(Arc<Device>),
    Greet(Arc<Promise<Epoch>>),
}

/// The memory for one operation.
struct Reservation<T> {
    place: RBTreeNodeReservation<usize, AdminOp>,
    answer: Arc<Promise<T>>,
}

impl<T: Copy> Reservation<T> {
    fn new() -> Result<Self> {
        Ok(Self {
            place: RBTreeNodeReservation::new(GFP_KERNEL)?,
            answer: Promise::new()?,
        })
    }
}

/// The memory to close one device with, set aside before it is opened. A close that was dropped
/// would leave the device open on the server, and keep other writers out.
pub(crate) struct CloseReservation {
    memory: Reservation<()>,
    orphan: OrphanNode,
}

impl CloseReservation {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            memory: Reservation::new()?,
            orphan: OrphanNode::new(GFP_KERNEL)?,
        })
    }
}

#[pin_data]
pub(crate) struct AdminQueue {
    wakeups: Arc<Wakeups>,
    /// By their place in line. `None` once the thread has stopped.
    #[pin]
    queue: Mutex<Option<RBTree<usize, AdminOp>>>,
    /// For pauses that a fatal signal ends.
    #[pin]
    pause: Condition,
}

impl AdminQueue {
    pub(crate) fn new(wakeups: Arc<Wakeups>) -> impl PinInit<Self> {
        pin_init!(Self {
            wakeups,
            queue <- new_mutex!(Some(RBTree::new())),
            pause <- Condition::new(),
        })
    }

    /// Sleeps until the server has opened the device. After `EINTR` it may still do so.
    pub(crate) fn open(&self, attach: &Attach) -> Result<Opened> {
        self.carry_out(
            |answer| AdminOp::Open(attach.clone(), answer),
            |result| result,
        )
    }

    /// Has the server close `name`: by `handle` if that is known and still valid, or else by name,
    /// once it can be reached.
    pub(crate) fn close(
        &self,
        name: &Name,
        (handle, share): (Option<DeviceHandle>, Option<NonZeroU32>),
        CloseReservation { memory, orphan }: CloseReservation,
    ) -> Result<Arc<Promise<()>>> {
        self.add(memory, |closed| {
            AdminOp::Close(
                name.clone(),
                Orphan {
                    handle,
                    share,
                    closed,
                },
                orphan,
            )
        })
    }

    /// Sleeps until the device is open again.
    pub(crate) fn reopen(&self, device: &Arc<Device>, force: bool) -> Result {
        // The thread tries by itself too, and may have been faster.
        let retried =
            |result: Result| result.or_else(|error| (error == EALREADY).then_some(()).ok_or(error));
        self.carry_out(
            |answer| AdminOp::Reopen(device.clone(), force, answer),
            retried,
        )
    }

    /// Sleeps until the device has `mode`.
    pub(crate) fn change_mode(&self, device: &Arc<Device>, mode: AccessMode) -> Result {
        let make = |answer| AdminOp::ChangeMode(device.clone(), mode, answer);
        let afterwards = Reservation::<()>::new()?;
        self.carry_out(make, |result| result).inspect_err(|_| {
            // After a signal, the change may still be in the queue. This fails only if that has ended.
            let _ = self.add(afterwards, |_| AdminOp::SettleMode(device.clone()));
        })
    }

    /// See [`AdminClient::extended_epoch`].
    pub(crate) fn extended_epoch(&self) -> Result<Epoch> {
        self.add(Reservation::new()?, AdminOp::Greet)?.wait(None)
    }

    /// Repeats an operation while it gets `EINPROGRESS`. `retried` sees the result of a repetition.
    fn carry_out<T: Copy>(
        &self,
        make: impl Fn(Arc<Promise<T>>) -> AdminOp,
        retried: impl Fn(Result<T>) -> Result<T>,
    ) -> Result<T> {
        let attempt = || self.add(Reservation::new()?, &make)?.wait(None);
        let mut result = attempt();
        while matches!(result, Err(EINPROGRESS)) {
            if self.pause.wait_for(Some(RETRY_MS), || None::<()>) == Err(EINTR) {
                return Err(EINTR);
            }
            result = retried(attempt());
        }
        result
    }

    fn add<T>(
        &self,
        Reservation { place, answer }: Reservation<T>,
        make: impl FnOnce(Arc<Promise<T>>) -> AdminOp,
    ) -> Result<Arc<Promise<T>>> {
        let mut queue = self.queue.lock();
        let queue = (*queue).as_mut().ok_or(ECONNABORTED)?;
        let number = queue.cursor_back().map_or(0, |last| last.current().0 + 1);
        queue.insert(place.into_node(number, make(answer.clone())));
        self.wakeups.admin.ring();
        Ok(answer)
    }

    /// Carries out those that are waiting. With `last`, no more are taken.
    pub(crate) fn run(&self, admin: &mut AdminClient, last: bool) {
        let next = (!last).then(RBTree::new);
        let mut ops = core::mem::replace(&mut *self.queue.lock(), next).unwrap_or_default();
        for op in (0..).map_while(|number| ops.remove(&number)) {
            match op {
                AdminOp::Open(attach, answer) => answer.give(admin.open_afresh(&attach)),
                AdminOp::Close(name, orphan, node) => admin.give_up(name, orphan, node),
                AdminOp::Reopen(device, force, answer) => answer.give(device.remap(admin, force)),
                AdminOp::ChangeMode(device, mode, answer) => {
                    answer.give(device.change_mode(admin, mode))
                }
                AdminOp::SettleMode(device) => device.settle_mode(),
                AdminOp::Greet(answer) => answer.give(admin.extended_epoch()),
            }
        }
    }
}
