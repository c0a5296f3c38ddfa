// SPDX-License-Identifier: GPL-2.0

//! The client's path state machine.

use proptest::{collection::vec, prelude::*};
use rtrs_proto::path::{AdminAction, AfterDrain, Path, Retry, State, RETRY_DELAYS};

#[derive(Clone, Copy, Debug)]
enum Step {
    Established,
    Failed,
    Drained(u32),
    Tick(u64),
    Admin(AdminAction),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        10 => Just(Step::Established),
        6 => Just(Step::Failed),
        10 => any::<u32>().prop_map(Step::Drained),
        10 => (0..12_000u64).prop_map(Step::Tick),
        5 => Just(Step::Admin(AdminAction::Reconnect)),
        2 => Just(Step::Admin(AdminAction::Disconnect)),
        1 => Just(Step::Admin(AdminAction::Remove)),
    ];
    vec(step, 0..80)
}

fn retry(max_attempts: Option<u32>, max_delay: u32, random: u32) -> Retry {
    Retry {
        max_attempts,
        max_delay: max_delay.into(),
        random,
    }
}

/// Returns false if the path refused an action.
fn apply(path: &mut Path, now: &mut u64, step: Step, limit: Option<u32>) -> bool {
    match step {
        Step::Established => {
            let connecting = path.state() == State::Connecting;
            assert_eq!(path.established(*now), connecting);
        }
        Step::Failed => path.failed(*now),
        Step::Drained(random) => path.drained(*now, &retry(limit, 5000, random)),
        Step::Tick(span) => {
            *now += span;
            path.tick(*now);
        }
        Step::Admin(action) => return path.apply(action).is_ok(),
    }
    true
}

fn connected() -> Path {
    let mut path = Path::default();
    assert!(path.established(0));
    path
}

/// Fails the path and waits for its next attempt. Returns the pause, or `None` if it gave up.
fn fail(path: &mut Path, now: &mut u64, retry: &Retry) -> Option<u64> {
    path.failed(*now);
    path.drained(*now, retry);
    let State::Waiting { until } = path.state() else {
        return None;
    };
    if until > *now {
        path.tick(until - 1);
        assert_eq!(path.state(), State::Waiting { until });
    }
    path.tick(until);
    assert_eq!(path.state(), State::Connecting);
    Some(until - std::mem::replace(now, until))
}

#[test]
fn a_path_that_never_connected_is_not_retried() {
    let mut path = Path::default();
    assert_eq!(path.outcome(1), None);
    assert_eq!(fail(&mut path, &mut 0, &retry(None, 100, 0)), None);
    assert_eq!((path.state(), path.outcome(1)), (State::Dead, Some(false)));
}

#[test]
fn a_flapping_path_backs_off_until_it_holds() {
    let (mut path, mut now) = (connected(), 0);
    let pauses = [1, 1, 1, 1, 10_000, 1].map(|lifetime| {
        now += lifetime;
        let pause = fail(&mut path, &mut now, &retry(None, 30_000, 0));
        assert!(path.established(now));
        pause.unwrap()
    });
    assert_eq!(pauses, [0, 200, 400, 800, 0, 0]);
}

proptest! {
    #[test]
    fn pauses_double_up_to_the_ceiling(ceiling in RETRY_DELAYS, randoms in vec(any::<u32>(), 80)) {
        let (mut path, mut now, mut full) = (connected(), 60_000, 0);
        for random in randoms {
            let pause = fail(&mut path, &mut now, &retry(None, ceiling, random)).unwrap();
            prop_assert!((full / 2..=full).contains(&pause), "{pause} of {full}");
            full = (full * 2).max(200).min(ceiling.into());
        }
    }

    #[test]
    fn the_limit_counts_attempts_after_the_loss(limit in 0..20u32) {
        let (mut path, mut now) = (connected(), 60_000);
        for _ in 0..limit {
            prop_assert!(fail(&mut path, &mut now, &retry(Some(limit), 100, 0)).is_some());
        }
        prop_assert_eq!(fail(&mut path, &mut now, &retry(Some(limit), 100, 0)), None);
        prop_assert_eq!((path.state(), path.attempt()), (State::Closed, u64::from(limit) + 1));
    }

    #[test]
    fn any_history_keeps_the_rules(steps in steps(), limit in prop::option::of(0..3u32)) {
        let (mut path, mut now) = (connected(), 0);
        let (mut removed, mut held_down) = (false, false);
        for step in steps {
            let (before, attempt) = (path.state(), path.attempt());
            let taken = apply(&mut path, &mut now, step, limit);
            let after = path.state();
            match step {
                Step::Admin(AdminAction::Reconnect) if taken => held_down = false,
                Step::Admin(AdminAction::Disconnect) => held_down = true,
                Step::Admin(AdminAction::Remove) => removed = true,
                _ => {}
            }

            prop_assert!(taken || after == before);
            prop_assert_eq!(removed, matches!(after, State::Dead | State::Closing(AfterDrain::Die)));
            prop_assert!(removed || !held_down || matches!(after, State::Closed | State::Closing(AfterDrain::Close)));
            // Connections are always drained before the path rests or makes new ones.
            match before {
                State::Connecting => prop_assert!(matches!(after, State::Connecting | State::Connected | State::Closing(_))),
                State::Connected => prop_assert!(matches!(after, State::Connected | State::Closing(_))),
                State::Closing(_) => prop_assert_eq!(matches!(step, Step::Drained(_)), !matches!(after, State::Closing(_))),
                State::Waiting { .. } | State::Closed | State::Dead => prop_assert_ne!(after, State::Connected),
            }
            let began = after == State::Connecting && before != after;
            prop_assert_eq!(path.attempt(), attempt + u64::from(began));
        }
    }

    #[test]
    fn a_reconnect_learns_how_its_attempt_went(steps in steps(), succeeds: bool) {
        let (mut path, mut now) = (connected(), 0);
        for step in steps {
            apply(&mut path, &mut now, step, None);
        }
        let attempt = path.attempt() + 1;
        if path.apply(AdminAction::Reconnect).is_ok() {
            prop_assert_eq!(path.outcome(attempt), None);
            path.drained(now, &retry(None, 100, 0));
            prop_assert_eq!((path.state(), path.outcome(attempt)), (State::Connecting, None));
            if succeeds {
                prop_assert!(path.established(now));
                prop_assert_eq!(path.outcome(attempt), Some(true));
            }
            fail(&mut path, &mut now, &retry(None, 100, 0));
            prop_assert_eq!(path.outcome(attempt), Some(succeeds));
        }
    }
}
