// SPDX-License-Identifier: GPL-2.0

//! Both hosts and the network between them, on one virtual clock.

use crate::{
    agenda::{Actor, Agenda},
    disk::Disk,
    fabric::{Link, Side},
    oracle::Oracle,
    paths::Session,
    script::Act,
    server::Server,
    Bug, Invariant, Simulator,
};
use fastrand::Rng;
use rnbd_proto::outage::NoPathTimeout;
use rtrs_proto::{imm::Geometry, mailbox, policy::Policy, Millis, Violation};

/// The ways between the hosts. Each has at most one path.
pub(crate) const ROUTES: usize = 3;
/// The largest queue depth.
pub(crate) const IDS: usize = 16;

/// What a seed fixes for a whole schedule.
pub(crate) struct Setup {
    pub(crate) geometry: Geometry,
    pub(crate) send_depth: usize,
    pub(crate) mailbox: bool,
    pub(crate) mailbox_size: usize,
    pub(crate) always_invalidate: bool,
    pub(crate) policy: Policy,
    /// By [`Side`].
    pub(crate) heartbeat_timeouts: [u32; 2],
    pub(crate) max_attempts: Option<u32>,
    pub(crate) retry_delay: Millis,
    pub(crate) write_cache: bool,
    /// Whether the server tells its boots apart.
    pub(crate) gives_marks: bool,
    /// How long the backing device may sit on a request.
    pub(crate) device_stall: Millis,
    /// One step in this many stalls.
    stall_odds: u32,
}

impl Setup {
    fn new(rng: &mut Rng) -> Self {
        Self {
            geometry: Geometry::new(2 << rng.u32(..IDS.ilog2()), 132 << 10).unwrap(),
            send_depth: 4 << rng.u32(..3),
            mailbox: rng.u8(..4) != 0,
            mailbox_size: mailbox::MIN_SIZE << (rng.u8(..5) / 2),
            always_invalidate: rng.bool(),
            policy: Policy::from_number(rng.u32(..3)).unwrap(),
            heartbeat_timeouts: [rng.u32(1400..3500), rng.u32(1400..7000)],
            max_attempts: (rng.u8(..4) == 0).then(|| rng.u32(..4)),
            retry_delay: rng.u64(100..2000),
            write_cache: rng.u8(..4) != 0,
            gives_marks: rng.u8(..4) != 0,
            device_stall: 4 << (3 * rng.u32(..4)),
            stall_odds: 32 << rng.u32(..6),
        }
    }
}

pub(crate) struct World<'a> {
    simulator: &'a mut Simulator,
    agenda: Agenda,
    broken: Option<(Invariant, &'static str)>,
    pub(crate) rng: Rng,
    pub(crate) now: Millis,
    /// What has not ended by then never will.
    pub(crate) deadline: Millis,
    pub(crate) setup: Setup,
    pub(crate) act: Act,
    pub(crate) oracle: Oracle,

    pub(crate) disk: Disk,
    pub(crate) session: Session,
    /// Every attempt to connect so far.
    pub(crate) links: Vec<Link>,
    /// Until when each route carries nothing from each [`Side`].
    pub(crate) cuts: [[Millis; 2]; ROUTES],
    pub(crate) server: Server,
}

impl<'a> World<'a> {
    pub(crate) fn new(seed: u64, simulator: &'a mut Simulator) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            simulator,
            agenda: Agenda::default(),
            broken: None,
            setup: Setup::new(&mut rng),
            disk: Disk::new(any_timeout(&mut rng)),
            rng,
            now: 0,
            deadline: crate::script::PATIENCE,
            act: Act::Map,
            oracle: Oracle::default(),
            session: Session::default(),
            links: Vec::new(),
            cuts: Default::default(),
            server: Server::default(),
        }
    }

    /// Runs to the end, and returns the first thing that went wrong.
    pub(crate) fn run(mut self) -> Option<(Invariant, &'static str)> {
        self.wake(Actor::Script);
        while let Some((at, actor)) = self.agenda.pop() {
            if at > self.deadline || self.broken.is_some() {
                break;
            }
            self.now = at;
            if self.simulator.trace {
                println!("{at:>7} ms {actor:?}");
            }
            self.step(actor);
        }
        self.check_end();
        self.broken
    }

    fn step(&mut self, actor: Actor) {
        match actor {
            Actor::Script => self.play(),
            Actor::Dispatch => self.dispatch_requests(),
            Actor::Watch => self.watch(),
            Actor::Opener => self.reopen(),
            Actor::Path(route) => self.run_path(route),
            Actor::Connect(link) => self.carry_connect(link),
            Actor::Answer(link) => self.carry_answer(link),
            Actor::Hangup(link, side) => self.fail(link, side),
            Actor::Wire(end) => self.carry(end),
            Actor::Handler(end) => self.handle(end),
            Actor::Owner(link) => self.run_owner(link),
            Actor::Worker(link) => self.run_worker(link),
            Actor::Bio(id) => self.end_bio(id),
            Actor::Boot => self.boot(),
        }
    }

    /// Has `actor` run soon, or in a storm now and then only after seconds.
    pub(crate) fn wake(&mut self, actor: Actor) {
        let longest = match self.rng.u32(..self.setup.stall_odds) {
            0 if matches!(self.act, Act::Storm { .. }) => 3000,
            0..=3 => 40,
            _ => 1,
        };
        self.wake_within(actor, longest);
    }

    pub(crate) fn wake_within(&mut self, actor: Actor, longest: Millis) {
        let at = self.now + self.rng.u64(..=longest);
        self.wake_at(actor, at);
    }

    pub(crate) fn wake_at(&mut self, actor: Actor, at: Millis) {
        self.agenda.add(actor, at, self.rng.u32(..));
    }

    /// Has the owner of that side of `link` close it.
    pub(crate) fn fail(&mut self, link: usize, side: Side) {
        if !std::mem::replace(&mut self.links[link].health[side as usize].failed, true) {
            match side {
                Side::Client => self.wake_paths(),
                Side::Server => self.wake(Actor::Owner(link)),
            }
        }
    }

    pub(crate) fn has_failed(&self, link: usize, side: Side) -> bool {
        self.links[link].health[side as usize].failed
    }

    pub(crate) fn has(&self, bug: Bug) -> bool {
        self.simulator.bug == Some(bug)
    }

    pub(crate) fn saw(&mut self, what: &'static str) {
        *self.simulator.tally.entry(what).or_default() += 1;
        if self.simulator.trace {
            println!("{:11}+ {what}", "");
        }
    }

    pub(crate) fn require(&mut self, holds: bool, invariant: Invariant, otherwise: &'static str) {
        if !holds {
            self.broken.get_or_insert((invariant, otherwise));
        }
    }

    /// Both ends are honest, so nothing that one sends may be refused.
    pub(crate) fn honest<T>(&mut self, parsed: Result<T, Violation>) -> Option<T> {
        (parsed.inspect_err(|Violation(why)| self.require(false, Invariant::NoViolation, why))).ok()
    }
}

pub(crate) fn any_timeout(rng: &mut Rng) -> NoPathTimeout {
    match rng.u32(..6) {
        seconds @ ..3 => NoPathTimeout::Seconds(seconds),
        _ => NoPathTimeout::Forever,
    }
}
