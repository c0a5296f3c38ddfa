// SPDX-License-Identifier: GPL-2.0

//! A link's second thread, for requests that their completion handler cannot serve.

use crate::{
    admit,
    conn::Conn,
    directory::Directory,
    link::{Link, Ready},
    slot::Phase,
};
use base::linux::{
    prelude::*,
    sync::{atomic::Full, Arc},
};
use rdma::QueuePair;
use rtrs::{proto::gate::Admission, Cause};

pub(crate) struct Worker {
    pub(crate) directory: Arc<Directory>,
    pub(crate) link: Arc<Link>,
    pub(crate) queue_pairs: KVec<Arc<QueuePair<Conn>>>,
}

impl Worker {
    /// Runs until the link has failed and the worker's bell is rung.
    pub(crate) fn run(&self) {
        let link = &self.link;
        while !link.health.has_failed() {
            link.health.require(self.work());
            link.work.wait(None);
        }
    }

    fn work(&self) -> Result<(), Cause> {
        let ready = self.link.ready()?;
        if self.link.holding.xchg(false, Full) {
            (0..self.link.terms.geometry.queue_depth()).try_for_each(|id| self.knock(ready, id))?;
        }
        loop {
            let next = ready.queued.lock().pop();
            let Some(id) = next.filter(|_| !self.link.health.has_failed()) else {
                return Ok(());
            };
            let state = ready.slot(id)?.state.lock();
            if let Some((Phase::Queued, arrival)) = state.request {
                let (queue_pair, message) = (self.queue_pair(arrival.cid)?, state.message.clone());
                admit::enter(
                    queue_pair.as_arc_borrow(),
                    ready,
                    state,
                    Phase::Served,
                    &arrival,
                    message.as_bytes(),
                )?;
            }
        }
    }

    /// Looks again at request `id`, if it waits at its gate.
    fn knock(&self, ready: &Ready, id: u16) -> Result<(), Cause> {
        const ABANDONED: Cause = Cause::new(ECONNRESET, "the client has moved to another path");

        let link = &self.link;
        let state = ready.slot(id)?.state.lock();
        let Some((Phase::Held, arrival)) = state.request else {
            return Ok(());
        };
        let queue_pair = self.queue_pair(arrival.cid)?.as_arc_borrow();
        match ready
            .session
            .knock(id, link.id, &link.health, &link.work, true)
        {
            Some(Admission::Go) => {
                let (phase, message) = (
                    admit::past_the_gate(&queue_pair, &arrival),
                    state.message.clone(),
                );
                admit::enter(
                    queue_pair,
                    ready,
                    state,
                    phase,
                    &arrival,
                    message.as_bytes(),
                )
            }
            Some(Admission::Wait { abandoned }) => {
                drop(state);
                link.holding.xchg(true, Full);
                self.directory
                    .fail_links(ABANDONED, |other| other.id == abandoned);
                Ok(())
            }
            Some(Admission::Superseded) => Err(ABANDONED),
            None => Ok(()),
        }
    }

    fn queue_pair(&self, cid: u16) -> Result<&Arc<QueuePair<Conn>>> {
        self.queue_pairs.get(usize::from(cid)).ok_or(EINVAL)
    }
}
