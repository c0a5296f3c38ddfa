// SPDX-License-Identifier: GPL-2.0

//! One queue pair, and the work that has been posted to it.

use super::{
    adapter,
    dma_data_direction::*,
    memory::{check_mapped, close_region, open_region},
    network::Route,
    profiles::Profile,
    types::*,
};
use kernel::{
    sched::{self, Host, US},
    trace::count_silently,
};
use std::collections::VecDeque;

#[derive(Clone, Copy)]
pub(super) enum Action {
    Send,
    /// To a key and an address.
    Write(u32, u64),
    /// A key, its first address and its rights.
    Register(u32, u64, u32),
    Invalidate(u32),
}

pub(super) struct Work {
    pub(super) cqe: *mut ib_cqe,
    pub(super) signalled: bool,
    pub(super) action: Action,
    pub(super) immediate: Option<u32>,
    pub(super) source: Vec<(u64, u32)>,
    pub(super) inline: Option<Vec<u8>>,
}

pub(super) struct Receive {
    pub(super) cqe: *mut ib_cqe,
    pub(super) place: Vec<(u64, u32)>,
}

pub(super) struct Posted {
    pub(super) work: Work,
    /// When it may take its next step.
    pub(super) due: u64,
    /// How long each step takes.
    pub(super) pace: u64,
}

/// It can outlive its sender.
pub(super) struct Packet {
    pub(super) action: Action,
    pub(super) immediate: Option<u32>,
    pub(super) bytes: Vec<u8>,
    pub(super) due: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Working,
    /// It touches no more memory, and flushes its queues at that time.
    Failed(u64),
    Destroyed,
}

pub(super) struct Pair {
    pub(super) host: Host,
    pub(super) profile: &'static Profile,
    pub(super) pd: *mut ib_pd,
    pub(super) lkey: u32,
    pub(super) cq: usize,
    pub(super) cap: ib_qp_cap,
    pub(super) state: State,
    /// The other queue pair, which a stale connect request lacks, and the way there.
    pub(super) peer: Option<(Option<usize>, Route)>,
    /// The first `started` of these have been carried out or sent.
    pub(super) sends: VecDeque<Posted>,
    pub(super) started: usize,
    /// How many of those that were sent have arrived, and await their acknowledgement.
    pub(super) arrived: usize,
    /// Since when the oldest has had no answer.
    pub(super) silent_since: u64,
    pub(super) unsignalled: usize,
    pub(super) wire: VecDeque<Packet>,
    pub(super) receives: VecDeque<Receive>,
    pub(super) sends_held: usize,
    pub(super) receives_held: usize,
}

/// # Safety
///
/// The pieces must be readable.
pub(super) unsafe fn copy_out(pieces: &[(u64, u32)]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(pieces.iter().map(|piece| piece.1 as usize).sum());
    for &(address, len) in pieces {
        // SAFETY: The caller says so, and no task runs meanwhile.
        bytes.extend_from_slice(unsafe { core::slice::from_raw_parts(address as _, len as _) });
    }
    bytes
}

impl Work {
    pub(super) fn bytes(&self) -> Vec<u8> {
        self.inline.clone().unwrap_or_else(|| {
            (self.source.iter()).for_each(|piece| check_mapped(*piece, DMA_TO_DEVICE));
            // SAFETY: Memory stays allocated while it is mapped.
            unsafe { copy_out(&self.source) }
        })
    }

    pub(super) fn is_local(&self) -> bool {
        matches!(self.action, Action::Register(..) | Action::Invalidate(_))
    }
}

impl Pair {
    pub(super) fn new(pd: *mut ib_pd, lkey: u32, cq: usize, cap: ib_qp_cap) -> Self {
        Self {
            host: sched::host(),
            profile: adapter::own().profile,
            pd,
            lkey,
            cq,
            cap,
            state: State::Working,
            peer: None,
            sends: VecDeque::new(),
            started: 0,
            arrived: 0,
            silent_since: 0,
            unsignalled: 0,
            wire: VecDeque::new(),
            receives: VecDeque::new(),
            sends_held: 0,
            receives_held: 0,
        }
    }

    pub(super) fn post(&mut self, work: Work, at_once: bool) {
        assert!(self.state != State::Working || self.peer.is_some());
        self.note_post();
        self.sends_held += 1;
        let size = self.cap.max_send_wr as usize;
        assert!(self.sends_held <= size, "a send queue overflows");
        if self.sends_held + 1 == size {
            count_silently("a send queue is full");
        }
        let pace = if at_once { 0 } else { sched::spread(100 * US) };
        let due = sched::now() + pace;
        self.sends.push_back(Posted { work, due, pace });
    }

    pub(super) fn post_receive(&mut self, receive: Receive) {
        self.note_post();
        self.receives_held += 1;
        let size = self.cap.max_recv_wr as usize;
        assert!(self.receives_held <= size, "a receive queue overflows");
        self.receives.push_back(receive);
    }

    fn note_post(&mut self) {
        assert!(self.state != State::Destroyed);
        if let State::Failed(at) = &mut self.state {
            *at = (*at).max(sched::now() + self.profile.flush_delay);
        }
    }

    pub(super) fn works(&self) -> bool {
        self.state == State::Working && sched::is_up(self.host)
    }

    /// Starts what is due, and returns when the next is.
    pub(super) fn start(&mut self) -> Option<u64> {
        while let Some(posted) = self.sends.get_mut(self.started) {
            if posted.due > sched::now() {
                return Some(posted.due);
            }
            posted.due = sched::now() + posted.pace;
            match posted.work.action {
                Action::Register(key, start, access) => open_region(self.pd, key, start, access),
                Action::Invalidate(key) => close_region(self.pd, key),
                action @ (Action::Send | Action::Write(..)) => self.wire.push_back(Packet {
                    action,
                    immediate: posted.work.immediate,
                    bytes: posted.work.bytes(),
                    due: posted.due + self.peer.map_or(0, |(_, route)| route.latency()),
                }),
            }
            if self.started == 0 {
                self.silent_since = sched::now();
            }
            self.started += 1;
        }
        None
    }
}
