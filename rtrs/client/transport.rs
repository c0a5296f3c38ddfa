// SPDX-License-Identifier: GPL-2.0

//! The I/O side of a session: from a submitted request to the path that carries it.

use crate::{link::Route, permits::Permits, Direction, Events};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, SetOnce,
    },
};
use base::{cpu::PerCpu, payload::Payload, sync::Rcu};
use core::num::NonZeroU32;
use rtrs::{
    proto::{io::MAX_MESSAGE, policy::Policy},
    Cause,
};

const POLL_BUDGET: u16 = 64;

/// Names one unbroken stretch of connectivity. A new one starts when a path comes up while none
/// was, and then the server may have forgotten everything about the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(pub(crate) NonZeroU32);

impl Epoch {
    /// A number for it, never zero.
    #[inline]
    pub const fn to_bits(self) -> u32 {
        self.0.get()
    }

    /// The epoch that has that number; none for zero.
    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        NonZeroU32::new(bits).map(Self)
    }
}

/// What a session's requests must keep to, for all of its life.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Limits {
    /// Requests in flight.
    pub queue_depth: usize,
    /// Bytes of data in a request.
    pub max_io_size: usize,
    /// Pieces of that data. All but the first must start, and all but the last end, on 4 KiB.
    pub max_segments: usize,
}

/// The connection that a request takes on whichever path is chosen.
#[derive(Clone, Copy, Debug)]
pub enum Queue {
    /// That of a CPU; the number is taken modulo theirs.
    Cpu(usize),
    /// One whose replies are noticed only by [`Transport::poll`].
    Poll(usize),
}

/// Why a request was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// There is no room now; [`Events::room`] follows.
    Busy,
    /// No path is up, or the epoch is over.
    NoPath,
    /// It breaks the [`Limits`], or cannot be mapped for the adapter.
    Invalid,
}

/// A request that has its id.
pub(crate) struct Order<'a> {
    pub(crate) id: u16,
    pub(crate) cid: usize,
    pub(crate) direction: Direction,
    pub(crate) message: &'a [u8],
    pub(crate) resent: bool,
}

/// The paths that are up.
pub(crate) struct Table {
    pub(crate) epoch: Option<Epoch>,
    pub(crate) routes: KVec<Arc<Route>>,
}

/// Takes a session's requests. It may outlive the session, and then refuses them.
pub struct Transport {
    pub(crate) table: Rcu<Table>,
    /// Emptied when the session closes, since its user may well hold the transport.
    pub(crate) events: Rcu<Arc<dyn Events>>,
    pub(crate) policy: Atomic<u32>,
    /// How many paths the session has, up or not.
    paths: Atomic<usize>,
    /// Fixed by the first path.
    terms: SetOnce<(Limits, Pin<KBox<Permits>>)>,
    turns: PerCpu<Atomic<usize>>,
    pub(crate) cpus: usize,
    pub(crate) poll_queues: usize,
}

impl Transport {
    pub(crate) fn new(poll_queues: usize) -> Result<Arc<Self>> {
        let transport = Self {
            table: Rcu::new(),
            events: Rcu::new(),
            policy: Atomic::new(Policy::default() as u32),
            paths: Atomic::new(0),
            terms: SetOnce::new(),
            turns: PerCpu::new(|| Atomic::new(0))?,
            cpus: base::cpu::ids().max(1),
            poll_queues,
        };
        Ok(Arc::new(transport, GFP_KERNEL)?)
    }

    /// What requests must keep to.
    pub fn limits(&self) -> Limits {
        self.terms.as_ref().map(|terms| terms.0).unwrap_or_default()
    }

    /// The present epoch, or `None` while no path is up.
    pub fn epoch(&self) -> Option<Epoch> {
        self.table.read(|table| table?.epoch)
    }

    /// Whether the session has paths and each of them carries requests.
    pub fn all_paths_up(&self) -> bool {
        let mut up = 0;
        self.each_route(|route| up += usize::from(!route.link.health.has_failed()));
        up != 0 && up >= self.paths.load(Relaxed)
    }

    pub(crate) fn set_paths(&self, paths: usize) {
        self.paths.store(paths, Relaxed);
    }

    /// Sends a request: a `message` of up to 288 bytes, and data. Never sleeps.
    ///
    /// With `more`, it may stay behind until a submit without, or a [`Transport::commit`], on the
    /// same queue. The payload is completed in a soft interrupt or in process context, with the
    /// server's result, or with `ECONNABORTED` if and only if the epoch ended first.
    #[inline]
    pub fn submit(
        &self,
        epoch: Epoch,
        queue: Queue,
        direction: Direction,
        message: &[u8],
        payload: Payload,
        more: bool,
    ) -> Result<(), (Refusal, Payload)> {
        let (Some(cid), Some(permits)) = (self.cid(queue), self.permits()) else {
            return Err((Refusal::Invalid, payload));
        };
        let Some(id) = permits.try_take() else {
            return Err((Refusal::Busy, payload));
        };
        let order = Order {
            id,
            cid,
            direction,
            message,
            resent: false,
        };
        let sent = match self.dispatch(epoch, &order, payload, more) {
            Err((Refusal::Busy, payload)) => self.retry_mapping(epoch, &order, payload, permits),
            sent => sent,
        };
        sent.inspect_err(|_| self.release(id))
    }

    /// The adapter was short of DMA addresses. Waiting helps only while a request is in flight,
    /// whose end frees some and announces room.
    #[cold]
    fn retry_mapping(
        &self,
        epoch: Epoch,
        order: &Order<'_>,
        payload: Payload,
        permits: &Permits,
    ) -> Result<(), (Refusal, Payload)> {
        permits.starve();
        let mut inflight = 0;
        self.each_route(|route| inflight += route.link.inflight.load(Relaxed));
        match self.dispatch(epoch, order, payload, false) {
            Err((Refusal::Busy, payload)) if inflight == 0 => Err((Refusal::Invalid, payload)),
            sent => sent,
        }
    }

    /// Sends what was submitted to `queue` with `more`.
    pub fn commit(&self, queue: Queue) {
        if let Some(cid) = self.cid(queue) {
            self.each_route(|route| route.commit(cid));
        }
    }

    /// Handles what has arrived on a poll queue, and returns how much that was. Never sleeps.
    pub fn poll(&self, poll_queue: usize) -> usize {
        let mut handled = 0;
        if let Some(cid) = self.cid(Queue::Poll(poll_queue)) {
            self.each_route(|route| {
                handled += route
                    .queue_pairs
                    .get(cid)
                    .map_or(0, |qp| qp.poll(POLL_BUDGET));
            });
        }
        handled
    }

    /// Hands a request to the path that the policy picks.
    pub(crate) fn dispatch(
        &self,
        epoch: Epoch,
        order: &Order<'_>,
        payload: Payload,
        more: bool,
    ) -> Result<(), (Refusal, Payload)> {
        let writable = order.direction == Direction::Write || payload.is_writable();
        if order.message.len() > MAX_MESSAGE
            || payload.len() > self.limits().max_io_size
            || !(writable || payload.is_empty())
        {
            return Err((Refusal::Invalid, payload));
        }
        // A path that goes down leaves the table, and waits for readers, before it collects its
        // requests. So a request that has found a path is never lost there.
        self.table.read(|table| {
            let routes = match table {
                Some(table) if table.epoch == Some(epoch) => &table.routes[..],
                Some(_) | None => &[],
            };
            let turn = || self.turns.local().fetch_add(1, Relaxed);
            let Some(route) = self.policy().choose(routes, turn) else {
                return Err((Refusal::NoPath, payload));
            };
            route.start(order, payload, more)?;
            if !more && routes.len() > 1 {
                routes.iter().for_each(|route| route.commit(order.cid));
            }
            Ok(())
        })
    }

    /// Ends a request that is on no path any more. No lock may be held.
    #[inline]
    pub(crate) fn finish(&self, id: u16, payload: Payload, result: Result) {
        self.release(id);
        payload.complete(result);
    }

    #[inline(always)]
    pub(crate) fn release(&self, id: u16) {
        if self.permits().is_some_and(|permits| permits.release(id)) {
            self.announce_room();
        }
    }

    pub(crate) fn announce_room(&self) {
        self.events.read(|events| events.map(|e| e.room()));
    }

    pub(crate) fn announce_news(&self) {
        self.events.read(|events| events.map(|e| e.noticed()));
    }

    #[inline]
    pub(crate) fn permits(&self) -> Option<&Permits> {
        self.terms.as_ref().map(|terms| &*terms.1)
    }

    #[inline]
    pub(crate) fn policy(&self) -> Policy {
        Policy::from_number(self.policy.load(Relaxed)).unwrap_or_default()
    }

    /// Takes a path's limits for the session's, if it has none yet. Returns the session's.
    pub(crate) fn settle(&self, offered: Limits) -> Result<Limits, Cause> {
        if self.terms.as_ref().is_none() {
            // `Session::open` connects one path at a time, so there is no race to lose.
            self.terms
                .populate((offered, Permits::new(offered.queue_depth)?));
        }
        Ok(self.limits())
    }

    /// Connection 0 is for admin messages. One per CPU follows, then one per poll queue.
    #[inline]
    fn cid(&self, queue: Queue) -> Option<usize> {
        match queue {
            Queue::Cpu(cpu) => Some(1 + cpu.checked_rem(self.cpus)?),
            Queue::Poll(n) => (n < self.poll_queues).then(|| 1 + self.cpus + n),
        }
    }

    pub(crate) fn connections(&self) -> usize {
        1 + self.cpus + self.poll_queues
    }

    #[inline]
    fn each_route(&self, mut f: impl FnMut(&Route)) {
        self.table.read(|table| {
            (table.iter().flat_map(|table| &table.routes)).for_each(|route| f(route));
        });
    }
}
