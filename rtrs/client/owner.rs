// SPDX-License-Identifier: GPL-2.0

//! The thread that owns a path's connections.
//!
//! The thread connects, keeps up the heartbeat, tears down and moves requests elsewhere, all in
//! turn. Handlers and admins only record what they want and wake it. A thread of its own, unlike a
//! work item, can sleep through all that and still makes progress when memory is short.

use crate::{
    connect::{Connections, Plan},
    history::Event,
    link::Link,
    params,
    path::{Identity, Path},
    request::{Epoch, Refusal, Submission},
    slot::Evicted,
    supervise::{prove, supervise},
};
use base::prelude::*;
use rtrs::{
    proto::{
        connect::{Features, Request},
        io::Fence,
        path::State,
        Millis,
    },
    Cause, Health,
};

/// A C server refuses a path until it has finished closing that path's last link. For this long
/// after a close, such a refusal is not a failed attempt.
const CLOSING_TIME: Millis = 3000;
const CLOSING_POLL: Millis = 100;
/// How long a resend waits when the other adapter is short of DMA addresses.
const MAPPING_PAUSE: Millis = 10;
/// The limit for each step of connecting follows the heartbeat timeout within these bounds.
const STEP_TIMEOUTS: (u32, u32) = (5000, 30_000);

/// What only the thread knows.
struct Owner<'a> {
    path: &'a Path,
    identity: Identity,
    /// The identity is that of a removed path, and no link of this one has come up with it.
    inherited: bool,
    /// The path's place in the session.
    rank: u64,
    /// Whether the path may create the session on the server. One that is added beside others may
    /// not until it has been up, or it could lead to another server.
    trusted: bool,
    /// Its last link failed under load, so the next must show that it carries data.
    suspect: bool,
}

/// The thread.
pub(crate) fn run(path: &Path, rank: u64, first_of_session: bool) {
    let identity = path.control.lock().identity;
    let mut owner = Owner {
        path,
        identity,
        inherited: identity.links != 0,
        rank,
        trusted: first_of_session,
        suspect: false,
    };
    loop {
        let now = now_ms();
        let state = path.advance(now);
        // Before others take what the last link has left.
        path.session.reserve.refill();

        match state {
            State::Connecting => owner.attempt(),
            State::Waiting { until } => drop(path.bell.wait(Some(until.saturating_sub(now)))),
            State::Closed => drop(path.bell.wait(None)),
            State::Dead => return,
            State::Connected | State::Closing(_) => (),
        }
    }
}

impl<'a> Owner<'a> {
    /// Lives through one link. Leaves the path closing, or connecting if the link did not count.
    fn attempt(&mut self) {
        let path = self.path;
        let health = match Arc::pin_init(Health::new(path.bell.clone()), GFP_KERNEL) {
            Ok(health) => health,
            Err(error) => return path.failed(Event::ConnectFailed(error.into())),
        };
        if !path.begin(&health) {
            return;
        }
        self.identity.links = self.identity.links.wrapping_add(1);
        let is_held = |cause: Cause| cause.error == ECONNRESET && cause.rejection.is_some();
        match self.connect_and_serve(&health) {
            Ok(()) => self.identity.closed_at = Some(now_ms()),
            Err(cause)
                if is_held(cause)
                    && (self.identity.closed_at).is_some_and(|at| now_ms() < at + CLOSING_TIME) =>
            {
                path.session.reserve.refill();
                let until = now_ms() + CLOSING_POLL;
                while path.bell.wait(Some(until.saturating_sub(now_ms()))) {}
            }
            // A C server keeps the removed path, but takes a new one if the route has changed.
            Err(cause) if is_held(cause) && self.inherited => {
                (self.identity, self.inherited) = (Identity::fresh(), false);
            }
            Err(cause) => {
                if cause.error == ECANCELED {
                    self.identity.closed_at = Some(now_ms());
                }
                path.failed(Event::ConnectFailed(cause));
            }
        }
        let mut control = path.control.lock();
        (control.health, control.link) = (None, None);
        control.identity = self.identity;
    }

    /// Fails only if the link does not come up.
    fn connect_and_serve(&mut self, health: &Arc<Health>) -> Result<(), Cause> {
        let (path, session) = (self.path, &self.path.session);
        // While a path is up, a server that does not know the session is not the one it talks to.
        let may_create = self.trusted && !session.multipath.any_up();
        let plan = self.plan(may_create);
        let mut connections = Connections::connect(&plan, health, |limits| session.settle(limits))?;
        // A handshake would open the session on a server that has restarted since another path
        // came up, and further paths would then join it within the old epoch.
        if may_create && session.multipath.any_up() {
            return Ok(());
        }
        connections.listen()?;
        if let Some(keys) = session.keys.offer() {
            session.keys.confirm(connections.prove(&plan, &keys)?);
        }
        let link = connections.shake_hands(&plan, &path.stats, self.rank)?;
        path.control.lock().link = Some(link.state.clone());
        // A C server's paths share their chunks, so the packet could land on another's request.
        if self.suspect && link.can_fence() {
            prove(&link, plan.timeout.into())?;
        }
        let loaded = &session.multipath.selector.loaded;
        loaded.lock().push(link.clone(), GFP_KERNEL)?;
        let joined = session.multipath.join(&link, &plan);
        if let Ok(Some(epoch)) = joined {
            (self.trusted, self.inherited) = (true, false);
            self.serve(&mut connections, &link, epoch);
            // The next number is that of the probes for this link.
            self.identity.links = self
                .identity
                .links
                .wrapping_add(u16::from(!link.can_fence()));
        }
        loaded.lock().retain(|other| !Arc::ptr_eq(other, &link));
        joined.map(drop)
    }

    fn plan(&self, may_create: bool) -> Plan<'a> {
        let (session, settings) = (&self.path.session, &self.path.session.settings);
        Plan {
            name: &session.name,
            address: self.path.address,
            request: Request {
                cid: 0,
                connections: (1 + session.cpus + session.poll_queues) as u16,
                attempt: self.identity.links,
                path: self.identity.uuid,
                session: session.uuid,
                may_create,
                features: Features::all(params::extensions.get())
                    .with_proof(session.keys.host.is_some()),
            },
            tos: settings.tos.get().try_into().ok(),
            timeout: (settings.heartbeat_timeout(false)).clamp(STEP_TIMEOUTS.0, STEP_TIMEOUTS.1),
            cpus: session.cpus,
            notifier: &session.notifier,
            reserve: &session.reserve,
        }
    }

    /// Carries requests until the link fails, and then finds them another.
    fn serve(&mut self, connections: &mut Connections, link: &Arc<Link>, epoch: Epoch) {
        let (path, multipath) = (self.path, &self.path.session.multipath);
        (path.session.settings.fenced).store(link.can_fence(), Relaxed);
        path.established(connections.ends);

        let cause = supervise(link, &path.session);
        path.failed(Event::Lost(cause));
        let fence = Fence {
            path: self.identity.uuid,
            attempt: self.identity.links,
        };
        multipath.leave(link, fence);
        connections.close();
        let loaded = link.state.inflight.load(Relaxed) != 0;
        self.suspect = loaded && cause.error != ECANCELED;
        if loaded {
            multipath.fence(link, &fence, &self.plan(false), epoch);
            self.evacuate(link, epoch);
        } else {
            multipath.lost.forget(&fence);
        }
        if cause.error == ECANCELED {
            connections.linger();
        }
        multipath.lost.note_farewell(link, &fence);
    }

    /// Sends the requests of a closed link again, under the same ids, or fails them.
    fn evacuate(&self, link: &Link, epoch: Epoch) {
        let (path, state, multipath) = (self.path, &link.state, &self.path.session.multipath);
        let Ok(quiet) = link.domain.quiesce() else {
            return;
        };
        let (mut moved, mut failed) = (0, 0);
        for (id, slot) in (0..=u16::MAX).zip(&state.slots) {
            let mut slot = slot.lock();
            let Some(evicted) = slot.evict(&quiet) else {
                continue;
            };
            let envelope = slot.envelope.clone();
            drop(slot);
            let payload = match evicted {
                Evicted::Unanswered(payload) => payload,
                Evicted::Answered(payload, errno) => {
                    state.finish(id, payload, errno);
                    continue;
                }
                Evicted::Abandoned(payload) => {
                    state.free(id, Err(ECANCELED));
                    payload
                        .into_iter()
                        .for_each(|it| it.complete(Err(ECANCELED)));
                    continue;
                }
            };

            state.inflight.fetch_sub(1, Relaxed);
            let request = Submission {
                id,
                cid: envelope.cid,
                direction: envelope.direction,
                message: envelope.message.as_bytes(),
                resent: true,
            };
            let mut sent = multipath.selector.dispatch(epoch, &request, payload, false);
            while let Err((Refusal::Busy, payload)) = sent {
                path.bell.wait(Some(MAPPING_PAUSE));
                sent = multipath.selector.dispatch(epoch, &request, payload, false);
            }
            match sent {
                Ok(()) => moved += 1,
                Err((refusal, payload)) => {
                    multipath.settle();
                    state.label.complete(id, Err(refusal.into()));
                    state.permits.finish(id, payload, Err(refusal.into()));
                    failed += 1;
                }
            }
        }
        path.record(&mut path.control.lock(), Event::Evacuated(moved, failed));
    }
}
