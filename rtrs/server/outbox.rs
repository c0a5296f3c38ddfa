// SPDX-License-Identifier: GPL-2.0

//! What a connection has to send, in the order in which it gets the send queue.

use crate::{
    chunk, mailbox,
    slot::{Reply, RequestTable, Via},
};
use base::prelude::*;
use rdma::SendQueue;
use rtrs::{proto::io::Direction, Cause, Fifo, Mailbox, Signals};

/// What a request needs the send queue for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Job {
    pub(crate) id: u16,
    /// The errno to reply with, or `None` to invalidate the chunk's key.
    pub(crate) reply: Option<u16>,
    pub(crate) by_mail: bool,
}

/// How busy a connection is, which decides whether a reply waits for others.
pub(crate) struct Activity {
    /// Requests that the session's handler has and has not answered.
    pub(crate) serving: Atomic<usize>,
    /// Several requests are being delivered. Replies that are ready by the end leave together.
    pub(crate) delivering: Atomic<bool>,
}

/// What the send queue's lock protects.
pub(crate) struct Outbox {
    /// The wait lists, which together have at most one job per id. Mail has its own, so that it
    /// never waits behind large replies.
    waiting: [Fifo<Job>; 2],
    pub(crate) signals: Signals,
    pub(crate) mailbox: Option<Mailbox>,
}

/// What sending needs besides the [`Outbox`].
type Context<'a> = (&'a RequestTable, &'a Activity);

impl Outbox {
    pub(crate) fn new(depth: usize) -> Result<Self> {
        Ok(Self {
            waiting: [Fifo::new(depth)?, Fifo::new(depth)?],
            signals: Signals::default(),
            mailbox: None,
        })
    }

    /// Does `job` now, or puts it on the wait list. `waits` counts those that found the queue full.
    #[inline(always)]
    pub(crate) fn begin(
        &mut self,
        queue: &mut SendQueue<'_>,
        cx: Context<'_>,
        job: Job,
        waits: &Atomic<u64>,
    ) -> Result<(), Cause> {
        if !self.list(job.by_mail).is_empty() || !self.attempt(queue, cx, job, true)? {
            // Whatever brings room back pumps.
            self.list(job.by_mail).push(job)?;
            if queue.room() < chunk::MAX_REPLY_COST {
                waits.add(1, Relaxed);
            }
        }
        self.flush_mail(queue, cx)
    }

    /// Sends all that can be sent.
    #[inline(always)]
    pub(crate) fn pump(&mut self, queue: &mut SendQueue<'_>, cx: Context<'_>) -> Result<(), Cause> {
        self.signals.flush(queue)?;
        if self.waiting.iter().all(Fifo::is_empty) {
            return self.flush_mail(queue, cx);
        }
        // A batch takes one entry of the queue, and goes first or it might never get that.
        self.work_off(queue, cx, true)?;
        self.flush_mail(queue, cx)?;
        self.work_off(queue, cx, false)
    }

    #[inline(always)]
    fn list(&mut self, by_mail: bool) -> &mut Fifo<Job> {
        &mut self.waiting[usize::from(by_mail)]
    }

    #[inline(never)]
    fn work_off(
        &mut self,
        queue: &mut SendQueue<'_>,
        cx: Context<'_>,
        by_mail: bool,
    ) -> Result<(), Cause> {
        while let Some(job) = self.list(by_mail).front() {
            if !self.attempt(queue, cx, job, false)? {
                break;
            }
            self.list(by_mail).pop();
        }
        Ok(())
    }

    /// Does a job that is `fresh` or has waited. Returns false if there is no room.
    #[inline(always)]
    fn attempt(
        &mut self,
        queue: &mut SendQueue<'_>,
        (table, activity): Context<'_>,
        Job { id, reply, .. }: Job,
        fresh: bool,
    ) -> Result<bool, Cause> {
        let slot = table.slot(id)?;
        let mut state = slot.state.lock();
        let (_, arrival) = state.request.ok_or(EINVAL)?;
        let Some(errno) = reply else {
            let fits = queue.room() != 0;
            if fits {
                (state.chunk()?).invalidate(queue, arrival.cid.into(), id.into())?;
            }
            return Ok(fits);
        };
        let len = match (arrival.direction, errno) {
            (Direction::Read, 0) => arrival.data_len as usize,
            _ => 0,
        };
        let reply = Reply { id, errno, len };
        let sent = match arrival.via {
            Via::Mailbox => {
                let others = activity.serving.load(Relaxed);
                let alone = fresh && others == 0 && !activity.delivering.load(Relaxed);
                let ring = self.mailbox.as_mut().ok_or(EINVAL)?;
                let data = slot.private()?.buffer.at(0, len)?;
                mailbox::reply(
                    queue,
                    reply,
                    (len != 0).then_some(data),
                    ring,
                    others,
                    alone,
                )?
            }
            Via::Chunk(by) => chunk::reply(queue, reply, (&arrival, by), slot, &mut state)?,
        };
        if sent {
            state.request = None;
        }
        Ok(sent)
    }

    #[inline]
    fn flush_mail(&mut self, queue: &mut SendQueue<'_>, cx: Context<'_>) -> Result<(), Cause> {
        if let (Some(mailbox), (_, activity)) = (&mut self.mailbox, cx) {
            if !activity.delivering.load(Relaxed) {
                mailbox.flush(queue, activity.serving.load(Relaxed), None)?;
            }
        }
        Ok(())
    }
}
