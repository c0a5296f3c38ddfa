// SPDX-License-Identifier: GPL-2.0

//! Runs the protocol logic of a client and a server through seeded schedules of faults.
//!
//! Every type from `rtrs_proto` and `rnbd_proto` is the code that the modules run. What calls them
//! here is a model of the drivers: each file names those that it stands in for, and must follow
//! when their order of events changes.

#![deny(unsafe_code, missing_docs)]

mod agenda;
mod client;
mod disk;
mod fabric;
mod mailbox;
mod oracle;
mod paths;
mod requests;
mod script;
mod server;
mod world;

use std::{
    collections::BTreeMap,
    fmt,
    panic::{catch_unwind, AssertUnwindSafe},
};

/// What must hold in every schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// Each request completes exactly once.
    CompletesOnce,
    /// No id, slot, bio or part of a mailbox has two owners.
    OneOwner,
    /// A write that was acknowledged can be read, and is on the medium once a flush succeeds.
    NoLostWrite,
    /// No write lands on top of a later one.
    NoStaleWrite,
    /// I/O reaches only a session that gave out its device id.
    RightDevice,
    /// No send queue holds more than its depth.
    NoOverflow,
    /// The disk is open again once the faults have ended.
    Recovers,
    /// Every close ends, on both hosts.
    CloseEnds,
    /// Neither end takes the other for a breaker of the protocol.
    NoViolation,
    /// Nothing panics.
    NoPanic,
}

/// A mistake that can be planted in the model, to show that the checks would notice it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// The client resends without fencing the lost path.
    NoFence,
    /// The server starts a request without asking its gate.
    NoGate,
    /// The server answers a reopen without waiting for the device's earlier I/O.
    NoDrain,
    /// The client does not tell its ledger that the server's cache may be gone.
    TrustsCache,
    /// The client forgets a request for which no path is left.
    DropsRequest,
    /// The server looks for room for one work request of a reply that takes three.
    CheapReply,
    /// The last answer on a failed link does not wake its owner.
    LostWakeUp,
    /// A connect request is enough to make the server know a session.
    KnownTooSoon,
}

/// How often each notable thing has happened.
pub type Tally = BTreeMap<&'static str, u64>;

/// A schedule that broke an invariant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Replays it.
    pub seed: u64,
    /// What did not hold.
    pub invariant: Invariant,
    /// How that showed.
    pub symptom: &'static str,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seed, invariant) = (self.seed, self.invariant);
        write!(f, "seed {seed} breaks {invariant:?}: {}", self.symptom)
    }
}

/// Runs schedules, and counts what happens in them.
#[derive(Default)]
pub struct Simulator {
    /// The bug to plant.
    pub bug: Option<Bug>,
    /// Whether to print each step.
    pub trace: bool,
    /// The counts so far.
    pub tally: Tally,
}

impl Simulator {
    /// Runs the schedule that `seed` stands for.
    pub fn run(&mut self, seed: u64) -> Result<(), Failure> {
        let broken = catch_unwind(AssertUnwindSafe(|| world::World::new(seed, self).run()));
        let broken = broken.unwrap_or(Some((Invariant::NoPanic, "see the message above")));
        broken.map_or(Ok(()), |(invariant, symptom)| {
            Err(Failure {
                seed,
                invariant,
                symptom,
            })
        })
    }
}
