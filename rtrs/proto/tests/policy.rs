// SPDX-License-Identifier: GPL-2.0

//! Choosing a path.

use proptest::{collection::vec, prelude::*};
use rtrs_proto::policy::{Load, Policy};
use std::rc::Rc;

#[derive(Debug)]
struct Path {
    number: usize,
    inflight: usize,
    latency: u64,
}

impl Load for Path {
    fn inflight(&self) -> usize {
        self.inflight
    }

    fn latency(&self) -> u64 {
        self.latency
    }
}

fn paths() -> impl Strategy<Value = Vec<Rc<Path>>> {
    let path = |(number, (inflight, latency))| Path {
        number,
        inflight,
        latency,
    };
    vec((0..4usize, 0..4u64), 1..7).prop_map(move |loads| {
        loads
            .into_iter()
            .enumerate()
            .map(path)
            .map(Rc::new)
            .collect()
    })
}

#[test]
fn every_documented_spelling_parses() {
    for (policy, spellings) in [
        (
            Policy::RoundRobin,
            ["0\n", "rr", "RR\n", "Round-Robin", "round-robin (RR: 0)\n"],
        ),
        (
            Policy::MinInflight,
            [
                "1\n",
                "mi",
                "MI\n",
                "Min-Inflight",
                "min-inflight (MI: 1)\n",
            ],
        ),
        (
            Policy::MinLatency,
            ["2\n", "ml", "ML\n", "Min-Latency", "min-latency (ML: 2)\n"],
        ),
    ] {
        for text in spellings {
            assert_eq!(Policy::parse(text.as_bytes()), Some(policy), "{text}");
        }
        assert_eq!(Policy::from_number(policy as u32), Some(policy));
        assert_eq!(
            policy.choose::<Rc<Path>>(&[], || 0).map(|path| path.number),
            None
        );
    }
    for text in ["", "3", "-1", "min", "mix", "round", "4294967296"] {
        assert_eq!(Policy::parse(text.as_bytes()), None, "{text}");
    }
}

proptest! {
    #[test]
    fn round_robin_takes_each_path_once_a_round(paths in paths(), first: u32) {
        let choose = |turn| Policy::RoundRobin.choose(&paths, || first as usize + turn).unwrap().number;
        let mut chosen: Vec<_> = (0..paths.len()).map(choose).collect();
        chosen.sort_unstable();
        prop_assert!(chosen.into_iter().eq(0..paths.len()));
    }

    #[test]
    fn the_least_loaded_wins_and_the_earliest_on_a_tie(paths in paths(), turn: usize) {
        let idlest = Policy::MinInflight.choose(&paths, || turn).unwrap();
        let fastest = Policy::MinLatency.choose(&paths, || turn).unwrap();
        for path in &paths {
            prop_assert!((idlest.inflight, idlest.number) <= (path.inflight, path.number));
            prop_assert!((fastest.latency, fastest.number) <= (path.latency, path.number));
        }
    }
}
