// SPDX-License-Identifier: GPL-2.0

//! Heartbeats on a virtual clock.

use proptest::{collection::vec, prelude::*};
use rtrs_proto::heartbeat::{Heartbeat, Pulse, TIMEOUTS};

proptest! {
    #[test]
    fn silence_kills_within_the_timeout(timeout in TIMEOUTS, start: u32, lifetime in 1..10_000_000u64) {
        let mut now = u64::from(start);
        let last_arrival = now + lifetime;
        let mut heartbeat = Heartbeat::new(now);
        let mut asked = now;
        loop {
            match heartbeat.poll(now, timeout, || std::mem::replace(&mut asked, now) < last_arrival) {
                Pulse::Rest(span) => {
                    prop_assert!(span > 0);
                    now += span;
                }
                Pulse::Probe => {}
                Pulse::Dead => break,
            }
            prop_assert!(now <= last_arrival + u64::from(timeout));
        }
        prop_assert!(now >= last_arrival + u64::from(timeout / 7 * 6));
    }

    #[test]
    fn a_stalled_host_does_not_blame_its_peer(timeout in TIMEOUTS, stalls in vec(0..100_000_000u64, 0..6)) {
        let (mut heartbeat, mut now) = (Heartbeat::new(0), 0);
        for stall in stalls {
            now += u64::from(timeout) + stall;
            prop_assert_eq!(heartbeat.poll(now, timeout, || false), Pulse::Probe);
            prop_assert_eq!(heartbeat.poll(now, timeout, || false), Pulse::Rest((timeout / 7).into()));
        }
    }

    #[test]
    fn anything_heard_starts_the_count_again(gaps in vec(0..6usize, 1..20)) {
        let (mut heartbeat, mut now) = (Heartbeat::new(0), 0);
        for gap in gaps {
            for tick in 0..=gap {
                now += 5000;
                prop_assert_eq!(heartbeat.poll(now, 35_000, || tick == gap), Pulse::Probe);
            }
        }
    }
}
