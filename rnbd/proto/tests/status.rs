// SPDX-License-Identifier: GPL-2.0

//! Whether a disk may go on, as the client decides it.

use rnbd_proto::{
    attach::{Bar, Intent},
    digest::Digest,
    identity::{Cache, Changed, Marks},
    message::OpenReply,
    outage::NoPathTimeout,
    status::{Cause, DiskStatus, Due, IoState, News, Offer},
};

const QUIET: News = News {
    reconnected: false,
    noticed: false,
};
const NOTICED: News = News {
    noticed: true,
    ..QUIET
};
const RECONNECTED: News = News {
    reconnected: true,
    ..QUIET
};

/// From a server in that `boot`, or from a C server for 0.
fn offer(boot: u8, label: Option<u8>) -> Offer {
    let label = label.map(|label| Digest([label; 16]));
    Offer {
        reply: OpenReply {
            sectors: 100,
            logical_block_size: 512,
            ..OpenReply::default()
        },
        marks: (boot != 0).then(|| Marks::new(Digest([boot; 16]), label, 1, 0)),
        keeps_record: boot != 0,
        shared: false,
        bar: None,
    }
}

fn cut_off(first: &Offer) -> DiskStatus {
    let mut status = DiskStatus::new(first);
    status.set_timeout(NoPathTimeout::DEFAULT, 0);
    status.cut_off(0);
    status
}

#[test]
fn a_disk_waits_for_ten_minutes_and_asks_all_the_while() {
    let mut status = cut_off(&offer(1, Some(1)));
    assert_eq!(status.due(QUIET, 0), Due::Now);
    status.refused(Cause::ServerStarting, false, 599_000);
    assert_eq!(
        status.report(false),
        (IoState::Waiting, Some(Cause::ServerStarting))
    );
    assert_eq!(status.due(QUIET, 599_000), Due::At(599_500));
    status.tick(600_000);
    assert_eq!(
        status.report(false),
        (IoState::Failing, Some(Cause::ServerStarting))
    );
    assert_eq!(status.due(QUIET, 600_000), Due::At(604_000));
    assert_eq!(
        status.offered(&offer(2, Some(1)), Intent::Resume, 100, 0),
        Ok(Cache::Unknown)
    );
    assert_eq!(status.report(false), (IoState::Running, None));
    assert_eq!(
        status.report(true),
        (IoState::Stopped, Some(Cause::LostWrites))
    );
}

#[test]
fn what_an_admin_has_closed_is_not_polled_for() {
    for (cause, when_noticed) in [
        (Cause::NotAllowed, Due::Now),
        (Cause::ClosedByServer, Due::Never),
    ] {
        let mut status = DiskStatus::new(&offer(1, None));
        status.refused(cause, true, 0);
        assert_eq!(status.report(false), (IoState::Failing, Some(cause)));
        let due = [QUIET, NOTICED, RECONNECTED].map(|news| status.due(news, 1 << 40));
        assert_eq!(due, [Due::Never, when_noticed, Due::Now]);
    }
}

#[test]
fn only_force_ends_a_stop_for_another_writer() {
    let (same, cause) = (offer(1, Some(1)), Cause::Barred(Bar::AnotherWriter));
    let mut status = cut_off(&same);
    let barred = Offer {
        bar: Some(Bar::AnotherWriter),
        ..same
    };
    assert_eq!(status.offered(&barred, Intent::Resume, 100, 0), Err(cause));
    status.cut_off(1);
    status.refused(Cause::DeviceGone, false, 2);
    status.confirmed(true);
    assert_eq!(status.report(false), (IoState::Stopped, Some(cause)));
    assert!(!status.outage().io_waits());
    assert_eq!(
        [NOTICED, RECONNECTED].map(|news| status.due(news, 3)),
        [Due::Never; 2]
    );
    assert_eq!(status.intent(false), Err(cause));
    assert_eq!(status.intent(true), Ok(Intent::Force));
    assert!(status
        .offered(&offer(2, Some(2)), Intent::Force, 100, 4)
        .is_ok());
    assert_eq!(status.report(false), (IoState::Running, None));
}

#[test]
fn a_stop_for_another_device_ends_when_the_right_one_is_shown() {
    let (right, cause) = (offer(1, Some(1)), Cause::Changed(Changed::AnotherDisk));
    let mut status = cut_off(&right);
    for wrong in [offer(2, Some(2)), offer(0, None)] {
        assert_eq!(status.offered(&wrong, Intent::Resume, 100, 0), Err(cause));
        assert_eq!(status.due(RECONNECTED, 0), Due::Never);
    }
    assert!(status
        .offered(&offer(2, Some(1)), Intent::Resume, 100, 0)
        .is_ok());
}

#[test]
fn a_server_must_know_the_disk_if_the_last_one_kept_a_record() {
    let mut status = cut_off(&offer(1, Some(1)));
    assert_eq!(
        (status.intent(false), status.protection()),
        (Ok(Intent::Resume), (true, true))
    );
    status
        .offered(&offer(0, None), Intent::Resume, 100, 0)
        .unwrap();
    assert_eq!(
        (status.intent(false), status.protection()),
        (Ok(Intent::Adopt), (false, false))
    );
}

#[test]
fn a_disk_that_has_timed_out_remembers_another_writer() {
    let (mut status, barred) = (cut_off(&offer(0, None)), Cause::Barred(Bar::AnotherWriter));
    status.refused(Cause::TimedOut, true, 0);
    status.refused(Cause::NoPath, false, 0);
    assert_eq!(status.intent(false), Ok(Intent::Adopt));
    status.refused(barred, true, 0);
    assert_eq!(status.intent(false), Err(barred));
}
