// SPDX-License-Identifier: GPL-2.0

//! The backing device and the disk's user, who together know what must be true of the data.

use crate::{
    agenda::Actor,
    script::Act,
    world::World,
    Invariant::{CompletesOnce, NoLostWrite, NoStaleWrite, OneOwner},
};
use rnbd_proto::io::{flag, Io, Operation};
use std::iter::zip;

/// The device's size. A request's sector picks a block, whatever its length.
pub(crate) const BLOCKS: usize = 12;

/// A block's data: the number of the write that it came from, plus one.
pub(crate) type Stamp = u32;
type Image = [Stamp; BLOCKS];

struct Request {
    io: Io,
    ended: bool,
    /// As of its latest dispatch.
    acknowledged: Image,
    cached: Stamp,
    crashes: u32,
}

#[derive(Default)]
pub(crate) struct Oracle {
    cache: Image,
    medium: Image,
    pub(crate) crashes: u32,
    requests: Vec<Request>,
    pub(crate) outstanding: usize,
    /// A block has one write at a time, so its writes have an order.
    writing: [bool; BLOCKS],
    /// The last write to have succeeded, unless the user has been told of its loss.
    acknowledged: Image,
}

impl World<'_> {
    /// The device carries out `io`, and returns what the block then holds.
    pub(crate) fn perform(&mut self, io: &Io, stamp: Stamp) -> Stamp {
        let (oracle, block) = (&mut self.oracle, io.sector as usize);
        match io.operation {
            Operation::Write => {
                let fresh = stamp >= oracle.cache[block];
                oracle.cache[block] = stamp;
                if !self.setup.write_cache || io.flags & flag::FUA != 0 {
                    oracle.medium[block] = stamp;
                }
                self.require(fresh, NoStaleWrite, "a write lands on a later one");
            }
            Operation::Flush => oracle.medium = oracle.cache,
            _ => (),
        }
        self.oracle.cache[block]
    }

    /// Some of the cache has reached the medium, and the rest is gone.
    pub(crate) fn lose_power(&mut self) {
        for (cached, kept) in zip(&mut self.oracle.cache, &mut self.oracle.medium) {
            match self.rng.bool() {
                true => *kept = *cached,
                false => *cached = *kept,
            }
        }
        self.oracle.crashes += 1;
    }

    /// The user knows that writes were lost, and no longer counts on those from before the crash.
    pub(crate) fn forgive(&mut self) {
        let oracle = &mut self.oracle;
        for (acknowledged, kept) in zip(&mut oracle.acknowledged, oracle.medium) {
            let write = acknowledged.checked_sub(1).map(|number| number as usize);
            if write.is_some_and(|number| oracle.requests[number].crashes != oracle.crashes) {
                *acknowledged = kept.min(*acknowledged);
            }
        }
    }

    /// The user asks for something at `block`.
    pub(crate) fn ask(&mut self, block: usize) {
        let bytes = [512, 4096, 8192, 8192, 8192, 65536][self.rng.usize(..6)];
        let (operation, flags, bytes) = match self.rng.u8(..8) {
            0 if self.setup.write_cache => (Operation::Flush, 0, 0),
            pick if pick < 3 || self.oracle.writing[block] => (Operation::Read, 0, bytes),
            3 => (Operation::Write, flag::FUA, bytes),
            _ => (Operation::Write, 0, bytes),
        };
        let oracle = &mut self.oracle;
        oracle.writing[block] |= operation == Operation::Write;
        oracle.outstanding += 1;
        self.disk.queue.push_back(oracle.requests.len());
        oracle.requests.push(Request {
            io: Io {
                device: 0,
                operation,
                flags,
                sector: block as u64,
                bytes,
                priority: 0,
            },
            ended: false,
            acknowledged: Image::default(),
            cached: 0,
            crashes: 0,
        });
        self.wake(Actor::Dispatch);
    }

    /// Notes what request `number` must find, and returns it with its data.
    pub(crate) fn dispatched(&mut self, number: usize) -> (Io, Stamp) {
        let oracle = &mut self.oracle;
        let request = &mut oracle.requests[number];
        request.acknowledged = oracle.acknowledged;
        request.cached = oracle.cache[request.io.sector as usize];
        request.crashes = oracle.crashes;
        (request.io, number as Stamp + 1)
    }

    /// Request `number` has ended: with what the device did and held, or with an error.
    pub(crate) fn ended(&mut self, number: usize, result: Option<(Io, Stamp)>) {
        let request = &mut self.oracle.requests[number];
        let (io, again) = (request.io, std::mem::replace(&mut request.ended, true));
        if again {
            return self.require(false, CompletesOnce, "a request ends twice");
        }
        let block = io.sector as usize;
        self.oracle.outstanding -= 1;
        self.oracle.writing[block] &= io.operation != Operation::Write;
        let Some((done, stamp)) = result else {
            return self.saw("requests failed");
        };
        self.saw("requests succeeded");
        let ours = Io { device: 0, ..done } == io;
        self.require(ours, OneOwner, "a reply is another request's");
        self.check_data(number, stamp);
        // What a stale copy of this request would destroy.
        if matches!(self.act, Act::Storm { .. }) && self.rng.u8(..3) != 0 {
            self.ask(block);
        }
    }

    fn check_data(&mut self, number: usize, stamp: Stamp) {
        let oracle = &mut self.oracle;
        let request = &oracle.requests[number];
        let (block, crashed) = (
            request.io.sector as usize,
            request.crashes != oracle.crashes,
        );
        let (holds, otherwise) = match request.io.operation {
            Operation::Write => {
                let own = number as Stamp + 1;
                oracle.acknowledged[block] = own;
                let kept = match self.setup.write_cache && request.io.flags & flag::FUA == 0 {
                    true => crashed || oracle.cache[block] == own,
                    false => oracle.medium[block] == own,
                };
                (kept, "an acknowledged write is not on the device")
            }
            Operation::Flush => (
                zip(request.acknowledged, oracle.medium).all(|(wanted, kept)| kept >= wanted),
                "a flush vouches for a lost write",
            ),
            _ => (crashed || stamp >= request.cached, "a read finds old data"),
        };
        self.require(holds, NoLostWrite, otherwise);
    }
}
