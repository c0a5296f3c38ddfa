// SPDX-License-Identifier: GPL-2.0

//! A link's second thread, for requests that their completion handler cannot serve.

use crate::{
    admit,
    conn::{Conn, Established},
    directory::Directory,
    fence::ABANDONED,
    link::Link,
    slot::Phase,
};
use base::prelude::*;
use rdma::QueuePair;
use rtrs::{proto::gate::Admission, Cause};

pub(crate) struct Worker {
    pub(crate) directory: Arc<Directory>,
    pub(crate) link: Arc<Link>,
    pub(crate) established: Arc<Established>,
    pub(crate) queue_pairs: KVec<Arc<QueuePair<Conn>>>,
}

impl Worker {
    /// Runs until the link has failed and the worker's bell is rung.
    pub(crate) fn run(&self) {
        while !self.link.health.has_failed() {
            self.link.health.require(self.work());
            self.established.table.work.wait(None);
        }
    }

    fn work(&self) -> Result<(), Cause> {
        let table = &self.established.table;
        if table.holding.xchg(false, Full) {
            (0..self.link.terms.geometry.queue_depth()).try_for_each(|id| self.retry_gate(id))?;
        }
        loop {
            let next = table.queued.lock().pop();
            let Some(id) = next.filter(|_| !self.link.health.has_failed()) else {
                return Ok(());
            };
            let state = table.slot(id)?.state.lock();
            if let Some((Phase::Queued, arrival)) = state.request {
                let qp = self.queue_pair(arrival.cid)?;
                admit::resume(qp, &self.established, state, (Phase::Served, &arrival))?;
            }
        }
    }

    /// Looks again at request `id`, if it waits at its gate.
    fn retry_gate(&self, id: u16) -> Result<(), Cause> {
        let (link, table) = (&self.link, &self.established.table);
        let state = table.slot(id)?.state.lock();
        let Some((Phase::Held, arrival)) = state.request else {
            return Ok(());
        };
        let qp = self.queue_pair(arrival.cid)?;
        match table.session.resume(id, link) {
            Some(Admission::Go) => {
                let next = (arrival.past_the_gate(), &arrival);
                admit::resume(qp, &self.established, state, next)
            }
            Some(Admission::Wait { abandoned }) => {
                drop(state);
                table.holding.xchg(true, Full);
                (self.directory).with_active(link, |links| links.abandon(abandoned));
                Ok(())
            }
            Some(Admission::Superseded) => Err(ABANDONED),
            None => Ok(()),
        }
    }

    fn queue_pair(&self, cid: u16) -> Result<ArcBorrow<'_, QueuePair<Conn>>> {
        let queue_pair = self.queue_pairs.get(usize::from(cid)).ok_or(EINVAL)?;
        Ok(queue_pair.as_arc_borrow())
    }
}
