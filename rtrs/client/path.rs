// SPDX-License-Identifier: GPL-2.0

//! A path, and the thread that owns its connections.
//!
//! The thread connects, keeps up the heartbeat, tears down and moves requests elsewhere, all in
//! turn. Handlers and admins only record what they want and wake it. A thread of its own, unlike a
//! work item, can sleep through all that and still makes progress when memory is short.

use crate::{
    conn::Conn,
    connect::{Attempt, Plan},
    history::{Event, History},
    link::{Link, Route},
    roster::Joined,
    session::Shared,
    stats::Stats,
    trace, transport, Epoch, PathAddress, Refusal,
};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Full, Relaxed},
        new_condvar, new_mutex, Arc, CondVar, Mutex,
    },
};
use base::{
    sync::Bell,
    text::Escaped,
    time::{now_ms, now_ns},
};
use rtrs::{
    proto::{
        connect::{Features, Request},
        imm::Imm,
        io::Fence,
        path::{self, AdminAction, State},
        Millis, Uuid,
    },
    Cause, Ends,
};

/// A C server refuses a path until it has finished closing that path's last link. For this long
/// after a close, such a refusal is not a failed attempt.
const CLOSING_TIME: Millis = 3000;
const CLOSING_POLL: Millis = 100;
/// How long a resend waits when the other adapter is short of DMA addresses.
const MAPPING_PAUSE: Millis = 10;
/// The limit for each step of connecting follows the heartbeat timeout within these bounds.
const STEP_TIMEOUTS: (u32, u32) = (5000, 30_000);

pub(crate) struct Control {
    pub(crate) machine: path::Path,
    /// The link that is being set up or is up.
    pub(crate) link: Option<Arc<Link>>,
    /// As of the latest link that came up.
    pub(crate) ends: Option<Ends>,
    pub(crate) history: History,
}

#[pin_data]
pub(crate) struct Path {
    pub(crate) session: Arc<Shared>,
    pub(crate) address: PathAddress,
    pub(crate) stats: Arc<Stats>,
    pub(crate) bell: Arc<Bell>,
    uuid: Uuid,
    rank: u64,
    #[pin]
    pub(crate) control: Mutex<Control>,
    #[pin]
    changed: CondVar,
}

/// What the thread remembers from one link to the next.
struct Memory {
    links: u16,
    closed_at: Option<Millis>,
    /// Whether the path may create the session on the server. One that is added beside others may
    /// not until it has been up, or it could lead to another server.
    trusted: bool,
}

impl Path {
    pub(crate) fn new(session: Arc<Shared>, address: PathAddress, rank: u64) -> Result<Arc<Self>> {
        let mut uuid = Uuid::default();
        base::random::fill(&mut uuid);
        let control = Control {
            machine: path::Path::default(),
            link: None,
            ends: None,
            history: History::new()?,
        };
        let (stats, bell) = (Stats::new()?, Arc::pin_init(Bell::new(), GFP_KERNEL)?);
        let path = pin_init!(Self {
            session,
            address,
            stats,
            bell,
            uuid,
            rank,
            control <- new_mutex!(control),
            changed <- new_condvar!(),
        });
        Arc::pin_init(path, GFP_KERNEL)
    }

    /// Gives an order. Returns the number of the first attempt that follows it.
    pub(crate) fn order(&self, order: AdminAction) -> Result<u64> {
        let mut control = self.control.lock();
        let next = control.machine.attempt().wrapping_add(1);
        trace::order(self, &control, order);
        control.machine.apply(order).map_err(|_| EBUSY)?;
        if let Some(link) = &control.link {
            link.health.fail(Cause::new(ECANCELED, "closed by request"));
        }
        self.bell.ring();
        self.changed.notify_all();
        Ok(next)
    }

    /// Sleeps until `attempt` is decided. Fails with its cause's errno, or `EINTR`.
    pub(crate) fn await_outcome(&self, attempt: u64) -> Result {
        let mut control = self.control.lock();
        loop {
            match control.machine.outcome(attempt) {
                Some(true) => return Ok(()),
                Some(false) => {
                    return Err(control.history.last_error.map_or(ECONNABORTED, |c| c.error))
                }
                None if self.changed.wait_interruptible(&mut control) => return Err(EINTR),
                None => (),
            }
        }
    }

    /// Sleeps until the path has finished closing, or a signal comes.
    pub(crate) fn await_closed(&self) {
        let mut control = self.control.lock();
        while matches!(control.machine.state(), State::Closing(_)) {
            if self.changed.wait_interruptible(&mut control) {
                return;
            }
        }
    }

    /// Sleeps until a path that has been told to go is gone.
    pub(crate) fn await_dead(&self) {
        let mut control = self.control.lock();
        while control.machine.state() != State::Dead {
            self.changed.wait(&mut control);
        }
    }

    /// The thread.
    pub(crate) fn run(&self, first_of_session: bool) {
        let mut memory = Memory {
            links: 0,
            closed_at: None,
            trusted: first_of_session,
        };
        loop {
            let (now, mut control) = (now_ms(), self.control.lock());
            let before = control.machine.state();
            control.machine.drained(now, &self.session.settings.retry());
            control.machine.tick(now);
            let state = control.machine.state();
            if (before, state) == (State::Closing(path::AfterDrain::Retry), State::Closed) {
                trace::close(self, &control);
                self.record(&mut control, Event::GaveUp);
            }
            drop(control);
            self.changed.notify_all();
            // Before others take what the last link has left.
            self.session.reserve.refill();

            match state {
                State::Connecting => self.attempt(&mut memory),
                State::Waiting { until } => drop(self.bell.wait(Some(until.saturating_sub(now)))),
                State::Closed => drop(self.bell.wait(None)),
                State::Dead => return,
                State::Connected | State::Closing(_) => (),
            }
        }
    }

    /// Lives through one link. Leaves the path closing, or connecting if the link did not count.
    fn attempt(&self, memory: &mut Memory) {
        let roster = &self.session.roster;
        let link = match Link::new(
            roster.transport.clone(),
            self.stats.clone(),
            self.bell.clone(),
        ) {
            Ok(link) => link,
            Err(error) => return self.failed(Event::ConnectFailed(error.into())),
        };
        {
            let mut control = self.control.lock();
            if control.machine.state() != State::Connecting {
                return;
            }
            control.link = Some(link.clone());
            trace::attempt(self, &control);
        }

        memory.links = memory.links.wrapping_add(1);
        // While a path is up, a server that does not know the session is not the one it talks to.
        let may_create = memory.trusted && !roster.any_up();
        let plan = self.plan(memory.links, may_create);
        let mut attempt = Attempt::new(link.clone());
        // A handshake would open the session on a server that has restarted since another path
        // came up, and further paths would then join it within the old epoch.
        let wanted = || !(may_create && roster.any_up());
        let joined = attempt.connect(&plan, wanted).and_then(|made| {
            made.map(|(route, ends)| Ok((roster.join(&route, &plan)?, route, ends)))
                .transpose()
        });
        match joined {
            Ok(Some((Joined::Yes(epoch), route, ends))) => {
                memory.trusted = true;
                self.serve(&mut attempt, &route, ends, epoch, memory.links);
                // The next number is that of the probes for this link.
                memory.links = memory.links.wrapping_add(u16::from(!route.can_fence));
                memory.closed_at = Some(now_ms());
            }
            Ok(None | Some((Joined::Doubtful, ..))) => memory.closed_at = Some(now_ms()),
            Err(cause)
                if cause.error == ECONNRESET
                    && link.progress.lock().rejected
                    && (memory.closed_at).is_some_and(|at| now_ms() < at + CLOSING_TIME) =>
            {
                attempt.close();
                let until = now_ms() + CLOSING_POLL;
                while self.bell.wait(Some(until.saturating_sub(now_ms()))) {}
            }
            Err(cause) => self.failed(Event::ConnectFailed(cause)),
        }
        self.control.lock().link = None;
    }

    fn plan(&self, attempt: u16, may_create: bool) -> Plan<'_> {
        let (session, settings) = (&self.session, &self.session.settings);
        Plan {
            name: &session.name,
            address: self.address,
            request: Request {
                cid: 0,
                connections: session.roster.transport.connections() as u16,
                attempt,
                path: self.uuid,
                session: session.uuid,
                may_create,
                features: Features::all(crate::params::extensions.get()),
            },
            tos: settings.tos(),
            timeout: (settings.heartbeat_timeout(false)).clamp(STEP_TIMEOUTS.0, STEP_TIMEOUTS.1),
            rank: self.rank,
            reserve: &session.reserve,
        }
    }

    /// Carries requests until the link fails, and then finds them another.
    fn serve(&self, attempt: &mut Attempt, route: &Arc<Route>, ends: Ends, epoch: Epoch, n: u16) {
        let (roster, settings) = (&self.session.roster, &self.session.settings);
        settings.fenced.store(route.can_fence, Relaxed);
        {
            let mut control = self.control.lock();
            if control.ends.replace(ends).is_some() {
                self.stats.reconnects.add(1, Relaxed);
            }
            // If an order has overtaken the attempt, it has failed the link too.
            if control.machine.established(now_ms()) {
                self.record(&mut control, Event::Connected);
            }
        }
        self.changed.notify_all();

        let cause = self.supervise(route);
        self.failed(Event::Lost(cause));
        let fence = Fence {
            path: self.uuid,
            attempt: n,
        };
        roster.leave(route, fence);
        attempt.close();
        if route.link.inflight.load(Relaxed) != 0 {
            roster.fence(&route.link, &fence, &self.plan(n, false), epoch);
            self.evacuate(route, epoch);
        } else {
            roster.forget(&fence);
        }
        if cause.error == ECANCELED {
            attempt.linger();
        }
        roster.note_farewell(&route.link, &fence);
    }

    fn supervise(&self, route: &Route) -> Cause {
        let link = &route.link;
        let probe = || {
            let _ = link.probed_at.cmpxchg(0, now_ns(), Relaxed);
            route.signal(Imm::Heartbeat);
            self.session.reserve.refill();
        };
        let mut asked = 0;
        let grow = || {
            let wanted = link.chunks_wanted.load(Relaxed);
            if wanted > asked {
                asked = (wanted.next_power_of_two()).min(link.transport.limits().queue_depth);
                route.signal(Imm::Grow(asked as u32));
            }
            if link.chunks_came.xchg(false, Full) {
                (route.queue_pairs.iter()).for_each(|queue_pair| Conn::drive(queue_pair, |_| ()));
            }
            Ok(())
        };
        let timeout = || self.session.settings.heartbeat_timeout(route.can_fence);
        link.health.supervise(timeout, probe, grow)
    }

    /// Sends the requests of a closed link again, under the same ids, or fails them.
    fn evacuate(&self, route: &Route, epoch: Epoch) {
        let (link, transport) = (&route.link, &route.link.transport);
        let (Ok(ready), Ok(quiet)) = (link.ready(), route.domain.quiesce()) else {
            return;
        };
        let (mut moved, mut failed) = (0, 0);
        for (id, slot) in (0..=u16::MAX).zip(&ready.slots) {
            let mut slot = slot.lock();
            let Some((payload, answer)) = slot.evict(&quiet) else {
                continue;
            };
            let (cid, direction, message) = (slot.cid, slot.direction, slot.message.clone());
            drop(slot);
            if let Some(errno) = answer {
                link.finish(id, payload, errno);
                continue;
            }

            link.inflight.fetch_sub(1, Relaxed);
            let order = transport::Order {
                id,
                cid,
                direction,
                message: message.as_bytes(),
                resent: true,
            };
            let mut sent = transport.dispatch(epoch, &order, payload, false);
            while let Err((Refusal::Busy, payload)) = sent {
                self.bell.wait(Some(MAPPING_PAUSE));
                sent = transport.dispatch(epoch, &order, payload, false);
            }
            match sent {
                Ok(()) => moved += 1,
                Err((refusal, payload)) => {
                    self.session.roster.settle();
                    trace::complete(link, id, Err(refusal.into()));
                    transport.finish(id, payload, Err(refusal.into()));
                    failed += 1;
                }
            }
        }
        self.record(&mut self.control.lock(), Event::Evacuated(moved, failed));
    }

    fn failed(&self, event: Event) {
        let mut control = self.control.lock();
        if control.machine.state() == State::Connecting && control.ends.is_some() {
            self.stats.failed_reconnects.add(1, Relaxed);
        }
        trace::failure(self, &control, event);
        control.machine.failed(now_ms());
        self.record(&mut control, event);
    }

    fn record(&self, control: &mut Control, event: Event) {
        control.history.record(event);
        let (name, address) = (Escaped(&self.session.name), self.address);
        match event {
            Event::Lost(cause) | Event::ConnectFailed(cause) if cause.error == ECANCELED => (),
            Event::Connected if control.machine.attempt() == 1 => (),
            Event::Connected | Event::Evacuated(..) => {
                base::info_limited!("{}: path {}: {}\n", name, address, event)
            }
            // An admin waits for a first attempt: others' retries must not drown its line.
            Event::ConnectFailed(_) if control.ends.is_none() => {
                base::err_limited!("{}: path {}: {}\n", name, address, event)
            }
            Event::ConnectFailed(_) => {
                base::info_limited!("{}: path {}: {}\n", name, address, event)
            }
            Event::Lost(_) | Event::GaveUp => {
                base::warn_limited!("{}: path {}: {}\n", name, address, event)
            }
        }
    }
}
