// SPDX-License-Identifier: GPL-2.0

//! The connections of one path, from either end. Every call waits for its outcome.

use crate::{wire::imm, Result, PATIENCE};
use std::{collections::VecDeque, net::Ipv4Addr, ops::Range, rc::Rc, time::Instant};
use user_verbs::{Channel, Connection, Event, Id, Outcome, ProtectionDomain, Remote};

/// The ends of the lab's first link.
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
pub const SERVER: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 2);

/// One more than a guest can have CPUs.
const MAX_CONNECTIONS: usize = 9;
const RECEIVES: usize = 32;
const RECEIVE_LEN: usize = 512;
pub const RING_LEN: usize = 32 << 10;

// The path's memory. What is being sent lies at its start.
/// A client's read buffers, or a server's chunks.
pub const DATA: usize = 64 << 10;
const RINGS: usize = DATA + (128 << 10);
const BUFFERS: usize = RINGS + (MAX_CONNECTIONS - 1) * RING_LEN;
const SIZE: usize = BUFFERS + MAX_CONNECTIONS * RECEIVES * RECEIVE_LEN;

// Tags of work requests. A receive's is the number of its buffer.
const AWAITED: u64 = u64::MAX;
const IGNORED: u64 = u64::MAX - 1;

/// Where our mailbox for connection `cid` lies.
pub fn ring(cid: usize) -> usize {
    RINGS + (cid - 1) * RING_LEN
}

fn buffer(number: usize) -> Range<usize> {
    let start = BUFFERS + number * RECEIVE_LEN;
    start..start + RECEIVE_LEN
}

/// Anything that the peer sends, heartbeats aside.
#[derive(Debug)]
pub struct Message {
    pub cid: usize,
    pub immediate: Option<u32>,
    pub data: Vec<u8>,
}

pub struct Path {
    connections: Vec<Connection>,
    domain: Option<Rc<ProtectionDomain>>,
    pub channel: Rc<Channel>,
    pub events: VecDeque<Event>,
    pub messages: VecDeque<Message>,
    sent: Option<Outcome>,
    pub closed: bool,
    /// Heartbeats get no answer.
    pub silent: bool,
}

impl Path {
    pub fn new() -> Result<Self> {
        Ok(Self {
            connections: Vec::new(),
            domain: None,
            channel: Channel::new()?,
            events: VecDeque::new(),
            messages: VecDeque::new(),
            sent: None,
            closed: false,
            silent: false,
        })
    }

    pub fn memory(&self) -> &ProtectionDomain {
        self.domain.as_ref().expect("the path has a connection")
    }

    /// Makes `id` the next connection.
    pub fn add(&mut self, id: Id) -> Result<&Connection> {
        let (id, cid) = (Rc::new(id), self.connections.len());
        let domain = match &self.domain {
            Some(domain) => domain,
            None => self.domain.insert(ProtectionDomain::new(&id, SIZE)?),
        };
        let connection = Connection::new(id, domain)?;
        for number in cid * RECEIVES..(cid + 1) * RECEIVES {
            connection.receive(number as u64, buffer(number))?;
        }
        self.connections.push(connection);
        Ok(&self.connections[cid])
    }

    fn pump(&mut self) -> Result {
        let completed = self.take_completions()?;
        match self.channel.next_event(if completed { 0 } else { 1 })? {
            Some(Event::Disconnected) => {
                self.closed = true;
                self.take_completions()?;
                // A client that closes in good order waits for this.
                self.connections.iter().for_each(Connection::disconnect);
            }
            Some(event) => self.events.push_back(event),
            None => (),
        }
        Ok(())
    }

    fn take_completions(&mut self) -> Result<bool> {
        let Some(domain) = self.domain.clone() else {
            return Ok(false);
        };
        let mut any = false;
        while let Some(completion) = domain.poll()? {
            any = true;
            let Outcome::Received { len, immediate } = completion.outcome else {
                if completion.tag == AWAITED {
                    self.sent = Some(completion.outcome);
                }
                continue;
            };
            let number = completion.tag as usize;
            let (cid, start) = (number / RECEIVES, buffer(number).start);
            let data = domain.read(start..start + len);
            let connection = &self.connections[cid];
            connection.receive(completion.tag, buffer(number))?;
            if immediate != Some(imm::HEARTBEAT) {
                let message = Message {
                    cid,
                    immediate,
                    data,
                };
                self.messages.push_back(message);
            } else if !self.silent {
                let answer = Some(imm::HEARTBEAT_ACK);
                connection.send(IGNORED, 0..0, Some(Remote::default()), answer)?;
            }
        }
        Ok(any)
    }

    /// Keeps the path going until `ready` has a result.
    pub fn wait<T>(
        &mut self,
        what: &str,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(result) = ready(self) {
                return Ok(result);
            }
            ensure!(!self.closed, "the path was closed before {what}");
            ensure!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
            self.pump()?;
        }
    }

    pub fn event(&mut self) -> Result<Event> {
        self.wait("a connection event", |path| path.events.pop_front())
    }

    pub fn message(&mut self) -> Result<Message> {
        self.wait("a message", |path| path.messages.pop_front())
    }

    /// Waits for the peer to close the path.
    pub fn await_close(&mut self) -> Result {
        self.wait("the peer to close the path", |path| {
            path.closed.then_some(())
        })
    }

    /// Sends `bytes`, to `target` if there is one, and says how the peer's adapter took them.
    pub fn post(
        &mut self,
        cid: usize,
        bytes: &[u8],
        target: Option<Remote>,
        immediate: Option<u32>,
    ) -> Result<Outcome> {
        ensure!(!self.closed, "the path was closed too early");
        self.memory().write(0, bytes);
        self.connections[cid].send(AWAITED, 0..bytes.len(), target, immediate)?;
        // A peer that closes at once may never acknowledge.
        self.wait("a completion", |path| {
            path.sent.take().or(path.closed.then_some(Outcome::Flushed))
        })
    }

    fn deliver(
        &mut self,
        cid: usize,
        bytes: &[u8],
        to: Option<Remote>,
        imm: Option<u32>,
    ) -> Result {
        match self.post(cid, bytes, to, imm)? {
            Outcome::Sent | Outcome::Flushed => Ok(()),
            other => Err(format!("the peer's adapter refused: {other:?}").into()),
        }
    }

    pub fn send(&mut self, cid: usize, bytes: &[u8], immediate: Option<u32>) -> Result {
        self.deliver(cid, bytes, None, immediate)
    }

    pub fn write(
        &mut self,
        cid: usize,
        bytes: &[u8],
        to: Remote,
        immediate: Option<u32>,
    ) -> Result {
        self.deliver(cid, bytes, Some(to), immediate)
    }

    /// Sends an immediate alone.
    pub fn signal(&mut self, cid: usize, immediate: u32) -> Result {
        self.write(cid, &[], Remote::default(), Some(immediate))
    }

    /// Sends `bytes`, which the peer's adapter must not take.
    pub fn bounce(
        &mut self,
        cid: usize,
        bytes: &[u8],
        to: Option<Remote>,
        imm: Option<u32>,
    ) -> Result {
        let outcome = self.post(cid, bytes, to, imm)?;
        ensure!(outcome != Outcome::Sent, "the peer's adapter took it");
        Ok(())
    }
}
