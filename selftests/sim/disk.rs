// SPDX-License-Identifier: GPL-2.0

//! Stands in for the block layer and `rnbd/client/{channel,device,workers}.rs`.

use crate::{
    agenda::Actor,
    client::Refusal,
    fabric::{Content, CONNECTIONS},
    oracle::BLOCKS,
    world::World,
    Bug, Invariant,
};
use rnbd_proto::{
    flush::{Ledger, Ticket},
    identity::{Backing, Cache, Marks},
    io::{flag, Io, Operation},
    message::OpenReply,
    outage::{Event, NoPathTimeout, Outage, Phase},
};
use std::collections::VecDeque;

/// A device id, with the only epoch in which it means this device.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Route {
    epoch: u32,
    device: u32,
}

/// What a request's success means for the server's cache.
#[derive(Clone, Copy)]
pub(crate) enum Effect {
    None,
    Dirties(Route),
    Cleans(Ticket),
}

/// Who has submitted a request.
#[derive(Clone, Copy)]
pub(crate) enum Caller {
    /// In that epoch.
    Opener(u32),
    /// The user's request with that number.
    User(usize, Effect),
}

enum Opener {
    Idle,
    Asking,
    Answered(u32, OpenReply, Option<Marks>),
}

pub(crate) struct Disk {
    pub(crate) outage: Outage,
    pub(crate) ledger: Ledger,
    pub(crate) tenancy: u32,
    /// The numbers of the requests that wait for dispatch.
    pub(crate) queue: VecDeque<usize>,
    backing: Option<Backing>,
    route: Option<Route>,
    opener: Opener,
}

impl Disk {
    /// Starts in an outage, which the first open ends.
    pub(crate) fn new(timeout: NoPathTimeout) -> Self {
        let mut outage = Outage::new(timeout);
        outage.step(Event::Lost, 0);
        Self {
            outage,
            ledger: Ledger::default(),
            tenancy: 0,
            queue: VecDeque::new(),
            backing: None,
            route: None,
            opener: Opener::Idle,
        }
    }
}

impl World<'_> {
    pub(crate) fn is_mapped(&self) -> bool {
        (self.disk.route).is_some_and(|route| Some(route.epoch) == self.session.epoch())
    }

    pub(crate) fn connectivity_changed(&mut self) {
        self.wake(Actor::Watch);
        self.wake(Actor::Opener);
    }

    pub(crate) fn step_outage(&mut self, event: Event) {
        if matches!(event, Event::Lost | Event::Unmap) {
            self.disk.route = None;
        }
        self.disk.outage.step(event, self.now);
        if let Some(deadline) = self.disk.outage.deadline() {
            self.wake_at(Actor::Watch, deadline);
        }
        self.wake(Actor::Dispatch);
    }

    fn notice_loss(&mut self) {
        if self.disk.route.is_some() && !self.is_mapped() {
            self.saw("outages");
            self.step_outage(Event::Lost);
        }
    }

    pub(crate) fn watch(&mut self) {
        self.notice_loss();
        self.step_outage(Event::Tick);
    }

    pub(crate) fn reopen(&mut self) {
        let is_closed = |disk: &Disk| !matches!(disk.outage.phase(), Phase::Open | Phase::Unmapped);
        match self.disk.opener {
            Opener::Asking => (),
            Opener::Answered(epoch, reply, marks) => {
                self.disk.opener = Opener::Idle;
                if is_closed(&self.disk) {
                    self.resume(epoch, &reply, marks);
                }
                self.connectivity_changed();
            }
            Opener::Idle => {
                self.notice_loss();
                let Some(epoch) = self.session.epoch().filter(|_| is_closed(&self.disk)) else {
                    return;
                };
                match self.submit(epoch, 0, Content::Open, Caller::Opener(epoch)) {
                    Ok(()) => self.disk.opener = Opener::Asking,
                    Err(_) => self.wake_within(Actor::Opener, 100),
                }
            }
        }
    }

    fn resume(&mut self, epoch: u32, reply: &OpenReply, marks: Option<Marks>) {
        let backing = self.disk.backing.get_or_insert(Backing::new(reply, marks));
        let cache = backing.reopened(reply, marks, BLOCKS as u64);
        self.require(
            cache.is_ok(),
            Invariant::Recovers,
            "the same disk is refused",
        );
        if cache == Ok(Cache::Unknown) && !self.has(Bug::TrustsCache) {
            self.disk.ledger.cache_lost();
        }
        let device = reply.device;
        self.disk.route = Some(Route { epoch, device });
        self.step_outage(Event::Reopened);
    }

    pub(crate) fn dispatch_requests(&mut self) {
        while let Some(number) = self.disk.queue.pop_front() {
            match self.queue_request(number) {
                Ok(()) => (),
                Err(Refusal::NoPath) if !self.disk.outage.io_waits() => self.ended(number, None),
                Err(Refusal::NoPath | Refusal::Busy) => return self.disk.queue.push_front(number),
            }
        }
    }

    fn queue_request(&mut self, number: usize) -> Result<(), Refusal> {
        let route = self.disk.route.ok_or(Refusal::NoPath)?;
        let (io, stamp) = self.dispatched(number);
        let effect = match io.operation {
            Operation::Flush => {
                let Ok(ticket) = self.disk.ledger.begin_flush(self.disk.tenancy) else {
                    self.saw("flushes failed for lost writes");
                    self.ended(number, None);
                    return Ok(());
                };
                Effect::Cleans(ticket)
            }
            Operation::Write if self.setup.write_cache && io.flags & flag::FUA == 0 => {
                Effect::Dirties(route)
            }
            _ => Effect::None,
        };
        let (device, cid) = (route.device, self.rng.usize(1..CONNECTIONS));
        let content = Content::Io(Io { device, ..io }, stamp);
        self.submit(route.epoch, cid, content, Caller::User(number, effect))
    }

    /// RTRS has ended a request, with no `reply` if the epoch is over.
    pub(crate) fn answered(&mut self, caller: Caller, reply: Option<Content>) {
        match (caller, reply) {
            (Caller::Opener(epoch), Some(Content::Opened(reply, marks))) => {
                self.disk.opener = Opener::Answered(epoch, reply, marks);
                self.wake(Actor::Opener);
            }
            (Caller::Opener(_), None) => {
                self.disk.opener = Opener::Idle;
                self.wake(Actor::Opener);
            }
            (Caller::User(number, effect), Some(Content::Io(io, stamp))) => {
                match effect {
                    Effect::None => (),
                    Effect::Cleans(ticket) => self.disk.ledger.flushed(ticket),
                    Effect::Dirties(route) => {
                        self.disk.ledger.cached_write();
                        if self.disk.route != Some(route) {
                            return self.aborted(number);
                        }
                    }
                }
                self.ended(number, Some((io, stamp)));
            }
            (Caller::User(number, _), None) => self.aborted(number),
            _ => self.require(false, Invariant::OneOwner, "a reply is another request's"),
        }
    }

    fn aborted(&mut self, number: usize) {
        if self.disk.outage.io_waits() {
            self.saw("requests held over an outage");
            self.disk.queue.push_back(number);
        } else {
            self.ended(number, None);
        }
    }
}
