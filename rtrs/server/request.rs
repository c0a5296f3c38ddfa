// SPDX-License-Identifier: GPL-2.0

//! A request, from its delivery to its answer.

use crate::{conn::Conn, slot::Arrival, trace, Address, Direction, Path};
use base::linux::{
    prelude::*,
    sync::{rcu, Arc},
};
use base::pages::Pages;
use rdma::QueuePair;

/// A client's request. Dropping it answers `EIO`.
pub struct Request {
    /// Taken by the answer.
    queue_pair: Option<Arc<QueuePair<Conn>>>,
    id: u16,
    direction: Direction,
    private: bool,
    data_len: u32,
}

impl Request {
    #[inline]
    pub(crate) fn new(queue_pair: Arc<QueuePair<Conn>>, arrival: &Arrival) -> Self {
        Self {
            queue_pair: Some(queue_pair),
            id: arrival.id,
            direction: arrival.direction,
            private: arrival.private,
            data_len: arrival.data_len,
        }
    }

    /// A number below the queue depth that no other unanswered request of the session has.
    ///
    /// It may be in use again as soon as [`Request::respond`] has begun.
    #[inline]
    pub fn id(&self) -> usize {
        self.id.into()
    }

    /// Which way the data goes.
    #[inline]
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// The length of the data. A successful read sends all of it.
    #[inline]
    pub fn data_len(&self) -> usize {
        self.data_len as usize
    }

    /// The pages that hold the data and its offset there, a multiple of 4096, if there is any.
    ///
    /// A read's buffer starts out with zeros or with earlier data of the same client.
    #[inline]
    pub fn data(&self) -> Option<(&Arc<Pages>, usize)> {
        let link = &self.queue_pair.as_ref()?.handler().link;
        let buffer = link
            .ready()
            .ok()?
            .slot(self.id)
            .ok()?
            .buffer(self.private)
            .ok()?;
        (self.data_len != 0).then(|| buffer.whole().pages())
    }

    /// The client's address on the path that brought the request.
    #[inline]
    pub fn peer(&self) -> Address {
        let queue_pair = self.queue_pair.as_ref();
        queue_pair.map_or(Address::V4([0; 4]), |qp| qp.handler().link.ends.client)
    }

    /// The link that brought the request.
    pub fn path(&self) -> Path {
        match &self.queue_pair {
            Some(queue_pair) => queue_pair.handler().link.path.clone(),
            None => unreachable!("only the end of a request takes its queue pair"),
        }
    }

    /// Whether [`Path::bar`] has closed that link.
    #[inline]
    pub fn is_barred(&self) -> bool {
        (self.queue_pair.as_ref()).is_some_and(|qp| qp.handler().link.path.is_barred())
    }

    /// Ends the request without a reply, so that the client sends it again on another path.
    ///
    /// Bars the link if it is not barred yet. Any context; never sleeps.
    pub fn abandon(mut self) {
        // As in `answer`.
        let _grace = rcu::read_lock();
        if let Some(queue_pair) = self.queue_pair.take() {
            queue_pair.handler().abandon(self.id);
        }
    }

    /// Answers. Any context; never sleeps.
    #[inline]
    pub fn respond(mut self, result: Result) {
        self.answer(result);
    }

    fn answer(&mut self, result: Result) {
        // The link's owner waits for a grace period after the last answer. So the reference that
        // is dropped here is never the last, and the module is not unloaded under this code.
        let _grace = rcu::read_lock();
        if let Some(queue_pair) = self.queue_pair.take() {
            let errno = result.map_or_else(|error| -error.to_errno() as u16, |()| 0);
            trace::reply(&queue_pair.handler().link, self.id, self.direction, errno);
            Conn::respond(&queue_pair, self.id, errno);
        }
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if self.queue_pair.is_some() {
            self.answer(Err(EIO));
        }
    }
}
