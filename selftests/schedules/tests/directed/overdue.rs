// SPDX-License-Identifier: GPL-2.0

//! Requests that a device does not end: how they show, and how a disk gives up on them.

use crate::lab::{server::stamp_bytes, *};

/// By mail and by chunk, in each direction.
fn each_kind() -> [fn() -> Job; 5] {
    [
        || Job::read(64, 8),
        || Job::read(64, 64),
        || Job::write(8, stamp_bytes("late", 4096), false),
        || Job::write(8, stamp_bytes("late", 32768), false),
        Job::flush,
    ]
}

fn start(extensions: bool) -> [&'static Storage; 2] {
    rtrs_client::params::extensions.set(extensions);
    let devices = [
        device_with("disk", |model| model.write_cache = true),
        device("other"),
    ];
    server::load();
    devices
}

/// Has two requests of each kind stuck.
fn get_stuck(disk: Disk, device: &Storage) -> [Background<usize>; 5] {
    device.suspend(true);
    let floods = each_kind().map(|job| {
        let flood = flood(disk, 2, job);
        sleep(10 * MS);
        flood
    });
    sleep(100 * MS);
    floods
}

#[test]
fn a_stalled_disk_shows_on_both_ends_and_is_waited_for() {
    case(|| {
        let [stuck, _] = start(true);
        let [a, other] = [DEVICE, "/dev/other"].map(|name| map("a", name, ""));
        let ages = |disk: Disk, name: &str| {
            let theirs = server::read(&format!("devices/{name}/sessions/a/stalled_ms"));
            [disk.show("stalled_ms"), theirs].map(|text| text.parse::<u64>().unwrap() / 1000)
        };
        stuck.suspend(true);
        let writer = a.waiting_write();
        assert_eq!(
            (ages(a, "disk"), &*a.standing()),
            ([0; 2], "open running none")
        );
        sleep(699 * SECOND + 500 * MS);
        assert_eq!(
            (ages(a, "disk"), &*a.standing()),
            ([700; 2], "open running stalled")
        );
        assert_eq!(
            (ages(other, "other"), &*other.standing()),
            ([0; 2], "open running none")
        );
        stuck.suspend(false);
        writer.wait().unwrap();
        assert_eq!(
            (ages(a, "disk"), &*a.standing()),
            ([0; 2], "open running none")
        );
    });
}

#[test]
fn io_timeout_stops_the_disk_and_late_replies_spare_the_path() {
    cases(&[true, false], |extensions| {
        let [stuck, healthy] = start(extensions);
        let (a, other) = (map("a", DEVICE, "io_timeout=3"), map("a", "/dev/other", ""));
        let (floods, start) = (get_stuck(a, stuck), now());
        assert_eq!(floods.map(Background::wait), [2; 5]);
        assert!((2 * SECOND..4 * SECOND).contains(&(now() - start)));
        assert_eq!(a.standing(), "closed stopped timed-out");
        assert_eq!(a.stamp("sooner"), Err(EIO));
        other.goes_on(healthy);
        // What has timed out could still land on what follows.
        assert_eq!(a.store("remap_device", "1"), Err(EBUSY));
        assert_eq!(a.store("remap_device", "force"), Err(EBUSY));

        stuck.suspend(false);
        sleep(10 * SECOND);
        assert_eq!(a.standing(), "closed stopped timed-out");
        a.put("remap_device", "1");
        a.goes_on(stuck);
        assert_eq!(each_kind().map(|job| flood(a, 40, job).wait()), [0; 5]);
        assert_eq!(a.path(0, "last_error"), "none");
        assert_eq!(a.traffic(0)[4], 0);
    });
}

#[test]
fn io_timeout_is_a_file_too_and_spares_a_device_that_is_only_slow() {
    case(|| {
        let [slow, _] = start(true);
        let a = map("a", DEVICE, "");
        assert_eq!(a.show("io_timeout"), "0");
        for bad in ["", "-1", "forever", "2s", "2147484"] {
            assert_eq!(a.store("io_timeout", bad), Err(EINVAL), "{bad}");
        }
        a.put("io_timeout", " 2\r\n");
        assert_eq!(a.show("io_timeout"), "2");
        slow.delay.set(1500 * MS);
        (0..5).for_each(|_| a.stamp("slow").unwrap());
        slow.delay.set(3 * SECOND);
        assert_eq!(a.stamp("too slow"), Err(ECANCELED));
    });
}

#[test]
fn a_write_that_timed_out_in_the_network_never_lands_on_a_later_one() {
    case(|| {
        // Otherwise the adapter could give the path up before the write times out.
        rdma::fabric::set_patience(30 * SECOND, SECOND);
        let [device, _] = start(true);
        let two = map("two", DEVICE, "io_timeout=1");
        two.trigger(1, "disconnect");
        link(0).delay(5 * SECOND);
        assert!(two.stamp("late").is_err());
        two.trigger(1, "reconnect");
        two.set("mpath_policy", "min-inflight");
        wait_for(30, || two.store("remap_device", "1").is_ok());
        link(0).delay(0);
        two.put("io_timeout", "0");
        two.stamp("later").unwrap();
        sleep(20 * SECOND);
        assert_eq!(stamp_on(device), "later");
    });
}

#[test]
fn a_right_that_is_given_back_waits_out_a_slow_flush() {
    case(|| {
        let [slow, _] = start(true);
        let a = map("a", DEVICE, "");
        a.stamp_cached("first").unwrap();
        server::put("allow", "* * ro");
        a.await_standing("open running read-only");
        slow.delay.set(SECOND);
        server::put("allow", "* * rw");
        a.await_standing("open running none");
        a.goes_on(slow);
    });
}

#[test]
fn a_revoke_waits_for_what_an_earlier_change_has_stopped() {
    case(|| {
        let [stuck, _] = start(true);
        let a = map("a", DEVICE, "no_path_timeout=0");
        stuck.suspend(true);
        let writer = a.waiting_write();
        a.trigger(0, "disconnect");
        let admins = [("allow", "* * ro"), ("revoke", "* *")].map(|(file, line)| {
            let admin = background(move || server::put(file, line));
            admin.expect_waiting();
            admin
        });
        stuck.suspend(false);
        admins.into_iter().for_each(Background::wait);
        assert!(writer.wait().is_err());
    });
}

#[test]
fn a_forced_unmap_ends_within_ten_seconds() {
    let variants = [(true, false), (true, true), (false, false), (false, true)];
    cases(&variants, |(extensions, silent)| {
        rdma::fabric::set_patience(10_000 * SECOND, SECOND);
        let [stuck, healthy] = start(extensions);
        let [two, other] = [DEVICE, "/dev/other"].map(|name| map("two", name, ""));
        two.set("heartbeat_timeout_ms", "60000");
        if silent {
            link(0).cut(30 * SECOND);
        }
        let floods = get_stuck(two, stuck);
        within(10 * SECOND, move || two.put("unmap_device", "force"));
        assert_eq!(floods.map(Background::wait), [2; 5]);
        other.goes_on(healthy);
        assert!(silent || other.path(0, "last_error") == "none");

        let again = background(|| map("two", DEVICE, ""));
        again.expect_waiting();
        stuck.suspend(false);
        again.wait().stamp("later").unwrap();
        sleep(60 * SECOND);
        assert_eq!(stamp_on(stuck), "later");
    });
}
