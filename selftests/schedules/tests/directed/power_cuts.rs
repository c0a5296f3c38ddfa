// SPDX-License-Identifier: GPL-2.0

//! The server loses power at each step that its device takes, in turn. No acknowledged write may be
//! lost, and none may land after another writer's.

use crate::lab::*;
use std::{cell::RefCell, ops::Range, rc::Rc};
use Change::*;

const SECTORS: usize = 64;

#[derive(Clone, Debug)]
enum Change {
    Write(Range<usize>),
    Fua(Range<usize>),
    Zeroes(Range<usize>),
    Discard(Range<usize>),
    Flush,
}

/// Each kind overlaps copies from before, and has later ones over some of it.
const MIXED: [Change; 13] = [
    Write(0..24),
    Write(17..41),
    Fua(20..22),
    Write(8..32),
    Write(0..9),
    Zeroes(6..28),
    Write(3..16),
    Fua(48..56),
    Discard(4..8),
    Write(30..44),
    Flush,
    Write(1..2),
    Write(35..60),
];

/// What each sector may hold, oldest first: all since its last write that was promised to last.
struct History {
    device: &'static Storage,
    allowed: RefCell<Vec<Vec<u32>>>,
    serial: RefCell<u32>,
}

fn serial_in(sector: &[u8]) -> u32 {
    assert!(sector[4..] == sector[..SECTOR - 4], "a sector is torn");
    u32::from_le_bytes(*sector.first_chunk().unwrap())
}

impl History {
    fn new(device: &'static Storage) -> Rc<Self> {
        let now = (0..SECTORS).map(|n| vec![serial_in(&device.durable(n))]);
        let newest = now.clone().flatten().max().unwrap();
        Rc::new(Self {
            device,
            allowed: RefCell::new(now.collect()),
            serial: RefCell::new(newest),
        })
    }

    fn apply(&self, disk: Disk, change: &Change) -> Result {
        let serial = self.serial.replace_with(|last| *last + 1) + 1;
        let data = |at: &Range<usize>| serial.to_le_bytes().repeat(at.len() * SECTOR / 4);
        let without =
            |operation, at: &Range<usize>| Job::without_data(operation, at.start as u64, at.len());
        let (job, at, value) = match change {
            Write(at) => (Job::write(at.start as u64, data(at), false), at, serial),
            Fua(at) => (Job::write(at.start as u64, data(at), true), at, serial),
            Zeroes(at) => (without(Operation::WriteZeroes, at), at, 0),
            Discard(at) => (without(Operation::Discard, at), at, 0),
            Flush => (Job::flush(), &(0..0), 0),
        };
        (self.allowed.borrow_mut()[at.clone()].iter_mut()).for_each(|all| all.push(value));
        disk.run(job)?;
        match change {
            Fua(at) => self.promise(at.clone()),
            Flush => self.promise(0..SECTORS),
            _ => (),
        }
        Ok(())
    }

    fn promise(&self, sectors: Range<usize>) {
        for all in &mut self.allowed.borrow_mut()[sectors] {
            all.drain(..all.len() - 1);
        }
    }

    /// The client too could lose power at any moment, so this must always hold.
    fn check_promises(&self) {
        for (n, allowed) in self.allowed.borrow().iter().enumerate() {
            for held in [self.device.visible(n), self.device.durable(n)] {
                let held = serial_in(&held);
                assert!(allowed.contains(&held), "{n} has {held}, not {allowed:?}");
            }
        }
    }

    /// `disk` must have the last write to each sector.
    fn check_latest(&self, disk: Disk) {
        let data = disk.run(Job::read(0, SECTORS)).unwrap();
        let latest = self.allowed.borrow();
        let latest: Vec<_> = latest.iter().map(|all| *all.last().unwrap()).collect();
        assert_eq!(Vec::from_iter(data.chunks(SECTOR).map(serial_in)), latest);
        assert_eq!(disk.show("losses"), "0");
    }

    /// Lets the device take so many steps, and says whether it has before `is_over`.
    fn await_steps(&self, count: u64, is_over: impl Fn() -> bool) -> bool {
        let wanted = self.device.steps() + count;
        while self.device.steps() < wanted && !is_over() {
            self.device.await_step(10 * MS);
            self.check_promises();
        }
        self.device.steps() >= wanted
    }

    /// Some of the cache reaches the medium.
    fn cut_power(&self) {
        server::cut_power();
        self.device.cut_power();
        self.check_promises();
    }
}

/// Calls `round` with 1, 2 and so on, until it says that there are not so many steps.
fn for_each_step(least: u64, mut round: impl FnMut(u64) -> bool) {
    let rounds = (1..).take_while(|step| {
        sched::progress();
        round(*step)
    });
    let rounds = rounds.count() as u64;
    assert!(rounds >= least, "there were only {rounds} steps");
}

fn set_up(fua: bool) -> &'static Storage {
    server::load();
    device_with("disk", |model| {
        (model.write_cache, model.fua) = (true, fua);
        model.attributes.push(("wwid", "naa.1".into()));
    })
}

fn run_mixed(history: &Rc<History>, disk: Disk) -> Background<Result> {
    let history = history.clone();
    background(move || (MIXED.iter()).try_for_each(|change| history.apply(disk, change)))
}

#[test]
fn every_kind_of_write_ends_up_as_it_was_acknowledged() {
    // The smallest pool is full most of the time.
    cases(&[(true, 1024), (false, 1024), (true, 24)], |(fua, pool)| {
        rnbd_client::params::copy_pool_kb.set(pool);
        let history = History::new(set_up(fua));
        let disk = map("a", DEVICE, "");
        for_each_step(30, |step| {
            let program = run_mixed(&history, disk);
            let is_cut = history.await_steps(step, || program.has_ended());
            history.cut_power();
            server::boot();
            disk.come_back();
            while history.await_steps(1, || program.has_ended()) {}
            assert_eq!(program.wait(), Ok(()));
            history.check_latest(disk);
            is_cut
        });
        assert_ne!(disk.show("replays"), "0");
    });
}

#[test]
fn a_second_cut_during_the_replay_changes_nothing() {
    case(|| {
        let history = History::new(set_up(true));
        let disk = map("a", DEVICE, "");
        for_each_step(20, |step| {
            for change in [
                Write(0..24),
                Write(4..12),
                Write(17..41),
                Fua(48..56),
                Write(0..5),
            ] {
                history.apply(disk, &change).unwrap();
            }
            let replays = disk.show("replays");
            history.cut_power();
            server::boot();
            let returning = background(move || disk.come_back());
            let is_cut = history.await_steps(step, || disk.show("replays") != replays);
            history.cut_power();
            server::boot();
            returning.wait();
            disk.come_back();
            history.check_latest(disk);
            is_cut
        });
    });
}

#[test]
fn a_migration_loses_nothing_and_replays_nothing_over_the_other_host() {
    case(|| {
        let history = History::new(set_up(true));
        for_each_step(15, |step| {
            let (a, own) = (map("a", DEVICE, ""), history.clone());
            let moving = background(move || {
                own.apply(a, &Write(0..32)).unwrap();
                // A map does not wait for a server, and must not take the disk from `a`.
                let mut b = None;
                wait_for(60, || {
                    b = try_map("b", DEVICE, "access_mode=migration takeover=no").ok();
                    b.is_some()
                });
                let b = b.unwrap();
                own.check_latest(b);
                for (disk, at) in [(b, 0..16), (a, 8..24), (b, 20..28), (a, 26..27)] {
                    own.apply(disk, &Write(at.clone())).unwrap();
                    own.promise(at);
                    own.check_promises();
                }
                own.check_latest(a);
                b
            });
            let is_cut = history.await_steps(step, || moving.has_ended());
            history.cut_power();
            server::boot();
            let b = moving.wait();
            for disk in [a, b] {
                disk.come_back();
                history.check_latest(disk);
            }
            a.unmap();
            wait_for(5, || b.show("writes") == "copied");
            b.unmap();
            is_cut
        });
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Other {
    Host,
    MappingOfTheSameHost,
    Server,
}

#[test]
fn nothing_is_replayed_after_another_writer() {
    let others = [Other::Host, Other::MappingOfTheSameHost, Other::Server];
    cases(&others, |other| {
        let device = set_up(true);
        for_each_step(30, |step| {
            let (history, disk) = (History::new(device), map("a", DEVICE, ""));
            let program = run_mixed(&history, disk);
            let is_cut = history.await_steps(step, || program.has_ended());
            history.cut_power();
            disk.trigger(0, "disconnect");
            server::boot();
            let cause = if other == Other::Server {
                server::put("release", &server::claim_of("a").unwrap().0);
                device.write_locally(STAMPED, &[0; SECTOR]);
                "local-writer"
            } else {
                let new = map(if other == Other::Host { "b" } else { "a2" }, DEVICE, "");
                new.stamp_cached("").unwrap();
                new.unmap();
                "another-writer"
            };
            let requests = device.requests();
            disk.come_back();
            disk.await_standing(&format!("closed stopped {cause}"));
            let _ = program.wait();
            assert_eq!(disk.show("copied_bytes"), "0");
            assert_eq!(device.requests(), requests);
            disk.unmap();
            is_cut
        });
    });
}
