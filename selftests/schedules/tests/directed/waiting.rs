// SPDX-License-Identifier: GPL-2.0

//! By default a disk waits for its server. Requests that ask to fail fast do not, and those that
//! fail are counted.

use crate::lab::*;

#[test]
fn io_waits_for_600_s() {
    case(|| {
        let device = device("disk");
        server::load();
        let a = map("a", DEVICE, "");
        a.leave();
        let writer = a.waiting_write();
        sleep(590 * SECOND);
        assert_eq!(a.standing(), "closed waiting no-path");
        a.come_back();
        writer.wait().unwrap();
        assert_eq!(stamp_on(device), "waited");
        assert_eq!(a.standing(), "open running none");
        assert_eq!(a.show("no_path_timeout"), "600");
    });
}

#[test]
fn a_request_that_asks_to_fails_fast_while_others_wait() {
    case(|| {
        device("disk");
        server::load();
        let a = map("a", DEVICE, "");
        a.leave();
        let (writer, start) = (a.waiting_write(), now());
        let job = Job {
            fails_fast: true,
            ..Job::read(0, 8)
        };
        assert_eq!(a.run(job), Err(EIO));
        assert!(now() - start < SECOND);
        writer.expect_waiting();
        a.come_back();
        writer.wait().unwrap();
    });
}

#[test]
fn failed_requests_are_counted_by_kind_sent_or_not() {
    case(|| {
        let device = device_with("disk", |model| model.write_cache = true);
        device.bad_sector.set(Some(512));
        server::load();
        let a = map("a", DEVICE, "no_path_timeout=0");
        a.stamp("good").unwrap();
        a.read_stamp().unwrap();
        assert_eq!(a.show("failed_requests"), "0 0 0");
        assert_eq!(a.run(Job::read(512, 8)), Err(EIO));
        assert_eq!(a.show("failed_requests"), "1 0 0");
        assert_eq!(a.run(Job::write(512, vec![0; 4096], false)), Err(EIO));
        assert_eq!(a.show("failed_requests"), "1 1 0");

        a.leave();
        a.await_standing("closed failing no-path");
        assert_eq!(a.read_stamp(), Err(EIO));
        assert_eq!(a.stamp_cached("bad"), Err(EIO));
        assert_eq!(a.flush(), Err(EIO));
        a.come_back();
        a.goes_on(device);
        assert_eq!(a.show("failed_requests"), "2 2 1");
    });
}
