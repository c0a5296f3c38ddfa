// SPDX-License-Identifier: GPL-2.0

//! Waiting for a server, recognising its disk, and not lying about its cache.

use proptest::prelude::*;
use rnbd_proto::{
    digest::Digest,
    flush::{Losses, WritesLost},
    identity::{Cache, Changed, KnownDevice, Marks},
    latency,
    message::OpenReply,
    outage::{Event, NoPathTimeout, Outage, Phase},
};

fn event() -> impl Strategy<Value = Event> {
    use {Event::*, NoPathTimeout::*};
    prop::sample::select(vec![
        Lost,
        Lost,
        Reopened,
        Rejected,
        Tick,
        Timeout(Seconds(0)),
        Timeout(Seconds(2)),
        Timeout(Forever),
    ])
}

proptest! {
    #[test]
    fn io_never_waits_past_its_timeout(
        events in prop::collection::vec((event(), 0..1500u64), 0..30),
    ) {
        let mut outage = Outage::new(NoPathTimeout::Seconds(2));
        let (mut now, mut lost_at, mut failed) = (0, None, false);
        for (event, gap) in events {
            now += gap;
            outage.step(event, now);
            match event {
                Event::Lost => lost_at = lost_at.or(Some(now)),
                Event::Reopened => (lost_at, failed) = (None, false),
                Event::Rejected => failed = lost_at.is_some(),
                _ => {}
            }
            if let (Some(since), NoPathTimeout::Seconds(limit)) = (lost_at, outage.timeout()) {
                failed |= now - since >= u64::from(limit) * 1000;
            }
            let expected = match lost_at {
                None => Phase::Open,
                Some(_) if failed => Phase::Failing,
                Some(since) => Phase::Waiting { since },
            };
            prop_assert_eq!(outage.phase(), expected);
        }
        outage.step(Event::Unmap, now);
        outage.step(Event::Reopened, now);
        prop_assert!(outage.phase() == Phase::Unmapped && !outage.io_waits());
    }

    #[test]
    fn a_latency_lies_within_its_bucket(value: u64, shift in 0..64u32) {
        let microseconds = (value >> shift) / 1000;
        let bucket = latency::bucket(value >> shift);
        prop_assert!(latency::bound(bucket).is_none_or(|bound| microseconds < bound));
        prop_assert!(bucket == 0 || latency::bound(bucket - 1) <= Some(microseconds));
    }
}

#[test]
fn a_loss_outlasts_its_users_until_one_has_been_told() {
    let mut losses = Losses::default();
    losses.lose();
    losses.lose();
    assert!(!losses.is_clear());
    assert_eq!(losses.admit(5), Err(WritesLost));
    let mut next_user = losses.clone();
    assert!(next_user.admit(6).is_ok() && next_user.is_clear());
    assert_eq!(next_user.count(), 1);
    assert!(losses.accept() && !losses.accept());
    assert!(losses.admit(5).is_ok());
}

/// A boot number or 0 for a C server, a disk's label, and its `diskseq`.
type Seen = (u8, &'static str, u64);

fn opened((boot, label, sequence): Seen) -> (OpenReply, Option<Marks>) {
    let reply = OpenReply {
        sectors: 100,
        logical_block_size: 512,
        ..OpenReply::default()
    };
    let label = (!label.is_empty()).then(|| Digest::of(&[label.as_bytes()]));
    (
        reply,
        (boot != 0).then(|| Marks::new(Digest([boot; 16]), label, sequence, 0)),
    )
}

#[test]
fn a_disk_is_recognised_where_the_server_can_tell() {
    const C: Seen = (0, "junk", 9);
    let (survived, unknown) = (Ok(Cache::Survived), Ok(Cache::Unknown));
    let another = Err(Changed::AnotherDisk);
    let cases: [(&[Seen], _); 13] = [
        (&[(1, "a", 1), (1, "a", 1)], survived),
        (&[(1, "", 1), (1, "", 1)], survived),
        (&[(1, "a", 1), (1, "renamed", 1)], survived),
        (&[(1, "a", 1), (1, "a", 2)], unknown),
        (&[(1, "a", 1), (2, "a", 1)], unknown),
        (&[(1, "", 1), (2, "", 1)], Err(Changed::Unrecognisable)),
        (&[(1, "a", 1), (2, "", 1)], Err(Changed::Unrecognisable)),
        (&[C, C], unknown),
        (&[(1, "a", 1), C, (1, "a", 1)], unknown),
        (&[(1, "", 1), (1, "", 2)], another),
        (&[(1, "a", 1), (2, "b", 1)], another),
        (&[(1, "a", 1), C, (2, "b", 1)], another),
        (&[(1, "a", 1), (1, "b", 2), (1, "a", 1)], survived),
    ];
    for (history, expected) in cases {
        let (reply, marks) = opened(history[0]);
        let mut backing = KnownDevice::new(&reply, marks);
        let mut last = None;
        for (reply, marks) in history[1..].iter().copied().map(opened) {
            last = Some(backing.reopened(&reply, marks, 100));
        }
        assert_eq!(last, Some(expected), "{history:?}");
    }
}

#[test]
fn a_disk_may_grow_but_not_shrink_or_change_its_blocks() {
    let (reply, marks) = opened((1, "a", 1));
    let mut backing = KnownDevice::new(&reply, marks);
    assert!(backing.reopened(&reply, marks, 99).is_ok());
    let smaller = Changed::Smaller { was: 101, now: 100 };
    assert_eq!(backing.reopened(&reply, marks, 101), Err(smaller));
    let coarse = OpenReply {
        logical_block_size: 4096,
        ..reply
    };
    let (was, now) = (512, 4096);
    let result = backing.reopened(&coarse, marks, 100);
    assert_eq!(result, Err(Changed::BlockSize { was, now }));
}

#[test]
fn a_flush_that_failed_on_the_server_voids_its_cache() {
    let (reply, marks) = opened((1, "a", 1));
    let later = marks.map(|marks| Marks {
        failed_flushes: 1,
        ..marks
    });
    assert_eq!(
        KnownDevice::new(&reply, marks).reopened(&reply, later, 100),
        Ok(Cache::Unknown)
    );
}

#[test]
fn partitions_of_one_disk_have_different_marks() {
    let any = Digest([1; 16]);
    let [first, second] = [2048, 4096].map(|start| Marks::new(any, Some(any), 1, start));
    assert!(first.identity != second.identity && first.instance != second.instance);
}

#[test]
fn a_boot_id_has_32_digits() {
    let id = Digest::parse(b"00010203-0405-0607-0809-0a0b0c0d0e0f\n");
    assert_eq!(id, Some(Digest(core::array::from_fn(|i| i as u8))));
    assert_eq!(Digest::parse(b"0001"), None);
}
