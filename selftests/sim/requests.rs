// SPDX-License-Identifier: GPL-2.0

//! Stands in for `rtrs/server/{admit,conn,session,slot,worker}.rs` and `rnbd/server`: a request's
//! way through its gate to the device, and its reply.

use crate::{
    agenda::Actor,
    fabric::{Body, Content, End, Packet, Side, Tag},
    mailbox::Batch,
    oracle::{Stamp, BLOCKS},
    world::{World, IDS},
    Bug, Invariant,
};
use rnbd_proto::{digest::Digest, identity::Marks, io::Io, message::OpenReply};
use rtrs_proto::{
    gate::{Entry, LinkId},
    imm::Imm,
    io::{Direction, Fence},
    mailbox::{Notice, ReplyRecord, RequestRecord, MAX_DATA},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Held,
    Invalidating,
    Queued,
    Served,
    Answered,
}

#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) phase: Phase,
    cid: usize,
    by_mail: bool,
    closes_chunk: bool,
    /// The request, and then its answer.
    content: Content,
}

pub(crate) struct Bio {
    link: usize,
    io: Io,
    stamp: Stamp,
}

impl World<'_> {
    fn slot(&mut self, link: usize, id: usize) -> &mut Slot {
        self.links[link].server.slots[id].as_mut().unwrap()
    }

    fn phase(&self, link: usize, id: usize) -> Option<Phase> {
        self.links[link].server.slots[id].map(|slot| slot.phase)
    }

    pub(crate) fn server_received(&mut self, end: End, immediate: Imm, body: Body) {
        match (immediate, body) {
            (Imm::Request(place), Body::Chunk(content)) => {
                if let Some((id, _)) = self.honest(self.setup.geometry.locate(place)) {
                    self.admit(end, id.into(), content, false);
                }
            }
            (Imm::Mail(notice), Body::Batch(batch)) => self.admit_batch(end, notice, batch),
            (Imm::Fence, Body::Fence(bytes)) => {
                self.links[end.link].server.fence = self.honest(Fence::decode(&bytes));
                self.wake(Actor::Owner(end.link));
            }
            _ => self.require(false, Invariant::NoViolation, "unexpected message"),
        }
    }

    fn admit_batch(&mut self, end: End, notice: Notice, batch: Batch) {
        let mut room = self.collect(end, notice, &batch).unwrap_or(0);
        for (header, content) in batch.records {
            let Some(record) = self.honest(RequestRecord::decode(header, room)) else {
                return;
            };
            room -= record.size();
            self.admit(end, record.id.into(), content, true);
        }
        self.require(room == 0, Invariant::NoViolation, "a batch has a tail");
        self.pump(end);
    }

    fn admit(&mut self, end: End, id: usize, content: Content, by_mail: bool) {
        let link = end.link;
        let slot = Slot {
            phase: Phase::Held,
            cid: end.cid,
            by_mail,
            closes_chunk: self.setup.always_invalidate && content.data().1 > MAX_DATA,
            content,
        };
        let free = self.links[link].server.slots[id].replace(slot).is_none();
        self.require(free, Invariant::OneOwner, "a server's slot is filled twice");

        let (gate, waiter) = &mut self.server.session.gates[id];
        let waits = gate.enter(link as LinkId) != Entry::Go;
        if let Some(superseded) = std::mem::replace(waiter, waits.then_some(link)) {
            self.wake(Actor::Worker(superseded));
        }
        if waits && !self.has(Bug::NoGate) {
            self.saw("requests held at a gate");
            self.wake(Actor::Worker(link));
        } else {
            self.pass_gate(link, id);
        }
    }

    fn pass_gate(&mut self, link: usize, id: usize) {
        let slot = self.slot(link, id);
        if slot.closes_chunk {
            slot.phase = Phase::Invalidating;
            self.enqueue(link, id);
        } else if slot.cid == 0 {
            slot.phase = Phase::Queued;
            self.wake(Actor::Worker(link));
        } else {
            self.serve(link, id);
        }
    }

    fn leave_gate(&mut self, id: usize) {
        let (gate, waiter) = &mut self.server.session.gates[id];
        let awaited = gate.leave();
        if let Some(link) = waiter.filter(|_| awaited) {
            self.wake(Actor::Worker(link));
        }
    }

    pub(crate) fn invalidated(&mut self, link: usize, id: usize) {
        if !self.has_failed(link, Side::Server) {
            self.serve(link, id);
        }
    }

    /// Frees the gates of a closed link's requests that never started.
    pub(crate) fn drop_unserved(&mut self, link: usize) {
        for id in 0..IDS {
            if let Some(Phase::Invalidating | Phase::Queued) = self.phase(link, id) {
                self.links[link].server.slots[id] = None;
                self.leave_gate(id);
            }
        }
    }

    pub(crate) fn run_worker(&mut self, link: usize) {
        match self.links[link].server.opening {
            Some((id, 0)) => self.end_open(link, id),
            Some(_) => return,
            None => (),
        }
        for id in 0..IDS {
            if self.has_failed(link, Side::Server) {
                return;
            }
            match self.phase(link, id) {
                Some(Phase::Held) => self.knock_again(link, id),
                Some(Phase::Queued) => return self.serve(link, id),
                _ => (),
            }
        }
    }

    fn knock_again(&mut self, link: usize, id: usize) {
        match self.server.session.gates[id].0.resume(link as LinkId) {
            Entry::Go => self.pass_gate(link, id),
            Entry::Wait { abandoned } => self.fail(abandoned as usize, Side::Server),
            Entry::Superseded => self.fail(link, Side::Server),
        }
    }

    fn serve(&mut self, link: usize, id: usize) {
        let slot = self.slot(link, id);
        slot.phase = Phase::Served;
        let (end, content) = (End::new(link, slot.cid, Side::Server), slot.content);
        self.queue_pair(end).in_progress += 1;

        let session = &mut self.server.session;
        if let Content::Io(io, stamp) = content {
            let ours = session.device == Some(io.device);
            let free = session.bios[id].replace(Bio { link, io, stamp }).is_none();
            self.require(ours, Invariant::RightDevice, "I/O has a stale device id");
            self.require(free, Invariant::OneOwner, "an id's bio is claimed twice");
            let stalls = self.rng.u8(..16) == 0;
            self.wake_within(
                Actor::Bio(id),
                if stalls { self.setup.device_stall } else { 1 },
            );
        } else {
            let running = (0..IDS).filter(|id| session.bios[*id].is_some());
            let running: u32 = running.map(|id| 1u32 << id).sum();
            let awaited = if self.has(Bug::NoDrain) { 0 } else { running };
            self.links[link].server.opening = Some((id, awaited));
            self.wake(Actor::Worker(link));
        }
    }

    fn end_open(&mut self, link: usize, id: usize) {
        self.links[link].server.opening = None;
        self.server.devices += 1;
        let reply = OpenReply {
            device: *(self.server.session.device).get_or_insert(self.server.devices),
            sectors: BLOCKS as u64,
            logical_block_size: 512,
            write_cache: self.setup.write_cache,
            ..OpenReply::default()
        };
        let boot = Digest(u128::from(self.oracle.crashes).to_le_bytes());
        let marks = Marks::new(boot, Some(Digest::of(&[b"disk"])), 1, 0);
        let marks = self.setup.gives_marks.then_some(marks);
        self.respond(link, id, Content::Opened(reply, marks));
    }

    pub(crate) fn end_bio(&mut self, id: usize) {
        let Some(Bio { link, io, stamp }) = self.server.session.bios[id].take() else {
            return;
        };
        for n in 0..self.server.session.links.len() {
            let other = self.server.session.links[n];
            if let Some((_, awaited)) = &mut self.links[other].server.opening {
                *awaited &= !(1 << id);
                self.wake(Actor::Worker(other));
            }
        }
        let stamp = self.perform(&io, stamp);
        self.respond(link, id, Content::Io(io, stamp));
    }

    fn respond(&mut self, link: usize, id: usize, answer: Content) {
        self.leave_gate(id);
        let slot = self.slot(link, id);
        (slot.phase, slot.content) = (Phase::Answered, answer);
        let end = End::new(link, slot.cid, Side::Server);
        self.queue_pair(end).in_progress -= 1;
        self.enqueue(link, id);
        if self.has_failed(link, Side::Server) && !self.has(Bug::LostWakeUp) {
            self.wake(Actor::Owner(link));
        }
    }

    fn enqueue(&mut self, link: usize, id: usize) {
        let end = End::new(link, self.slot(link, id).cid, Side::Server);
        if !self.queue_pair(end).open {
            return;
        }
        if !(self.queue_pair(end).waiting.is_empty() && self.attempt(end, id, true)) {
            self.queue_pair(end).waiting.push_back(id);
        }
        let serving = self.queue_pair(end).in_progress;
        self.flush_mail(end, serving, None);
    }

    pub(crate) fn pump_server(&mut self, end: End) {
        while let Some(&id) = self.queue_pair(end).waiting.front() {
            if !self.attempt(end, id, false) {
                break;
            }
            self.queue_pair(end).waiting.pop_front();
        }
        let serving = self.queue_pair(end).in_progress;
        self.flush_mail(end, serving, None);
    }

    /// Posts what a request needs, which is `fresh` or has waited. Returns false for lack of room.
    fn attempt(&mut self, end: End, id: usize, fresh: bool) -> bool {
        if self.slot(end.link, id).phase == Phase::Invalidating {
            let fits = self.has_room(end, 1);
            if fits {
                self.post(end, Packet::Silent, Some(Tag::Invalidation(id)));
            }
            return fits;
        }
        let alone = fresh && self.queue_pair(end).in_progress == 0;
        let sent = self.reply(end, id, alone);
        if sent {
            self.links[end.link].server.slots[id] = None;
        }
        sent
    }

    /// Returns false if there is no room for all of the reply.
    fn reply(&mut self, end: End, id: usize, alone: bool) -> bool {
        let slot = *self.slot(end.link, id);
        let len = match slot.content.data() {
            (Direction::Read, len) => len,
            (Direction::Write, _) => 0,
        };
        if slot.by_mail {
            let header = ReplyRecord {
                id: id as u16,
                errno: 0,
                data_len: len as u16,
            };
            let record = (header.encode(), slot.content);
            let serving = self.queue_pair(end).in_progress;
            return (alone && self.mail_lone(end, header.id, record, len))
                || self.mail(end, record, header.size(), serving);
        }

        let data_apart = self.setup.always_invalidate && len != 0;
        let cost = 1 + usize::from(data_apart) + usize::from(slot.closes_chunk);
        if !self.has_room(end, if self.has(Bug::CheapReply) { 1 } else { cost }) {
            return false;
        }
        (1..cost).for_each(|_| self.post(end, Packet::Silent, None));
        let (id, errno) = (id as u32, 0);
        self.send(end, Imm::Reply { id, errno }, Body::Chunk(slot.content));
        true
    }
}
