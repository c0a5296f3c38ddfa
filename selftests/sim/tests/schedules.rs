// SPDX-License-Identifier: GPL-2.0

//! The short form of the simulation, and proof that it can fail.

use rnbd_sim::{Bug, Invariant, Simulator};

const SCHEDULES: u64 = 1000;

#[test]
fn schedules_pass_and_reach_the_hard_cases() {
    let mut simulator = Simulator::default();
    for seed in 0..SCHEDULES {
        simulator.run(seed).unwrap_or_else(|why| panic!("{why}"));
    }
    for what in [
        "connects refused",
        "fences",
        "flushes failed for lost writes",
        "heartbeat timeouts",
        "lone replies",
        "requests held at a gate",
        "requests held over an outage",
        "requests moved to another path",
        "waits for a mailbox",
        "waits for a send queue",
    ] {
        let times = simulator.tally.get(what).copied().unwrap_or(0);
        assert!(times >= 10, "only {times} {what}");
    }
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    let tally = |seed| {
        let mut simulator = Simulator::default();
        assert_eq!(simulator.run(seed), Ok(()));
        simulator.tally
    };
    assert_eq!(tally(1), tally(1));
    assert_ne!(tally(1), tally(2));
}

fn is_caught(bug: Bug, by: Invariant) {
    let mut simulator = Simulator {
        bug: Some(bug),
        ..Simulator::default()
    };
    let mut failures = (0..10 * SCHEDULES).filter_map(|seed| simulator.run(seed).err());
    let failure = failures.find(|failure| failure.invariant == by);
    let failure = failure.expect("the bug goes unnoticed");
    println!("{bug:?}: {failure}");
    assert_eq!(Simulator::default().run(failure.seed), Ok(()));
}

#[test]
fn a_missing_fence_is_caught() {
    is_caught(Bug::NoFence, Invariant::NoStaleWrite);
}

#[test]
fn a_missing_gate_is_caught() {
    is_caught(Bug::NoGate, Invariant::OneOwner);
}

#[test]
fn a_reopen_that_does_not_wait_is_caught() {
    is_caught(Bug::NoDrain, Invariant::NoStaleWrite);
}

#[test]
fn trust_in_a_lost_cache_is_caught() {
    is_caught(Bug::TrustsCache, Invariant::NoLostWrite);
}

#[test]
fn a_dropped_request_is_caught() {
    is_caught(Bug::DropsRequest, Invariant::CompletesOnce);
}

#[test]
fn a_miscounted_reply_is_caught() {
    is_caught(Bug::CheapReply, Invariant::NoOverflow);
}

#[test]
fn a_lost_wake_up_is_caught() {
    is_caught(Bug::LostWakeUp, Invariant::CloseEnds);
}

#[test]
fn an_epoch_that_spans_two_sessions_is_caught() {
    is_caught(Bug::KnownTooSoon, Invariant::RightDevice);
}
