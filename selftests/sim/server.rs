// SPDX-License-Identifier: GPL-2.0

//! Stands in for `rtrs/server/{accept,directory,handshake,owner}.rs`: links and their session.

use crate::{
    agenda::Actor,
    fabric::{End, Packet, Side},
    requests::{Bio, Phase, Slot},
    world::{World, IDS},
    Bug,
};
use rtrs_proto::{
    connect::is_later, gate::Gate, heartbeat::Heartbeat, imm::Imm, io::Fence, Millis,
};

const HANDSHAKE_TIMEOUT: Millis = 30_000;

/// Where a link's owner is.
#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Unborn,
    /// Waits for the handshake until then.
    Accepted(Millis),
    Serving(Heartbeat),
    /// The connections are closed, and the worker may still run.
    Closed,
    /// It starts no more requests, and waits for those that it has started.
    Quiet,
    Gone,
}

/// The server's side of a link.
#[derive(Default)]
pub(crate) struct Link {
    stage: Stage,
    pub(crate) fence: Option<Fence>,
    pub(crate) slots: [Option<Slot>; IDS],
    /// The worker is in the open with that id, and waits for the bios in that set.
    pub(crate) opening: Option<(usize, u32)>,
}

impl Link {
    pub(crate) fn was_accepted(&self) -> bool {
        !matches!(self.stage, Stage::Unborn)
    }

    fn is_quiet(&self) -> bool {
        matches!(self.stage, Stage::Quiet | Stage::Gone)
    }
}

/// It lasts as long as it has a link.
#[derive(Default)]
pub(crate) struct Session {
    /// In the order of their arrival.
    pub(crate) links: Vec<usize>,
    /// A handshake has succeeded.
    known: bool,
    /// Each with the link to wake when it is left.
    pub(crate) gates: [(Gate, Option<usize>); IDS],
    pub(crate) device: Option<u32>,
    pub(crate) bios: [Option<Bio>; IDS],
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Power {
    #[default]
    Listening,
    Unloading,
    Down,
}

#[derive(Default)]
pub(crate) struct Server {
    power: Power,
    pub(crate) session: Session,
    /// Counts the opens. No two get the same id, so a stale one always shows.
    pub(crate) devices: u32,
}

impl Server {
    pub(crate) fn is_down(&self) -> bool {
        self.power == Power::Down
    }
}

impl World<'_> {
    /// Reloads the modules, which leaves the device's cache alone.
    pub(crate) fn reload(&mut self) {
        if self.server.power == Power::Listening {
            self.server.power = Power::Unloading;
            self.fail_links(|_, _| true);
            self.wake(Actor::Boot);
        }
    }

    pub(crate) fn crash(&mut self) {
        for link in std::mem::take(&mut self.server.session).links {
            self.vanish(link, Side::Server);
            self.links[link].server = Link {
                stage: Stage::Gone,
                ..Link::default()
            };
        }
        self.lose_power();
        self.server.power = Power::Down;
        self.wake_within(Actor::Boot, 1000);
    }

    pub(crate) fn boot(&mut self) {
        if self.server.session.links.is_empty() {
            self.server.power = Power::Listening;
        }
    }

    /// Accepts the connect request of `link`, or leaves it unborn.
    pub(crate) fn accept(&mut self, link: usize) {
        let (route, request) = (self.links[link].route, self.links[link].request);
        let session = &self.server.session;
        let known = match self.has(Bug::KnownTooSoon) {
            true => !session.links.is_empty(),
            false => session.known,
        };
        let in_the_way = |&other: &usize| {
            let (its_route, its) = (self.links[other].route, self.links[other].request);
            !self.has_failed(other, Side::Server)
                && match its.path == request.path {
                    true => !is_later(request.attempt, its.attempt),
                    false => its_route == route,
                }
        };
        if self.server.power != Power::Listening
            || !(known || request.may_create)
            || session.links.iter().any(in_the_way)
        {
            return self.saw("connects refused");
        }
        self.fail_links(|world, other| world.links[other].request.path == request.path);
        self.server.session.links.push(link);
        self.links[link].server.stage = Stage::Accepted(self.now + HANDSHAKE_TIMEOUT);
        self.open(link, Side::Server);
        self.wake(Actor::Owner(link));
    }

    /// Fails the links that `chosen` picks. Returns whether all of them are quiet.
    pub(crate) fn fail_links(&mut self, chosen: impl Fn(&Self, usize) -> bool) -> bool {
        let mut quiet = true;
        for link in self.server.session.links.clone() {
            if chosen(self, link) {
                self.fail(link, Side::Server);
                quiet &= self.links[link].server.is_quiet();
            }
        }
        quiet
    }

    pub(crate) fn run_owner(&mut self, link: usize) {
        let failed = self.has_failed(link, Side::Server);
        self.links[link].server.stage = match self.links[link].server.stage {
            Stage::Unborn | Stage::Gone => return,
            Stage::Accepted(deadline) if !failed && self.now < deadline => {
                if !self.shake_hands(link) {
                    return self.wake_at(Actor::Owner(link), deadline);
                }
                Stage::Serving(Heartbeat::new(self.now))
            }
            Stage::Serving(mut heartbeat) if !failed => {
                self.tend_fence(link);
                self.supervise(link, Side::Server, &mut heartbeat);
                self.links[link].server.stage = Stage::Serving(heartbeat);
                return;
            }
            Stage::Accepted(_) | Stage::Serving(_) => {
                self.close(link, Side::Server);
                Stage::Closed
            }
            Stage::Closed if self.links[link].server.opening.is_some() => return,
            Stage::Closed => {
                self.drop_unserved(link);
                for sibling in self.server.session.links.clone() {
                    self.wake(Actor::Owner(sibling));
                }
                Stage::Quiet
            }
            Stage::Quiet => {
                let mut slots = self.links[link].server.slots.iter().flatten();
                if slots.any(|slot| slot.phase == Phase::Served) {
                    return;
                }
                self.remove(link);
                Stage::Gone
            }
        };
        self.wake(Actor::Owner(link));
    }

    fn shake_hands(&mut self, link: usize) -> bool {
        let mut earlier = (self.server.session.links.iter()).take_while(|other| **other != link);
        let ours = &self.links[link];
        let in_the_way = earlier.any(|&other| {
            self.links[other].route == ours.route && !self.links[other].server.is_quiet()
        });
        if in_the_way || !ours.health[Side::Server as usize].greeted {
            return false;
        }
        self.server.session.known = true;
        self.post(End::new(link, 0, Side::Server), Packet::Handshake, None);
        true
    }

    fn tend_fence(&mut self, link: usize) {
        let Some(fence) = self.links[link].server.fence else {
            return;
        };
        if self.fail_links(|world, other| {
            let request = &world.links[other].request;
            other != link && fence.covers(&request.path, request.attempt)
        }) {
            self.links[link].server.fence = None;
            self.signal(End::new(link, 0, Side::Server), Imm::Fenced);
        }
    }

    fn remove(&mut self, link: usize) {
        self.server.session.links.retain(|other| *other != link);
        if self.server.session.links.is_empty() {
            self.server.session = Session::default();
            self.wake(Actor::Boot);
        }
    }
}
