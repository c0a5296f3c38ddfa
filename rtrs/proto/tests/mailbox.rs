// SPDX-License-Identifier: GPL-2.0

//! Mailbox records, and both ends of a pair of rings.

use proptest::{collection::vec, prelude::*};
use rtrs_proto::{
    imm::Imm,
    io::{Direction, MAX_MESSAGE},
    mailbox::{
        check_size, size_for, Notice, Pacer, ReplyRecord, RequestRecord, Rings, HEADER_LEN,
        MAX_DATA, MAX_SIZE, MIN_SIZE, UNIT,
    },
};
use std::{collections::VecDeque, ops::Range};

const LONGEST: usize = HEADER_LEN + MAX_MESSAGE + MAX_DATA;

/// One end. Each unit of memory holds a serial number, so a lost or overwritten one shows.
struct End {
    rings: Rings,
    staging: Vec<u32>,
    inbox: Vec<u32>,
    wire: VecDeque<u32>,
    unread: Vec<Range<usize>>,
    written: u32,
    read: u32,
}

fn units(bytes: Range<usize>) -> Range<usize> {
    bytes.start / UNIT..bytes.end.div_ceil(UNIT)
}

impl End {
    fn new(ours: usize, theirs: usize) -> Self {
        Self {
            rings: Rings::new(ours, theirs).unwrap(),
            staging: vec![0; theirs / UNIT],
            inbox: vec![0; ours / UNIT],
            wire: VecDeque::new(),
            unread: Vec::new(),
            written: 0,
            read: 0,
        }
    }

    fn append(&mut self, len: usize) -> bool {
        let Some(at) = self.rings.reserve(len) else {
            return false;
        };
        for unit in &mut self.staging[units(at..at + len)] {
            self.written += 1;
            *unit = self.written;
        }
        true
    }

    /// The data lands at once, which is the worst case for what the peer has yet to read.
    fn send(&mut self, peer: &mut Self) {
        let (bytes, notice) = self.rings.seal();
        peer.inbox[units(bytes.clone())].copy_from_slice(&self.staging[units(bytes)]);
        peer.wire.push_back(Imm::Mail(notice).encode());
    }

    fn receive(&mut self) {
        if let Some(value) = self.wire.pop_front() {
            let Ok(Imm::Mail(notice)) = Imm::decode(value) else {
                panic!("{value:#x} is no notice");
            };
            self.unread.push(self.rings.arrived(notice).unwrap());
        }
    }

    fn consume(&mut self) {
        for unit in self.unread.drain(..).flat_map(units) {
            self.read += 1;
            assert_eq!(self.inbox[unit], self.read);
        }
        self.rings.consumed();
    }

    /// Does only what the protocol demands. Returns whether that sent anything.
    fn catch_up(&mut self, peer: &mut Self) -> bool {
        while !self.wire.is_empty() {
            self.receive();
        }
        self.consume();
        let due = self.rings.open_len() != 0 || self.rings.owes_room();
        if due {
            self.send(peer);
        }
        due
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Append(usize),
    Send,
    Receive,
    Consume,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        1 => (1..200usize).prop_map(Step::Append),
        4 => (1..=LONGEST).prop_map(Step::Append),
        2 => Just(Step::Send),
        3 => Just(Step::Receive),
        2 => Just(Step::Consume),
    ]
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![
        Just(MIN_SIZE),
        Just(MAX_SIZE),
        (MIN_SIZE / UNIT..1024).prop_map(|n| n * UNIT)
    ]
}

#[test]
fn a_peer_cannot_take_or_free_more_than_there_is() {
    let notice = |wrapped, len, freed| Notice {
        wrapped,
        len,
        freed,
    };
    let mut rings = Rings::new(MIN_SIZE, MIN_SIZE).unwrap();
    assert_eq!(rings.reserve(2 * UNIT), Some(0));
    assert!(rings.arrived(notice(false, 0, 1)).is_err());
    rings.seal();
    assert!(rings.arrived(notice(false, 0, 3)).is_err());
    assert!(rings.arrived(notice(false, 513, 0)).is_err());
    assert_eq!(rings.arrived(notice(false, 512, 2)), Ok(0..MIN_SIZE));
    rings.consumed();
    assert!(rings.arrived(notice(true, 1, 0)).is_err());
    assert_eq!(rings.seal().1, notice(false, 0, 512));
    assert_eq!(rings.arrived(notice(true, 1, 0)), Ok(0..UNIT));
}

#[test]
fn a_connection_that_falls_quiet_soon_stops_asking_for_completions() {
    let mut pacer = Pacer::default();
    let asked = [0, 2, 32, 0, 0, 0, 0, 0].map(|others| pacer.leaves(others));
    assert_eq!(asked, [false, false, true, true, true, true, false, false]);
}

#[test]
fn room_that_a_lone_reply_cannot_return_stays_owed() {
    let mut rings = Rings::new(MAX_SIZE, MAX_SIZE).unwrap();
    let full = Notice {
        len: 4096,
        ..Notice::default()
    };
    rings.arrived(full).unwrap();
    rings.consumed();
    assert_eq!(rings.seal_lone().1.freed, 2047);
    assert_eq!(rings.seal().1.freed, 2049);
}

#[test]
fn a_batch_starts_over_where_the_end_of_the_ring_would_cut_it() {
    let (mut left, mut right) = (End::new(MAX_SIZE, MAX_SIZE), End::new(MAX_SIZE, MAX_SIZE));
    for _ in 0..20 {
        assert!((0..25).all(|_| left.append(4136)));
        left.send(&mut right);
        right.catch_up(&mut left);
        left.catch_up(&mut right);
    }
    assert_eq!(right.read, left.written);
}

proptest! {
    #[test]
    fn a_client_that_puts_off_its_report_never_stalls_the_server(size in size(), replies in vec(1..=HEADER_LEN + MAX_DATA, 1..100), batch in 1..40usize) {
        let (mut server, mut client) = (End::new(size, size), End::new(size, size));
        let mut replies = VecDeque::from(replies);
        while !replies.is_empty() {
            let before = replies.len();
            while before - replies.len() < batch && replies.front().is_some_and(|len| server.append(*len)) {
                replies.pop_front();
            }
            prop_assert!(replies.len() < before);
            server.send(&mut client);
            client.receive();
            client.consume();
            if client.rings.owes_room() && !client.rings.has_room_for(replies.len()) {
                client.send(&mut server);
                server.receive();
            }
        }
    }
    #[test]
    fn records_arrive_intact_and_room_comes_back(a in size(), b in size(), steps in vec((any::<bool>(), step()), 0..600)) {
        let (mut left, mut right) = (End::new(a, b), End::new(b, a));
        for (flip, step) in steps {
            let (end, peer) = if flip { (&mut left, &mut right) } else { (&mut right, &mut left) };
            match step {
                Step::Append(len) => drop(end.append(len)),
                Step::Send => end.send(peer),
                Step::Receive => end.receive(),
                Step::Consume => end.consume(),
            }
        }
        let quiet = (0..4).any(|_| !(left.catch_up(&mut right) | right.catch_up(&mut left)));
        prop_assert!(quiet);
        prop_assert_eq!((left.read, right.read), (right.written, left.written));
        prop_assert!(left.append(LONGEST) && right.append(LONGEST));
    }

    #[test]
    fn no_notice_points_outside_the_rings(size in size(), notices in vec((any::<bool>(), 0..600u16, 0..140u16), 0..100)) {
        let mut rings = Rings::new(size, size).unwrap();
        for (wrapped, len, freed) in notices {
            if let Ok(batch) = rings.arrived(Notice { wrapped, len, freed }) {
                prop_assert!(batch.end <= size && batch.len() == usize::from(len) * UNIT);
                rings.consumed();
            }
            prop_assert!(rings.reserve(LONGEST).is_none_or(|at| at + LONGEST <= size));
            prop_assert!(rings.seal().0.end <= size);
        }
    }

    #[test]
    fn our_own_ring_size_is_acceptable(rings in prop_oneof![0..200usize, any::<usize>()]) {
        prop_assert_eq!(check_size(size_for(rings)), Ok(()));
        prop_assert!(size_for(rings) == MIN_SIZE || size_for(rings) * rings <= 4 << 20);
    }

    #[test]
    fn request_records_are_checked(id: u16, write: bool, message_len in 0..320u16, data_len in 0..9000u16) {
        let direction = if write { Direction::Write } else { Direction::Read };
        let record = RequestRecord { id, direction, message_len, data_len };
        let valid = usize::from(message_len) <= MAX_MESSAGE && usize::from(data_len) <= MAX_DATA;
        prop_assert_eq!(RequestRecord::decode(record.encode(), record.size()).ok(), valid.then_some(record));
        prop_assert!(RequestRecord::decode(record.encode(), record.size() - 1).is_err());
        prop_assert!(record.data_at() >= HEADER_LEN + usize::from(message_len));
        prop_assert!(record.size() >= record.data_at() + usize::from(data_len) * usize::from(write));
        prop_assert_eq!(record.size() % UNIT, 0);

        let mut unknown = record.encode();
        unknown[2] |= 2;
        prop_assert!(RequestRecord::decode(unknown, MAX_SIZE).is_err());
    }

    #[test]
    fn reply_records_are_checked(id: u16, errno: u16, data_len in 0..9000u16) {
        let record = ReplyRecord { id, errno, data_len };
        let valid = usize::from(data_len) <= MAX_DATA;
        prop_assert_eq!(ReplyRecord::decode(record.encode(), record.size()).ok(), valid.then_some(record));
        prop_assert!(ReplyRecord::decode(record.encode(), record.size() - 1).is_err());
        prop_assert!(record.size() >= HEADER_LEN + usize::from(data_len) && record.size() % UNIT == 0);
    }

    #[test]
    fn a_batch_waits_only_for_a_completion_that_will_come(events in vec(prop::option::of(0..8usize), 0..50)) {
        let (mut pacer, mut coming) = (Pacer::default(), 0);
        for event in events {
            match event {
                Some(others) => {
                    let reported = pacer.leaves(others);
                    prop_assert!(others < 3 || reported);
                    coming += usize::from(reported);
                }
                None if coming > 0 => {
                    pacer.completed();
                    coming -= 1;
                }
                None => {}
            }
            prop_assert_eq!(pacer.is_due(UNIT), coming == 0);
            prop_assert!(pacer.is_due(MAX_SIZE) && !pacer.is_due(0));
        }
    }
}
