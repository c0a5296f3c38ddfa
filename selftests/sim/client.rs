// SPDX-License-Identifier: GPL-2.0

//! Stands in for `rtrs/client/{conn,link,slot,transport}.rs`: a request's way out and back.

use crate::{
    agenda::Actor,
    disk::Caller,
    fabric::{Body, Content, End, Packet, Side},
    mailbox::Batch,
    world::{World, IDS},
    Bug, Invariant,
};
use rtrs_proto::{
    imm::Imm,
    io::{Direction, Fence},
    mailbox::{Notice, ReplyRecord, RequestRecord, MAX_DATA, UNIT},
    policy::Load,
};

const MESSAGE_LEN: u16 = 32;

#[derive(Clone, Copy)]
struct Slot {
    cid: usize,
    content: Content,
}

/// The client's side of a link.
#[derive(Default)]
pub(crate) struct Link {
    pub(crate) accepted: bool,
    pub(crate) epoch: u32,
    pub(crate) latency: u64,
    /// Another path's thread has its turn to fence through this link.
    pub(crate) fence_taken: bool,
    /// A fence has not been confirmed.
    pub(crate) fencing: bool,
    unsent_fence: Option<Fence>,
    slots: [Option<Slot>; IDS],
}

impl Link {
    pub(crate) fn inflight(&self) -> usize {
        self.slots.iter().flatten().count()
    }
}

struct Route<'a>(usize, &'a Link);

impl Load for Route<'_> {
    fn inflight(&self) -> usize {
        self.1.inflight()
    }

    fn latency(&self) -> u64 {
        self.1.latency
    }
}

pub(crate) enum Refusal {
    Busy,
    NoPath,
}

impl World<'_> {
    pub(crate) fn submit(
        &mut self,
        epoch: u32,
        cid: usize,
        content: Content,
        caller: Caller,
    ) -> Result<(), Refusal> {
        let permits = &self.session.permits[..self.setup.geometry.queue_depth().into()];
        let id = permits.iter().position(Option::is_none);
        let id = id.ok_or(Refusal::Busy)?;
        self.start(epoch, id, Slot { cid, content })?;
        self.session.permits[id] = Some(caller);
        Ok(())
    }

    fn start(&mut self, epoch: u32, id: usize, slot: Slot) -> Result<(), Refusal> {
        if self.session.epoch() != Some(epoch) {
            return Err(Refusal::NoPath);
        }
        self.session.turn += 1;
        let route = |&link: &usize| Route(link, &self.links[link].client);
        let routes: Vec<_> = self.session.up.iter().map(route).collect();
        let routes: Vec<_> = routes.iter().collect();
        let chosen = self.setup.policy.choose(&routes, || self.session.turn);
        let link = chosen.ok_or(Refusal::NoPath)?.0;

        let free = self.links[link].client.slots[id].replace(slot).is_none();
        self.require(free, Invariant::OneOwner, "a client's slot is filled twice");
        let end = End::new(link, slot.cid, Side::Client);
        self.queue_pair(end).waiting.push_back(id);
        self.pump(end);
        Ok(())
    }

    /// Ends a request with its reply, or with none because the epoch is over.
    fn finish(&mut self, id: usize, reply: Option<Content>) {
        match self.session.permits[id].take() {
            Some(caller) => self.answered(caller, reply),
            None => self.require(false, Invariant::CompletesOnce, "a free id is released"),
        }
        self.wake(Actor::Dispatch);
    }

    /// Moves one request off a closed link. Returns false if none is left.
    pub(crate) fn evacuate_one(&mut self, link: usize) -> bool {
        let Link { slots, epoch, .. } = &mut self.links[link].client;
        let Some((id, slot)) = (0..IDS).find_map(|id| Some((id, slots[id].take()?))) else {
            return false;
        };
        let epoch = *epoch;
        match self.start(epoch, id, slot) {
            Ok(()) => self.saw("requests moved to another path"),
            Err(_) if self.has(Bug::DropsRequest) => (),
            Err(_) => self.finish(id, None),
        }
        true
    }

    pub(crate) fn send_fence(&mut self, link: usize, fence: Fence) {
        let client = &mut self.links[link].client;
        (client.fencing, client.unsent_fence) = (true, Some(fence));
        self.pump(End::new(link, 0, Side::Client));
        self.saw("fences");
    }

    pub(crate) fn pump_client(&mut self, end: End) {
        let fence = self.links[end.link].client.unsent_fence;
        if let Some(fence) = fence.filter(|_| end.cid == 0 && self.has_room(end, 1)) {
            self.links[end.link].client.unsent_fence = None;
            self.send(end, Imm::Fence, Body::Fence(fence.encode()));
        }
        while let Some(&id) = self.queue_pair(end).waiting.front() {
            if !self.send_request(end, id) {
                break;
            }
            self.queue_pair(end).waiting.pop_front();
        }
        let mailed = self.queue_pair(end).in_progress;
        self.flush_mail(end, mailed.saturating_sub(1), Some(mailed));
    }

    fn send_request(&mut self, end: End, id: usize) -> bool {
        let content = self.links[end.link].client.slots[id].unwrap().content;
        let (direction, len) = content.data();
        if self.queue_pair(end).mailbox.is_some() && len <= MAX_DATA {
            let record = RequestRecord {
                id: id as u16,
                direction,
                message_len: MESSAGE_LEN,
                data_len: len as u16,
            };
            let others = self.queue_pair(end).in_progress;
            let mailed = self.mail(end, (record.encode(), content), record.size(), others);
            self.queue_pair(end).in_progress += usize::from(mailed);
            return mailed;
        }

        let registers = direction == Direction::Read && len != 0;
        if !self.has_room(end, 1 + usize::from(registers)) {
            return false;
        }
        if registers {
            self.post(end, Packet::Silent, None);
        }
        let header_at = len as u32 + u32::from(MESSAGE_LEN);
        let place = self.setup.geometry.announce(id as u16, header_at);
        self.send(end, place, Body::Chunk(content));
        true
    }

    pub(crate) fn client_received(&mut self, end: End, immediate: Imm, body: Body) {
        let client = &mut self.links[end.link].client;
        match (immediate, body) {
            (Imm::Reply { id, .. }, Body::Chunk(reply)) => self.replied(end, id as usize, reply),
            (Imm::Mail(notice), Body::Batch(batch)) => self.replies(end, notice, batch),
            (Imm::LoneReply(id, notice), Body::Batch(batch)) => {
                let len = match client.slots[usize::from(id)].map(|slot| slot.content.data()) {
                    Some((Direction::Read, len)) => len.div_ceil(UNIT) as u16,
                    Some((Direction::Write, _)) | None => 0,
                };
                self.collect(end, Notice { len, ..notice }, &batch);
                self.queue_pair(end).in_progress -= 1;
                self.replied(end, id.into(), batch.records[0].1);
                self.pump(end);
            }
            (Imm::Fenced, _) if client.fencing => {
                client.fencing = false;
                self.wake_paths();
            }
            _ => self.require(false, Invariant::NoViolation, "unexpected message"),
        }
    }

    fn replies(&mut self, end: End, notice: Notice, batch: Batch) {
        let mut room = self.collect(end, notice, &batch).unwrap_or(0);
        for (header, reply) in batch.records {
            let Some(record) = self.honest(ReplyRecord::decode(header, room)) else {
                return;
            };
            room -= record.size();
            self.queue_pair(end).in_progress -= 1;
            self.replied(end, record.id.into(), reply);
        }
        self.require(room == 0, Invariant::NoViolation, "a batch has a tail");
        self.pump(end);
    }

    fn replied(&mut self, end: End, id: usize, reply: Content) {
        let slot = self.links[end.link].client.slots[id].take();
        let awaited = slot.is_some_and(|slot| slot.cid == end.cid);
        self.require(awaited, Invariant::CompletesOnce, "a reply is not awaited");
        self.finish(id, Some(reply));
    }
}
