// SPDX-License-Identifier: GPL-2.0

//! The wait before a resend to a server that takes no fence.

use rtrs_proto::failover::{Answer, Verdict, Wait, DEFAULT_DELAY};

const HOUR: u64 = 3_600_000;

/// Asks as often as it is told to, for up to an hour. Returns the last verdict and its time.
fn run(confirmed: bool, delay: u32, answer: impl Fn(u64) -> Answer) -> (Verdict, u64) {
    let (mut wait, mut now) = (Wait::new(0), 0);
    wait.confirmed = confirmed;
    loop {
        match wait.judge(answer(now), now, delay) {
            Verdict::Ask(pause) if now < HOUR => {
                assert!((1..=1000).contains(&pause));
                now += pause;
            }
            verdict => return (verdict, now),
        }
    }
}

fn kept_until(end: u64, then: Answer) -> impl Fn(u64) -> Answer {
    move |now| if now < end { Answer::Kept } else { then }
}

#[test]
fn proof_ends_the_wait_soon() {
    for (end, latest) in [(0, 0), (100, 150), (35_000, 36_000), (600_000, 601_000)] {
        let (verdict, at) = run(false, DEFAULT_DELAY, kept_until(end, Answer::Dropped));
        assert_eq!(verdict, Verdict::Proven);
        assert!((end..=latest).contains(&at), "{end}: {at}");
    }
}

#[test]
fn a_server_that_keeps_the_link_is_waited_for() {
    for (confirmed, delay) in [(false, DEFAULT_DELAY), (true, 1)] {
        let (verdict, _) = run(confirmed, delay, |_| Answer::Kept);
        assert!(matches!(verdict, Verdict::Ask(_)), "{confirmed} {delay}");
    }
}

#[test]
fn a_delay_bounds_the_wait_for_a_silent_path() {
    for delay in [1, 500, 40_000] {
        let ended = run(false, delay, |_| Answer::Kept);
        assert_eq!(ended, (Verdict::Overdue, delay.into()));
    }
}

#[test]
fn by_default_only_proof_ends_the_wait() {
    for confirmed in [false, true] {
        let (verdict, _) = run(confirmed, DEFAULT_DELAY, |_| Answer::Unknown);
        assert!(matches!(verdict, Verdict::Ask(_)), "{confirmed}");
    }
}

#[test]
fn without_answers_the_delay_runs_from_the_last_one() {
    let ended = run(true, 40_000, |_| Answer::Unknown);
    assert_eq!(ended, (Verdict::Overdue, 40_000));
    let (verdict, at) = run(true, 40_000, kept_until(60_000, Answer::Unknown));
    assert_eq!(verdict, Verdict::Overdue);
    assert!((99_000..=100_000).contains(&at), "{at}");
}

#[test]
fn a_server_that_is_short_of_something_proves_nothing() {
    // ENOMEM, EMLINK, EUSERS, ENOBUFS and EDQUOT.
    for errno in [12, 31, 87, 105, 122] {
        assert_eq!(Answer::of_rejection(errno), Answer::Unknown);
    }
}
