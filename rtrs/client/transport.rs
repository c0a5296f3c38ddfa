// SPDX-License-Identifier: GPL-2.0

//! The I/O side of a session, as its user sees it.

use crate::{
    permits::Permits,
    request::{Epoch, Limits, Queue, Refusal, Share, Submission},
    selector::PathSelector,
};
use base::{payload::Payload, prelude::*};
use core::num::NonZeroU32;
use rtrs::proto::{
    connect::Features,
    io::{Direction, MAX_MESSAGE},
    mailbox::MAX_DATA,
};
use rtrs::Cause;

/// The most completions that one poll handles on each path.
const BUDGET: u16 = 64;

/// Takes a session's requests. It may outlive the session, and then refuses them.
pub struct Transport {
    pub(crate) selector: Arc<PathSelector>,
    pub(crate) permits: Arc<Permits>,
    pub(crate) cpus: usize,
    pub(crate) poll_queues: usize,
}

impl Transport {
    /// What requests must keep to.
    pub fn limits(&self) -> Limits {
        self.permits.limits
    }

    /// The present epoch, or `None` while no path is up.
    pub fn epoch(&self) -> Option<Epoch> {
        self.selector.table.read(|table| table?.epoch)
    }

    /// Whether the session has paths and each of them carries requests.
    pub fn all_paths_up(&self) -> bool {
        let up = (self.selector).sum(|link| usize::from(!link.health.has_failed()));
        up != 0 && up >= self.selector.paths.load(Relaxed)
    }

    /// Whether the server can say that something has changed: see [`crate::Events::noticed`].
    pub fn hears_news(&self) -> bool {
        (self.selector).sum(|link| usize::from(link.state.terms.features != Features::default()))
            != 0
    }

    /// Sends a request: a `message` of up to 288 bytes, and data. Never sleeps.
    ///
    /// With `more`, it may stay behind until a submit without, or a [`Transport::commit`], on the
    /// same queue. The payload is completed in a soft interrupt or in process context, with the
    /// server's result, or with `ECONNABORTED` if and only if the epoch ended first.
    #[inline]
    pub fn submit(
        &self,
        (epoch, share): (Epoch, Share),
        queue: Queue,
        direction: Direction,
        message: &[u8],
        payload: Payload,
        more: bool,
    ) -> Result<(), (Refusal, Payload)> {
        let Some(cid) = self.cid(queue) else {
            return Err((Refusal::Invalid, payload));
        };
        let ask = || self.selector.wake_owners();
        let id = match self.permits.try_take(share, payload.len() > MAX_DATA, ask) {
            Ok(id) => id,
            Err(refusal) => return Err((refusal, payload)),
        };
        let request = Submission {
            id,
            cid,
            direction,
            message,
            resent: false,
        };
        let sent = match self.send(epoch, &request, payload, more) {
            Err((Refusal::Busy, payload)) => self.retry_mapping(epoch, &request, payload),
            sent => sent,
        };
        sent.inspect_err(|_| self.permits.release(id))
    }

    /// The adapter was short of DMA addresses. Waiting helps only while a request is in flight,
    /// whose end frees some and announces room.
    #[cold]
    fn retry_mapping(
        &self,
        epoch: Epoch,
        request: &Submission<'_>,
        payload: Payload,
    ) -> Result<(), (Refusal, Payload)> {
        self.permits.starve();
        let inflight = self.selector.sum(|link| link.state.inflight.load(Relaxed));
        match self.selector.dispatch(epoch, request, payload, false) {
            Err((Refusal::Busy, payload)) if inflight == 0 => Err((Refusal::Invalid, payload)),
            sent => sent,
        }
    }

    /// The age of the oldest request of the share with that `number`, if it has any.
    ///
    /// One that was abandoned counts until the server has answered it, or can no longer start it.
    pub fn oldest_ms(&self, number: NonZeroU32) -> Option<u32> {
        let ages = (self.permits.in_use()).filter_map(|id| self.permits.age(id, number));
        ages.max()
    }

    /// Ends the requests of that share with `ECANCELED`, as far as the adapters let go of them.
    ///
    /// The server may still carry them out. Call it again while some are left, which is for long
    /// only on a path that carries no data; with `by_force`, such a path is closed. Sleeps.
    pub fn abandon(&self, number: NonZeroU32, by_force: bool) {
        for link in self.selector.loaded.lock().iter() {
            for id in self.permits.in_use() {
                if !link.abandon(id, number) && by_force {
                    let text = "it holds on to a request that was abandoned";
                    link.health.fail(Cause::new(ETIMEDOUT, text));
                }
            }
        }
    }

    /// Sends what was submitted to `queue` with `more`.
    pub fn commit(&self, queue: Queue) {
        if let Some(cid) = self.cid(queue) {
            self.selector.each_link(|link| link.commit(cid));
        }
    }

    /// Handles what has arrived on a poll queue, and returns how much that was. Never sleeps.
    pub fn poll(&self, poll_queue: usize) -> usize {
        self.cid(Queue::Poll(poll_queue)).map_or(0, |cid| {
            (self.selector).sum(|link| link.queue_pairs.get(cid).map_or(0, |qp| qp.poll(BUDGET)))
        })
    }

    /// Dispatches a request if it keeps to the limits.
    #[inline]
    pub(crate) fn send(
        &self,
        epoch: Epoch,
        request: &Submission<'_>,
        payload: Payload,
        more: bool,
    ) -> Result<(), (Refusal, Payload)> {
        let writable = request.direction == Direction::Write || payload.is_writable();
        if request.message.len() > MAX_MESSAGE
            || payload.len() > self.permits.limits.max_io_size
            || !(writable || payload.is_empty())
        {
            return Err((Refusal::Invalid, payload));
        }
        self.selector.dispatch(epoch, request, payload, more)
    }

    /// Connection 0 is for admin messages. One per CPU follows, then one per poll queue.
    #[inline]
    fn cid(&self, queue: Queue) -> Option<usize> {
        match queue {
            Queue::Cpu(cpu) => Some(1 + cpu.checked_rem(self.cpus)?),
            Queue::Poll(n) => (n < self.poll_queues).then(|| 1 + self.cpus + n),
        }
    }
}
