// SPDX-License-Identifier: GPL-2.0

//! Which path a request takes.

use crate::lab::*;

const TOTAL: u64 = 200;

fn two_paths(policy: &str) -> Disk {
    device("disk");
    server::load();
    let disk = map("two", DEVICE, "heartbeat_timeout_ms=3500");
    disk.set("mpath_policy", policy);
    disk
}

/// How many of `TOTAL` reads, by eight programs, take `link`.
fn share(disk: Disk, link: usize) -> u64 {
    disk.trigger(link, "stats/rdma");
    let left = std::rc::Rc::new(std::cell::Cell::new(TOTAL));
    let reader = |_| {
        let left = left.clone();
        background(move || {
            while let Some(rest) = left.get().checked_sub(1) {
                left.set(rest);
                disk.read_stamp().unwrap();
            }
        })
    };
    Vec::from_iter((0..8).map(reader))
        .into_iter()
        .for_each(|reader| reader.wait());
    disk.traffic(link)[0]
}

#[test]
fn round_robin_takes_turns() {
    case(|| {
        let disk = two_paths("round-robin");
        link(0).delay(20 * MS);
        // Each CPU takes its own turns, and a task that is preempted may take one twice.
        assert!(share(disk, 0).abs_diff(TOTAL / 2) <= 10);
    });
}

#[test]
fn min_inflight_spares_a_slow_path() {
    case(|| {
        let disk = two_paths("min-inflight");
        link(0).delay(200 * MS);
        assert!((1..=TOTAL / 3).contains(&share(disk, 0)));
    });
}

#[test]
fn min_latency_follows_the_heartbeats() {
    case(|| {
        let disk = two_paths("min-latency");
        let is_slow = |link| {
            let text = disk.path(link, "cur_latency");
            text.strip_suffix(" ns").unwrap().parse::<u64>().unwrap() >= 200 * MS
        };
        for slow in 0..2 {
            link(slow).delay(200 * MS);
            wait_for(20, || is_slow(slow) && !is_slow(1 - slow));
            assert!(share(disk, slow) <= TOTAL / 10);
            link(slow).delay(0);
        }
    });
}
