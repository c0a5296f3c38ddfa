// SPDX-License-Identifier: GPL-2.0

//! Stands in for `rtrs/client/{connect,path,roster,session}.rs`: the threads of the paths.

use crate::{
    agenda::Actor,
    disk::Caller,
    fabric::{End, Packet, Side, CONNECTIONS},
    world::{World, IDS, ROUTES},
    Bug,
};
use rtrs_proto::{
    connect::{Features, Request},
    heartbeat::Heartbeat,
    io::Fence,
    path::{self, Order, Retry, State},
    Millis, Uuid,
};

const STEP_TIMEOUT: Millis = 5000;

/// Where in its loop a path's thread is.
#[derive(Clone, Copy)]
enum Stage {
    Idle,
    Connecting,
    Greeting,
    Joining,
    /// As the first path of an epoch, it fences a link of an earlier one.
    Clearing(Fence),
    Serving(Heartbeat),
    Draining,
    /// Looks for a link to send its fence through.
    Fencing,
    FencingThrough(usize),
    Evacuating,
}

pub(crate) struct Path {
    pub(crate) machine: path::Path,
    uuid: Uuid,
    attempts: u16,
    /// Whether it may create the session on the server.
    trusted: bool,
    stage: Stage,
    /// Unless it is idle: its link, and when the present step of connecting times out.
    link: usize,
    deadline: Millis,
}

#[derive(Default)]
pub(crate) struct Session {
    /// By route.
    pub(crate) paths: [Option<Path>; ROUTES],
    /// The links that take requests.
    pub(crate) up: Vec<usize>,
    /// The present epoch, or the last.
    epoch: u32,
    unfenced: Vec<Fence>,
    /// Who has each id.
    pub(crate) permits: [Option<Caller>; IDS],
    /// Counts the choices of a path.
    pub(crate) turn: usize,
}

impl Session {
    pub(crate) fn epoch(&self) -> Option<u32> {
        (!self.up.is_empty()).then_some(self.epoch)
    }

    pub(crate) fn has_paths(&self) -> bool {
        self.paths.iter().any(Option::is_some)
    }
}

impl World<'_> {
    /// Adds a path, unless `route` has one.
    pub(crate) fn add_path(&mut self, route: usize) {
        let path = Path {
            machine: path::Path::default(),
            uuid: self.rng.u128(..).to_le_bytes(),
            // Some counters are about to wrap.
            attempts: self.rng.i16(-4..=4) as u16,
            trusted: !self.session.has_paths(),
            stage: Stage::Idle,
            link: 0,
            deadline: 0,
        };
        self.session.paths[route].get_or_insert(path);
        self.wake(Actor::Path(route));
    }

    pub(crate) fn order(&mut self, route: usize, order: Order) {
        let Some(path) = &mut self.session.paths[route] else {
            return;
        };
        if path.machine.order(order).is_ok() {
            if let Some(link) = (!matches!(path.stage, Stage::Idle)).then_some(path.link) {
                self.fail(link, Side::Client);
            }
            self.wake(Actor::Path(route));
        }
    }

    pub(crate) fn wake_paths(&mut self) {
        (0..ROUTES).for_each(|route| self.wake(Actor::Path(route)));
    }

    pub(crate) fn run_path(&mut self, route: usize) {
        let Some(mut path) = self.session.paths[route].take() else {
            return;
        };
        if let Some(stage) = self.next_stage(route, &mut path) {
            (path.stage, path.deadline) = (stage, self.now + STEP_TIMEOUT);
            self.wake(Actor::Path(route));
        }
        self.session.paths[route] = (path.machine.state() != State::Dead).then_some(path);
    }

    /// `None` means that the thread sleeps.
    fn next_stage(&mut self, route: usize, path: &mut Path) -> Option<Stage> {
        let link = path.link;
        match path.stage {
            Stage::Idle => self.idle(route, path),
            Stage::Connecting | Stage::Greeting | Stage::Clearing(_)
                if self.has_failed(link, Side::Client) || self.now >= path.deadline =>
            {
                path.machine.failed(self.now);
                Some(self.abandon(link))
            }
            Stage::Connecting if self.links[link].client.accepted => {
                if self.is_doubtful(link) {
                    return Some(self.abandon(link));
                }
                self.post(End::new(link, 0, Side::Client), Packet::Handshake, None);
                Some(Stage::Greeting)
            }
            Stage::Greeting if self.links[link].health[Side::Client as usize].greeted => {
                Some(Stage::Joining)
            }
            Stage::Clearing(fence) if !self.links[link].client.fencing => {
                self.session.unfenced.retain(|other| *other != fence);
                Some(Stage::Joining)
            }
            Stage::Connecting | Stage::Greeting | Stage::Clearing(_) => {
                self.wake_at(Actor::Path(route), path.deadline);
                None
            }
            Stage::Joining => Some(self.join(path)),
            Stage::Serving(_) if self.has_failed(link, Side::Client) => {
                path.machine.failed(self.now);
                self.leave(link);
                Some(Stage::Draining)
            }
            Stage::Serving(ref mut heartbeat) => {
                self.supervise(link, Side::Client, heartbeat);
                None
            }
            Stage::Draining => {
                self.close(link, Side::Client);
                Some(match self.links[link].client.inflight() {
                    0 => Stage::Idle,
                    _ if self.has(Bug::NoFence) => Stage::Evacuating,
                    _ => Stage::Fencing,
                })
            }
            Stage::Fencing => self.begin_fence(link),
            Stage::FencingThrough(other) => self.await_fence(link, other),
            Stage::Evacuating => Some(match self.evacuate_one(link) {
                true => Stage::Evacuating,
                false => Stage::Idle,
            }),
        }
    }

    fn idle(&mut self, route: usize, path: &mut Path) -> Option<Stage> {
        let retry = Retry {
            max_attempts: self.setup.max_attempts,
            max_delay: self.setup.retry_delay,
            random: self.rng.u32(..),
        };
        path.machine.drained(self.now, &retry);
        path.machine.tick(self.now);
        if let State::Waiting { until } = path.machine.state() {
            self.wake_at(Actor::Path(route), until);
        }
        if path.machine.state() != State::Connecting {
            return None;
        }

        path.attempts = path.attempts.wrapping_add(1);
        let request = Request {
            cid: 0,
            connections: CONNECTIONS as u16,
            attempt: path.attempts,
            path: path.uuid,
            session: [1; 16],
            may_create: path.trusted && self.session.up.is_empty(),
            features: Features {
                fence: true,
                mailbox: self.setup.mailbox,
            },
        };
        path.link = self.connect(route, request);
        self.open(path.link, Side::Client);
        Some(Stage::Connecting)
    }

    fn abandon(&mut self, link: usize) -> Stage {
        self.close(link, Side::Client);
        Stage::Idle
    }

    /// Whether `link` could be in another session of the server than the paths that are up.
    fn is_doubtful(&self, link: usize) -> bool {
        self.links[link].request.may_create && !self.session.up.is_empty()
    }

    fn join(&mut self, path: &mut Path) -> Stage {
        let link = path.link;
        if self.is_doubtful(link) {
            return self.abandon(link);
        }
        if self.session.up.is_empty() {
            if let Some(&fence) = self.session.unfenced.first() {
                self.send_fence(link, fence);
                return Stage::Clearing(fence);
            }
            self.session.epoch += 1;
            self.connectivity_changed();
        }
        self.session.up.push(link);
        self.links[link].client.epoch = self.session.epoch;
        self.links[link].client.latency = self.rng.u64(..4);
        path.trusted = true;
        path.machine.established(self.now);
        Stage::Serving(Heartbeat::new(self.now))
    }

    fn fence_for(&self, link: usize) -> Fence {
        let Request { path, attempt, .. } = self.links[link].request;
        Fence { path, attempt }
    }

    fn leave(&mut self, link: usize) {
        self.session.up.retain(|other| *other != link);
        if self.session.up.is_empty() {
            self.connectivity_changed();
        }
        self.wake_paths();
        if self.links[link].client.inflight() != 0 {
            let fence = self.fence_for(link);
            self.session.unfenced.retain(|old| old.path != fence.path);
            self.session.unfenced.push(fence);
        }
    }

    fn begin_fence(&mut self, link: usize) -> Option<Stage> {
        if self.session.epoch() != Some(self.links[link].client.epoch) {
            return Some(Stage::Evacuating);
        }
        let mut up = self.session.up.iter().copied();
        let other = up.find(|&other| !self.has_failed(other, Side::Client))?;
        if std::mem::replace(&mut self.links[other].client.fence_taken, true) {
            return None;
        }
        self.send_fence(other, self.fence_for(link));
        Some(Stage::FencingThrough(other))
    }

    fn await_fence(&mut self, link: usize, other: usize) -> Option<Stage> {
        let next = if !self.links[other].client.fencing {
            let fence = self.fence_for(link);
            self.session.unfenced.retain(|old| *old != fence);
            Stage::Evacuating
        } else if self.has_failed(other, Side::Client) {
            Stage::Fencing
        } else {
            return None;
        };
        self.links[other].client.fence_taken = false;
        self.wake_paths();
        Some(next)
    }
}
