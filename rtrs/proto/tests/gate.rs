// SPDX-License-Identifier: GPL-2.0

//! Resent requests against the gate of their id.

use proptest::{collection::vec, prelude::*, sample::Index};
use rtrs_proto::gate::{Admission, Fingerprint, Gate};

#[derive(Clone, Debug)]
enum Step {
    /// A copy arrives over a new link.
    Arrive,
    /// One of the copies that were told to wait looks again.
    Resume(Index),
    Finish,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        Just(Step::Arrive),
        any::<Index>().prop_map(Step::Resume),
        Just(Step::Finish)
    ]
}

proptest! {
    #[test]
    fn only_the_latest_copy_starts_and_never_beside_another(steps in vec(step(), 0..60)) {
        let mut gate = Gate::default();
        let (mut latest, mut running, mut waiting) = (0, None, Vec::new());
        for step in steps {
            let (link, entry) = match step {
                Step::Arrive => {
                    latest += 1;
                    (latest, gate.enter(latest, Fingerprint::of(b"write")))
                }
                Step::Resume(_) if waiting.is_empty() => continue,
                Step::Resume(which) => {
                    let link = waiting.remove(which.index(waiting.len()));
                    (link, gate.resume(link))
                }
                Step::Finish => {
                    if let Some(link) = running.take() {
                        prop_assert_eq!(gate.leave(link), waiting.contains(&latest));
                    }
                    continue;
                }
            };
            match running {
                _ if link != latest => prop_assert_eq!(entry, Admission::Superseded),
                Some(abandoned) => {
                    prop_assert_eq!(entry, Admission::Wait { abandoned });
                    waiting.push(link);
                }
                None => {
                    prop_assert_eq!(entry, Admission::Go);
                    running = Some(link);
                }
            }
        }
    }
}

#[test]
fn a_new_request_does_not_wait_for_one_that_the_client_has_ended() {
    let (mut gate, [stuck, new]) = (Gate::default(), [b"disk 1, sector 0", b"disk 2, sector 0"]);
    assert_eq!(gate.enter(1, Fingerprint::of(stuck)), Admission::Go);
    assert_eq!(gate.enter(2, Fingerprint::of(new)), Admission::Go);
    let resent = gate.enter(3, Fingerprint::of(new));
    assert_eq!(resent, Admission::Wait { abandoned: 2 });
    assert!(!gate.leave(1));
    assert_eq!(gate.resume(3), resent);
    assert!(gate.leave(2));
    assert_eq!(gate.resume(3), Admission::Go);
}
