// SPDX-License-Identifier: GPL-2.0

//! Stands in for the network, the adapters, `bindings/rdma` and `rtrs/common/health.rs`.
//!
//! A connection is reliable and ordered until one end closes it. Even then, some of what that end
//! had posted may still arrive.

use crate::{
    agenda::Actor,
    client,
    mailbox::{Batch, Mailbox},
    oracle::Stamp,
    server,
    world::World,
    Invariant,
};
use rnbd_proto::{
    identity::Marks,
    io::Io,
    message::{OpenReply, OPEN_REPLY_LEN},
};
use rtrs_proto::{
    connect::Request,
    heartbeat::{Heartbeat, Pulse},
    imm::Imm,
    io::{Direction, Fence},
};
use std::{collections::VecDeque, mem};

/// One for admin messages, and two for I/O.
pub(crate) const CONNECTIONS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Server,
}

impl Side {
    fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

/// One end of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct End {
    pub(crate) link: usize,
    pub(crate) cid: usize,
    pub(crate) side: Side,
}

impl End {
    pub(crate) fn new(link: usize, cid: usize, side: Side) -> Self {
        Self { link, cid, side }
    }

    pub(crate) fn peer(self) -> Self {
        Self::new(self.link, self.cid, self.side.other())
    }
}

/// What RNBD asks or answers. A stamp stands for a block's data.
#[derive(Clone, Copy)]
pub(crate) enum Content {
    Open,
    Opened(OpenReply, Option<Marks>),
    Io(Io, Stamp),
}

impl Content {
    /// Which way the request's data goes, and its length.
    pub(crate) fn data(&self) -> (Direction, usize) {
        match self {
            Self::Open | Self::Opened(..) => (Direction::Read, OPEN_REPLY_LEN),
            Self::Io(io, _) if io.operation.modifies() => (Direction::Write, io.bytes as usize),
            Self::Io(io, _) => (Direction::Read, io.bytes as usize),
        }
    }
}

/// What comes with an immediate.
pub(crate) enum Body {
    Empty,
    Fence([u8; Fence::LEN]),
    Chunk(Content),
    Batch(Batch),
}

/// A work request, as the other end notices it.
pub(crate) enum Packet {
    /// A registration, an invalidation, or data without an immediate.
    Silent,
    Handshake,
    Message(u32, Body),
}

/// Why a work request's completion is wanted.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    Mail,
    Invalidation(usize),
}

/// The completion of a signalled work request, which retires those before it too.
struct Sent {
    retires: usize,
    tag: Option<Tag>,
}

enum Completion {
    Received(Packet),
    Sent(Sent),
}

#[derive(Default)]
pub(crate) struct QueuePair {
    pub(crate) open: bool,
    outstanding: usize,
    unsignalled: usize,
    wire: VecDeque<(Packet, Option<Sent>)>,
    completions: VecDeque<Completion>,
    signals: Vec<Imm>,
    /// The ids that wait for room.
    pub(crate) waiting: VecDeque<usize>,
    pub(crate) mailbox: Option<Mailbox>,
    /// The client's requests that went by mail, or the server's that are being served.
    pub(crate) in_progress: usize,
}

#[derive(Default)]
pub(crate) struct Health {
    pub(crate) failed: bool,
    pub(crate) heard: bool,
    /// The other end's half of the handshake has arrived.
    pub(crate) greeted: bool,
}

/// Both ends of one attempt to connect. Arrays of two go by [`Side`].
pub(crate) struct Link {
    pub(crate) route: usize,
    pub(crate) request: Request,
    pub(crate) health: [Health; 2],
    queue_pairs: [[QueuePair; CONNECTIONS]; 2],
    pub(crate) client: client::Link,
    pub(crate) server: server::Link,
}

impl World<'_> {
    pub(crate) fn queue_pair(&mut self, end: End) -> &mut QueuePair {
        &mut self.links[end.link].queue_pairs[end.side as usize][end.cid]
    }

    /// Sends a connect request. It stands for those of all the link's connections.
    pub(crate) fn connect(&mut self, route: usize, request: Request) -> usize {
        let link = self.links.len();
        self.links.push(Link {
            route,
            request,
            health: Default::default(),
            queue_pairs: Default::default(),
            client: Default::default(),
            server: Default::default(),
        });
        self.wake(Actor::Connect(link));
        link
    }

    pub(crate) fn open(&mut self, link: usize, side: Side) {
        for cid in 0..CONNECTIONS {
            let size = self.setup.mailbox_size;
            let mailbox = (self.setup.mailbox && cid != 0).then(|| Mailbox::new(size));
            let queue_pair = self.queue_pair(End::new(link, cid, side));
            (queue_pair.open, queue_pair.mailbox) = (true, mailbox);
        }
    }

    /// Closes that side's connections without a word to the other.
    pub(crate) fn vanish(&mut self, link: usize, side: Side) {
        self.links[link].health[side as usize].failed = true;
        for queue_pair in &mut self.links[link].queue_pairs[side as usize] {
            queue_pair.open = false;
            queue_pair.completions.clear();
            let under_way = self.rng.usize(..=queue_pair.wire.len());
            queue_pair.wire.truncate(under_way);
        }
    }

    pub(crate) fn close(&mut self, link: usize, side: Side) {
        self.vanish(link, side);
        self.hang_up(link, side);
    }

    /// Sends a disconnect, which a cut loses.
    fn hang_up(&mut self, link: usize, from: Side) {
        let heard = self.queue_pair(End::new(link, 0, from.other())).open;
        if heard && self.cuts[self.links[link].route][from as usize] <= self.now {
            self.wake(Actor::Hangup(link, from.other()));
        }
    }

    /// If the way from that side is cut, has `actor` try again afterwards.
    fn is_held_up(&mut self, actor: Actor, link: usize, from: Side) -> bool {
        let until = self.cuts[self.links[link].route][from as usize];
        if until > self.now {
            self.wake_at(actor, until);
        }
        until > self.now
    }

    pub(crate) fn carry_connect(&mut self, link: usize) {
        if self.is_held_up(Actor::Connect(link), link, Side::Client) {
            return;
        }
        if !self.server.is_down() {
            self.accept(link);
            self.wake(Actor::Answer(link));
        } else if self.queue_pair(End::new(link, 0, Side::Client)).open {
            self.wake_within(Actor::Connect(link), 2000);
        }
    }

    pub(crate) fn carry_answer(&mut self, link: usize) {
        if self.is_held_up(Actor::Answer(link), link, Side::Server) {
            return;
        }
        if !self.queue_pair(End::new(link, 0, Side::Client)).open {
            self.hang_up(link, Side::Client);
        } else if self.links[link].server.was_accepted() {
            self.links[link].client.accepted = true;
            self.wake(Actor::Path(self.links[link].route));
        } else {
            self.fail(link, Side::Client);
        }
    }

    /// Whether `count` more work requests fit.
    pub(crate) fn has_room(&mut self, end: End, count: usize) -> bool {
        let fits = self.queue_pair(end).outstanding + count <= self.setup.send_depth;
        if !fits {
            self.saw("waits for a send queue");
        }
        fits
    }

    pub(crate) fn post(&mut self, end: End, packet: Packet, tag: Option<Tag>) {
        let depth = self.setup.send_depth;
        let queue_pair = self.queue_pair(end);
        queue_pair.outstanding += 1;
        queue_pair.unsignalled += 1;
        let sent = (tag.is_some() || queue_pair.unsignalled >= depth / 4).then(|| Sent {
            retires: mem::take(&mut queue_pair.unsignalled),
            tag,
        });
        queue_pair.wire.push_back((packet, sent));
        let (fits, first) = (queue_pair.outstanding <= depth, queue_pair.wire.len() == 1);
        self.require(fits, Invariant::NoOverflow, "a send queue overflows");
        if first {
            self.wake(Actor::Wire(end));
        }
    }

    pub(crate) fn send(&mut self, end: End, immediate: Imm, body: Body) {
        self.post(end, Packet::Message(immediate.encode(), body), None);
    }

    /// Sends a bare immediate, as soon as there is room.
    pub(crate) fn signal(&mut self, end: End, signal: Imm) {
        let signals = &mut self.queue_pair(end).signals;
        if !signals.contains(&signal) {
            signals.push(signal);
        }
        self.pump(end);
    }

    /// Sends all that can be sent.
    pub(crate) fn pump(&mut self, end: End) {
        if !self.queue_pair(end).open {
            return;
        }
        while !self.queue_pair(end).signals.is_empty() && self.has_room(end, 1) {
            let signal = self.queue_pair(end).signals.remove(0);
            self.send(end, signal, Body::Empty);
        }
        match end.side {
            Side::Client => self.pump_client(end),
            Side::Server => self.pump_server(end),
        }
    }

    pub(crate) fn carry(&mut self, end: End) {
        let peer_gone = !self.queue_pair(end.peer()).open;
        if peer_gone || self.is_held_up(Actor::Wire(end), end.link, end.side) {
            // The adapter may run out of retries. If not, only the heartbeat tells.
            if self.rng.bool() && self.queue_pair(end).open {
                self.wake_within(Actor::Hangup(end.link, end.side), 2000);
            }
            return;
        }
        let wire = &mut self.queue_pair(end).wire;
        let Some((packet, sent)) = wire.pop_front() else {
            return;
        };
        if !wire.is_empty() {
            self.wake(Actor::Wire(end));
        }
        if !matches!(packet, Packet::Silent) {
            self.complete(end.peer(), Completion::Received(packet));
        }
        if let Some(sent) = sent.filter(|_| self.queue_pair(end).open) {
            self.complete(end, Completion::Sent(sent));
        }
    }

    fn complete(&mut self, end: End, completion: Completion) {
        let completions = &mut self.queue_pair(end).completions;
        completions.push_back(completion);
        if completions.len() == 1 {
            self.wake(Actor::Handler(end));
        }
    }

    pub(crate) fn handle(&mut self, end: End) {
        let completions = &mut self.queue_pair(end).completions;
        let Some(completion) = completions.pop_front() else {
            return;
        };
        if !completions.is_empty() {
            self.wake(Actor::Handler(end));
        }
        match completion {
            Completion::Received(packet) => self.received(end, packet),
            Completion::Sent(Sent { retires, tag }) => {
                self.queue_pair(end).outstanding -= retires;
                match tag {
                    Some(Tag::Mail) => self.mail_completed(end),
                    Some(Tag::Invalidation(id)) => self.invalidated(end.link, id),
                    None => (),
                }
                self.pump(end);
            }
        }
    }

    fn received(&mut self, end: End, packet: Packet) {
        let health = &mut self.links[end.link].health[end.side as usize];
        health.heard = true;
        if health.failed && end.side == Side::Server {
            return;
        }
        let Packet::Message(immediate, body) = packet else {
            health.greeted = true;
            return self.wake(self.owner_of(end.link, end.side));
        };
        match (self.honest(Imm::decode(immediate)), end.side) {
            (Some(Imm::Heartbeat), _) => self.signal(end, Imm::HeartbeatAck),
            (Some(Imm::HeartbeatAck) | None, _) => (),
            (Some(immediate), Side::Client) => self.client_received(end, immediate, body),
            (Some(immediate), Side::Server) => self.server_received(end, immediate, body),
        }
    }

    fn owner_of(&self, link: usize, side: Side) -> Actor {
        match side {
            Side::Client => Actor::Path(self.links[link].route),
            Side::Server => Actor::Owner(link),
        }
    }

    /// Keeps up the heartbeat of a link that is up.
    pub(crate) fn supervise(&mut self, link: usize, side: Side, heartbeat: &mut Heartbeat) {
        let timeout = self.setup.heartbeat_timeouts[side as usize];
        loop {
            let heard = &mut self.links[link].health[side as usize].heard;
            match heartbeat.poll(self.now, timeout, || mem::take(heard)) {
                Pulse::Rest(time) => {
                    return self.wake_at(self.owner_of(link, side), self.now + time);
                }
                Pulse::Probe => self.signal(End::new(link, 0, side), Imm::Heartbeat),
                Pulse::Dead => {
                    self.saw("heartbeat timeouts");
                    return self.fail(link, side);
                }
            }
        }
    }
}
