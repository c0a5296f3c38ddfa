// SPDX-License-Identifier: GPL-2.0

//! The course of a schedule: map a disk, use it in a storm of faults, and take it all down.

use crate::{
    agenda::Actor,
    fabric::Side,
    oracle::BLOCKS,
    world::{any_timeout, World, ROUTES},
    Invariant::{CloseEnds, CompletesOnce, Recovers},
};
use rnbd_proto::outage::Event;
use rtrs_proto::{
    path::{Order, State},
    Millis,
};

/// How long an act without faults may take. A half-open link alone can cost 30 s.
pub(crate) const PATIENCE: Millis = 120_000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Act {
    Map,
    Storm {
        steps: u32,
    },
    /// No new faults: every request must end, and the disk come back.
    Calm,
    Close,
}

impl World<'_> {
    pub(crate) fn play(&mut self) {
        match self.act {
            Act::Map if self.is_mapped() => {
                (1..self.rng.usize(1..=2 * ROUTES).min(ROUTES)).for_each(|n| self.add_path(n));
                let steps = self.rng.u32(4..40);
                self.begin(Act::Storm { steps }, 20);
            }
            // One time in four, the session is closed in the thick of it.
            Act::Storm { steps: 0 } if self.rng.u8(..4) == 0 => self.close_session(),
            Act::Storm { steps: 0 } => self.begin(Act::Calm, 20),
            Act::Storm { steps } => {
                self.strike();
                let pause = [2, 2, 2, 2, 10, 10, 100, 1000][self.rng.usize(..8)];
                self.begin(Act::Storm { steps: steps - 1 }, pause);
            }
            Act::Calm if self.is_mapped() && self.oracle.outstanding == 0 => self.close_session(),
            Act::Map | Act::Calm => {
                self.revive_paths();
                self.wake_within(Actor::Script, 200);
            }
            Act::Close => (),
        }
    }

    fn begin(&mut self, act: Act, pause: Millis) {
        (self.act, self.deadline) = (act, self.now + PATIENCE);
        self.wake_within(Actor::Script, pause);
    }

    fn strike(&mut self) {
        let route = self.rng.usize(..ROUTES);
        let what = match self.rng.u8(..32) {
            ..14 => return self.burst(),
            14..18 => {
                let until = self.now + (self.rng.u64(..4000) >> self.rng.u8(..4));
                let ways = [0..1, 1..2, 0..2, 0..2];
                self.cuts[route][ways[self.rng.usize(..4)].clone()].fill(until);
                self.burst();
                "faults: a route is cut"
            }
            18..21 => {
                let side = [Side::Client, Side::Server][self.rng.usize(..2)];
                if let Some(&link) = self.session.up.get(route) {
                    self.fail(link, side);
                }
                "faults: a link breaks at one end"
            }
            21..23 => {
                let link = &self.links[self.rng.usize(..self.links.len())];
                self.connect(link.route, link.request);
                "faults: a connect request comes again"
            }
            23 => {
                self.reload();
                "faults: the server is reloaded"
            }
            24 => {
                self.crash();
                "faults: the server crashes"
            }
            pick => {
                self.administer(pick - 25, route);
                "admin actions"
            }
        };
        self.saw(what);
    }

    fn burst(&mut self) {
        for _ in 0..self.rng.u8(1..=8) {
            let block = self.rng.usize(..BLOCKS);
            self.ask(block);
        }
    }

    fn administer(&mut self, pick: u8, route: usize) {
        let had_lost = self.disk.ledger.has_lost(self.disk.tenancy);
        match pick {
            0 => self.order(route, Order::Reconnect),
            1 => self.order(route, Order::Disconnect),
            2 => self.order(route, Order::Remove),
            3 => self.add_path(route),
            4 => {
                let timeout = any_timeout(&mut self.rng);
                self.step_outage(Event::Timeout(timeout));
            }
            5 => self.disk.ledger.accept_loss(),
            // The last user closes the disk.
            _ => self.disk.tenancy += u32::from(self.oracle.outstanding == 0),
        }
        if had_lost && !self.disk.ledger.has_lost(self.disk.tenancy) {
            self.forgive();
        }
    }

    /// Does what an admin would who wants the disk back.
    fn revive_paths(&mut self) {
        if !self.session.has_paths() {
            self.add_path(0);
        }
        for route in 0..ROUTES {
            let path = self.session.paths[route].as_ref();
            if path.is_some_and(|path| path.machine.state() == State::Closed) {
                self.order(route, Order::Reconnect);
            }
        }
    }

    fn close_session(&mut self) {
        self.step_outage(Event::Unmap);
        (0..ROUTES).for_each(|route| self.order(route, Order::Remove));
        self.begin(Act::Close, 0);
    }

    /// Nothing more happens, or not in time.
    pub(crate) fn check_end(&mut self) {
        let (ended, closed) = (self.oracle.outstanding == 0, self.act == Act::Close);
        self.require(ended, CompletesOnce, "a request never ends");
        self.require(closed, Recovers, "the disk stays closed");
        let client_gone = !self.session.has_paths();
        self.require(client_gone, CloseEnds, "a client's path never goes");
        let server_gone = self.server.session.links.is_empty();
        self.require(server_gone, CloseEnds, "a server's link never goes");
    }
}
