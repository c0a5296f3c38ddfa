// SPDX-License-Identifier: GPL-2.0

//! A path: its state and history, which admins and its owner change and wait for.

use crate::{
    address::PathAddress,
    history::{Event, History},
    link_state::LinkState,
    shared::Shared,
    stats::Stats,
    trace,
};
use base::prelude::*;
use rtrs::{
    proto::{
        path::{self, AdminAction, AfterDrain, State},
        Millis, Uuid,
    },
    Cause, Ends, Health,
};

/// How the server knows a path.
#[derive(Clone, Copy, Default)]
pub(crate) struct Identity {
    pub(crate) uuid: Uuid,
    /// The number of the latest link.
    pub(crate) links: u16,
    /// When we last closed a link, or called an attempt off.
    pub(crate) closed_at: Option<Millis>,
}

impl Identity {
    pub(crate) fn fresh() -> Self {
        let mut this = Self::default();
        base::random::fill(&mut this.uuid);
        this
    }
}

pub(crate) struct Control {
    pub(crate) machine: path::Path,
    /// As of the latest attempt that has ended, so it is final once the path is dead.
    pub(crate) identity: Identity,
    /// That of the link that is being set up or is up.
    pub(crate) health: Option<Arc<Health>>,
    /// That link, from its handshake on.
    pub(crate) link: Option<Arc<LinkState>>,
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
    #[pin]
    pub(crate) control: Mutex<Control>,
    #[pin]
    changed: Condition,
}

impl Path {
    pub(crate) fn new(
        session: Arc<Shared>,
        address: PathAddress,
        identity: Identity,
    ) -> Result<Arc<Self>> {
        let control = Control {
            machine: path::Path::default(),
            identity,
            health: None,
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
            control <- new_mutex!(control),
            changed <- Condition::new(),
        });
        Arc::pin_init(path, GFP_KERNEL)
    }

    /// Takes an admin's action. Returns the number of the first attempt that follows it.
    pub(crate) fn apply(&self, action: AdminAction) -> Result<u64> {
        let mut control = self.control.lock();
        let next = control.machine.attempt().wrapping_add(1);
        if action != AdminAction::Reconnect {
            self.trace(&control).close();
        }
        control.machine.apply(action).map_err(|_| EBUSY)?;
        if let Some(health) = &control.health {
            health.fail(Cause::new(ECANCELED, "closed by request"));
        }
        self.bell.ring();
        self.changed.notify_all();
        Ok(next)
    }

    /// Sleeps until `attempt` is decided. Fails with its cause's errno, or `EINTR`.
    pub(crate) fn await_outcome(&self, attempt: u64) -> Result {
        self.changed.wait_for(None, || {
            let control = self.control.lock();
            let error = control.history.last_error.map_or(ECONNABORTED, |c| c.error);
            Some(control.machine.outcome(attempt)?.then_some(()).ok_or(error))
        })?
    }

    /// Sleeps until the path's state is one that is `wanted`. A fatal signal gives `EINTR`.
    pub(crate) fn await_state(&self, wanted: impl Fn(State) -> bool) -> Result {
        let holds = || wanted(self.control.lock().machine.state()).then_some(());
        self.changed.wait_for(None, holds)
    }

    /// For the owner, while there is no link: moves on, and returns the new state.
    pub(crate) fn advance(&self, now: u64) -> State {
        let mut control = self.control.lock();
        let before = control.machine.state();
        control.machine.drained(now, &self.session.settings.retry());
        control.machine.tick(now);
        let state = control.machine.state();
        if (before, state) == (State::Closing(AfterDrain::Retry), State::Closed) {
            self.trace(&control).close();
            self.record(&mut control, Event::GaveUp);
        }
        drop(control);
        self.changed.notify_all();
        state
    }

    /// For the owner: an attempt begins. Returns false if an admin has called it off.
    pub(crate) fn begin(&self, health: &Arc<Health>) -> bool {
        let mut control = self.control.lock();
        let wanted = control.machine.state() == State::Connecting;
        if wanted {
            control.health = Some(health.clone());
            self.trace(&control).attempt();
        }
        wanted
    }

    /// For the owner: the link carries requests.
    pub(crate) fn established(&self, ends: Ends) {
        let mut control = self.control.lock();
        if control.ends.replace(ends).is_some() {
            self.stats.reconnects.add(1, Relaxed);
        }
        // If an admin has overtaken the attempt, it has failed the link too.
        if control.machine.established(now_ms()) {
            self.record(&mut control, Event::Connected);
        }
        drop(control);
        self.changed.notify_all();
    }

    /// For the owner: the attempt or the link has ended.
    pub(crate) fn failed(&self, event: Event) {
        let mut control = self.control.lock();
        if control.machine.state() == State::Connecting && control.ends.is_some() {
            self.stats.failed_reconnects.add(1, Relaxed);
        }
        self.trace(&control).failure(event);
        control.machine.failed(now_ms());
        self.record(&mut control, event);
    }

    fn trace<'a>(&'a self, control: &'a Control) -> trace::Path<'a> {
        trace::Path {
            session: &self.session.name,
            address: match &control.ends {
                Some(ends) => ends,
                None => &self.address,
            },
            machine: &control.machine,
            max_attempts: self.session.settings.max_reconnect_attempts.get(),
            stats: &self.stats,
        }
    }

    pub(crate) fn record(&self, control: &mut Control, event: Event) {
        control.history.record(event);
        let (name, address) = (Escaped(&self.session.name), self.address);
        match event {
            Event::Lost(cause) | Event::ConnectFailed(cause) if cause.error == ECANCELED => (),
            Event::Connected if control.machine.attempt() == 1 => (),
            // Each call has its own rate limit, so that retries drown no other line.
            Event::ConnectFailed(_) if control.ends.is_none() => {
                base::err_limited!("{name}: path {address}: {event}\n")
            }
            Event::Connected | Event::Evacuated(..) => {
                base::info_limited!("{name}: path {address}: {event}\n")
            }
            Event::ConnectFailed(_) => {
                base::info_limited!("{name}: path {address}: {event}\n")
            }
            Event::Lost(_) | Event::GaveUp => {
                base::warn_limited!("{name}: path {address}: {event}\n")
            }
        }
    }
}
