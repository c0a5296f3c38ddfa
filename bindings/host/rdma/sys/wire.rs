// SPDX-License-Identifier: GPL-2.0

//! What an adapter does with a queue pair's work: it sends, delivers, acknowledges and flushes.

use super::{
    dma_data_direction::*,
    memory::{check_mapped, has_just_closed, translate},
    network::{self, Route},
    pair::{Action, Pair, Posted, State},
    state,
    types::*,
};
use kernel::{
    sched::{self, Key, TaskId, MS},
    trace::{count, count_silently},
};
use std::collections::VecDeque;

/// A work request keeps its place in its queue until such an entry has been polled.
pub(super) struct Entry {
    pub(super) completion: ib_wc,
    pub(super) pair: usize,
    pub(super) sends: usize,
    pub(super) receives: usize,
}

pub(super) struct Completions {
    pub(super) raw: *mut ib_cq,
    pub(super) size: usize,
    pub(super) entries: VecDeque<Entry>,
    /// `None` if it is polled directly.
    pub(super) task: Option<TaskId>,
    pub(super) handling: bool,
    /// Between `cq_poller_disable` and `cq_poller_enable`.
    pub(super) disabled: bool,
    /// No interrupt starts its poller any more.
    pub(super) masked: bool,
    pub(super) freed: bool,
}

#[derive(Default)]
pub(crate) struct Queues {
    pub(super) pairs: Vec<Pair>,
    pub(super) completions: Vec<Completions>,
}

state!(pub(crate) fn queues() -> Queues);

pub(super) fn completion_key(cq: usize) -> Key {
    Key::new("a completion", cq)
}

fn copy_in(mut bytes: &[u8], places: &[(u64, u32)]) {
    for &place in places {
        check_mapped(place, DMA_FROM_DEVICE);
        let (part, rest) = bytes.split_at(bytes.len().min(place.1 as usize));
        // SAFETY: Memory stays allocated while it is mapped.
        unsafe { (place.0 as *mut u8).copy_from(part.as_ptr(), part.len()) };
        bytes = rest;
    }
    assert!(bytes.is_empty(), "a message is longer than its buffer");
}

fn key(pair: usize) -> Key {
    Key::new("work requests", pair)
}

/// Has the adapter look at a queue pair again.
pub(super) fn nudge(pair: usize) {
    sched::wake(key(pair));
}

/// Is the adapter of one queue pair, until nothing is left of that.
pub(super) fn run(number: usize) {
    loop {
        let (next, gone) = queues(|q| {
            let (next, pair) = (q.advance(number), &q.pairs[number]);
            let dead = pair.state == State::Destroyed || !sched::is_up(pair.host);
            (next, dead && pair.wire.is_empty())
        });
        if gone {
            return;
        }
        sched::wait(key(number), next);
    }
}

impl Queues {
    fn complete(&mut self, entry: Entry) {
        let number = self.pairs[entry.pair].cq;
        let cq = &mut self.completions[number];
        assert!(cq.entries.len() < cq.size, "a completion queue overflows");
        cq.entries.push_back(entry);
        sched::wake(completion_key(number));
    }

    /// Does all that is due, and returns when more is.
    pub(super) fn advance(&mut self, number: usize) -> Option<u64> {
        let works = self.pairs[number].works();
        let started = works.then(|| self.pairs[number].start()).flatten();
        let delivered = self.deliver(number);
        let acknowledged = works.then(|| self.acknowledge(number)).flatten();
        let times = [started, delivered, acknowledged, self.flush(number)];
        times.into_iter().flatten().min()
    }

    fn deliver(&mut self, number: usize) -> Option<u64> {
        loop {
            let (pair, now) = (&self.pairs[number], sched::now());
            let (packet, (peer, route)) = (pair.wire.front()?, pair.peer?);
            let due = packet.due.max(route.open_at());
            if due > now {
                return Some(due);
            }
            let peer = peer.filter(|peer| self.pairs[*peer].works());
            if peer.is_some() && pair.works() && route.drops(packet.bytes.len()) {
                return Some(now + 100 * MS);
            }
            let is_late = |key| !packet.bytes.is_empty() && has_just_closed(key);
            if let (Some(peer), Action::Write(key, _)) = (peer, packet.action) {
                if network::allows_late_writes() && is_late(key) {
                    count("a late write fails its connection");
                    self.fail(peer);
                    continue;
                }
            }
            let peer = peer.filter(|_| !route.drops(packet.bytes.len()));
            let takes_receive = matches!(packet.action, Action::Send) || packet.immediate.is_some();
            let ready = |peer: &usize| !takes_receive || !self.pairs[*peer].receives.is_empty();
            let Some(peer) = peer.filter(ready) else {
                let pair = &mut self.pairs[number];
                if peer.is_none() || !pair.works() {
                    pair.wire.clear();
                    return None;
                }
                count_silently("a receiver is not ready");
                if route.back().open_at() <= now {
                    pair.silent_since = now;
                }
                pair.wire[0].due = now + MS + sched::spread(50 * MS);
                continue;
            };
            self.arrive(number, peer);
        }
    }

    fn arrive(&mut self, number: usize, peer: usize) {
        let pair = &mut self.pairs[number];
        let mut packet = pair.wire.pop_front().expect("a packet");
        if pair.works() {
            let mut remote = pair.sends.iter_mut().filter(|p| !p.work.is_local());
            let posted = remote.nth(pair.arrived).expect("the packet's request");
            // It may have been sent again, from what its memory holds by now.
            packet.bytes = posted.work.bytes();
            posted.due = sched::now() + posted.pace;
            pair.arrived += 1;
        } else {
            count("a packet arrives after its sender has failed");
        }
        let target = &mut self.pairs[peer];
        let (bytes, mut opcode) = (&packet.bytes, ib_wc_opcode_IB_WC_RECV);
        if let Action::Write(key, address) = packet.action {
            if !bytes.is_empty() {
                copy_in(bytes, &translate(target.pd, key, address, bytes.len()));
            }
            if packet.immediate.is_none() {
                return;
            }
            opcode = ib_wc_opcode_IB_WC_RECV_RDMA_WITH_IMM;
        }
        let receive = target.receives.pop_front().expect("a receive");
        if opcode == ib_wc_opcode_IB_WC_RECV {
            copy_in(bytes, &receive.place);
        }
        let completion = ib_wc {
            wr_cqe: receive.cqe,
            status: ib_wc_status_IB_WC_SUCCESS,
            opcode,
            byte_len: bytes.len() as u32,
            imm_data: packet.immediate.unwrap_or(0),
            with_imm: packet.immediate.is_some(),
        };
        self.complete(Entry {
            completion,
            pair: peer,
            sends: 0,
            receives: 1,
        });
    }

    fn acknowledge(&mut self, number: usize) -> Option<u64> {
        loop {
            let (pair, now) = (&mut self.pairs[number], sched::now());
            let posted = pair.sends.front().filter(|_| pair.started != 0)?;
            if !posted.work.is_local() {
                let (_, route) = pair.peer?;
                let answered = (pair.arrived != 0).then(|| posted.due.max(route.back().open_at()));
                let patience = pair.profile.gives_up.then(network::retry_time);
                let given_up = patience.map(|span| pair.silent_since + span);
                if answered.is_none_or(|at| at > now) {
                    if given_up.is_none_or(|at| at > now) {
                        return answered.into_iter().chain(given_up).min();
                    }
                    count("an adapter runs out of retries");
                    self.retire(number, ib_wc_status_IB_WC_RETRY_EXC_ERR);
                    self.fail(number);
                    return None;
                }
                pair.arrived -= 1;
            }
            (pair.started, pair.silent_since) = (pair.started - 1, now);
            self.retire(number, ib_wc_status_IB_WC_SUCCESS);
        }
    }

    /// Ends the oldest send.
    fn retire(&mut self, number: usize, status: u32) {
        let pair = &mut self.pairs[number];
        let Posted { work, .. } = pair.sends.pop_front().expect("a work request");
        pair.unsignalled += 1;
        if work.signalled || status != ib_wc_status_IB_WC_SUCCESS {
            let sends = core::mem::take(&mut pair.unsignalled);
            self.end(number, work.cqe, status, (sends, 0));
        }
    }

    fn end(&mut self, pair: usize, wr_cqe: *mut ib_cqe, status: u32, frees: (usize, usize)) {
        let completion = ib_wc {
            wr_cqe,
            status,
            ..ib_wc::default()
        };
        self.complete(Entry {
            completion,
            pair,
            sends: frees.0,
            receives: frees.1,
        });
    }

    fn flush(&mut self, number: usize) -> Option<u64> {
        let State::Failed(at) = self.pairs[number].state else {
            return None;
        };
        if at > sched::now() {
            return Some(at);
        }
        while !self.pairs[number].sends.is_empty() {
            self.retire(number, ib_wc_status_IB_WC_WR_FLUSH_ERR);
        }
        while let Some(receive) = self.pairs[number].receives.pop_front() {
            self.end(number, receive.cqe, ib_wc_status_IB_WC_WR_FLUSH_ERR, (0, 1));
        }
        None
    }

    /// Moves a queue pair to the error state. What it has sent may still arrive.
    pub(crate) fn fail(&mut self, number: usize) {
        let pair = &mut self.pairs[number];
        if pair.state == State::Working {
            let delay = pair.profile.flush_delay + sched::spread(network::flush_time());
            pair.state = State::Failed(sched::now() + delay);
            if sched::one_in(2) {
                let kept = sched::below(pair.wire.len() as u64 + 1);
                pair.wire.truncate(kept as usize);
            }
            nudge(number);
        }
    }

    pub(super) fn destroy(&mut self, number: usize) {
        self.pairs[number].state = State::Destroyed;
        nudge(number);
    }

    /// The queue pairs that work, and send on `route`.
    pub(crate) fn connected(&self, route: Route) -> Vec<usize> {
        let is_up = |number: &usize| {
            let pair = &self.pairs[*number];
            pair.works() && pair.peer.is_some_and(|(_, own)| own == route)
        };
        (0..self.pairs.len()).filter(is_up).collect()
    }
}
