// SPDX-License-Identifier: GPL-2.0

//! A device that is stuck or slow, a greedy writer and a bad path hold up nobody else.

use crate::lab::*;
use rdma::fabric;

const OTHER: &str = "/dev/other";

/// The default queue depth. Returns the device that will be stuck, and a healthy one.
fn start() -> [&'static Storage; 2] {
    rtrs_server::params::sess_queue_depth.set(512);
    let cached = |tags| move |model: &mut Model| (model.tags, model.write_cache) = (tags, true);
    let devices = [
        device_with("disk", cached(128)),
        device_with("other", cached(512)),
    ];
    server::load();
    devices
}

fn small_write() -> Job {
    Job::write(64, vec![1; 4096], false)
}

fn large_write() -> Job {
    Job::write(64, vec![1; 16384], false)
}

/// Requests of each kind, which must end as soon as on an idle server.
#[track_caller]
fn is_brisk(disk: Disk) {
    for job in [
        small_write(),
        large_write(),
        Job::read(64, 32),
        Job::flush(),
    ] {
        within(50 * MS, move || disk.run(job)).unwrap();
    }
}

#[test]
fn any_number_of_stuck_requests_leave_the_other_disks_alone() {
    let jobs = [small_write as fn() -> Job, large_write];
    let variants = [
        (0, 600, true),
        (1, 600, true),
        (0, 200, true),
        (1, 200, false),
    ];
    cases(&variants, move |(kind, count, queues)| {
        let [stuck, _] = start();
        let [a, other] = [DEVICE, OTHER].map(|name| map("a", name, ""));
        stuck.takes_nowait.set(queues);
        stuck.suspend(true);
        // Each runs on some CPU, and so all connections get some.
        let floods = Vec::from_iter((0..8).map(|_| flood(a, count / 8, jobs[kind])));
        sleep(SECOND);
        // A disk alone gets all but an eighth.
        assert_eq!(a.traffic(0)[4], count.min(448) as u64);
        (0..8).for_each(|_| is_brisk(other));
        assert_eq!(
            within(SECOND, move || flood(other, 600, large_write).wait()),
            0
        );
        stuck.suspend(false);
        floods
            .into_iter()
            .for_each(|flood| assert_eq!(flood.wait(), 0));
    });
}

#[test]
fn a_slow_disk_does_not_slow_a_fast_one() {
    case(|| {
        let [slow, _] = start();
        let [a, other] = [DEVICE, OTHER].map(|name| map("a", name, ""));
        slow.delay.set(300 * MS);
        let writer = flood(a, 2000, small_write);
        for _ in 0..10 {
            sleep(130 * MS);
            is_brisk(other);
        }
        assert_eq!(writer.wait(), 0);
    });
}

#[test]
fn only_the_stuck_disk_waits_after_a_reconnect() {
    cases(
        &[(1, false), (600, false), (1, true), (600, true)],
        |(count, session_ends)| {
            let [stuck, healthy] = start();
            device("third");
            let [a, other] = [DEVICE, OTHER].map(|name| map("a", name, ""));
            stuck.suspend(true);
            let writers = [flood(a, count, small_write), flood(a, count, large_write)];
            sleep(SECOND);
            if session_ends {
                a.trigger(0, "disconnect");
                sleep(SECOND);
            }
            within(5 * SECOND, move || a.come_back());
            within(5 * SECOND, move || other.goes_on(healthy));
            a.await_standing("closed waiting stalled");
            is_brisk(other);
            within(SECOND, || map("a", "/dev/third", "").unmap());
            stuck.suspend(false);
            writers
                .into_iter()
                .for_each(|writer| assert_eq!(writer.wait(), 0));
            a.goes_on(stuck);
        },
    );
}

#[test]
fn the_other_disks_fail_over_beside_a_stuck_one() {
    case(|| {
        let [stuck, healthy] = start();
        let [two, other] = [DEVICE, OTHER].map(|name| map("two", name, ""));
        stuck.suspend(true);
        let writer = flood(two, 600, large_write);
        let load = Load::start(other, healthy);
        for link in [0, 1, 0] {
            within(5 * SECOND, move || two.trigger(link, "reconnect"));
            load.flows();
        }
        load.stop();
        stuck.suspend(false);
        assert_eq!(writer.wait(), 0);
    });
}

#[test]
fn a_client_that_has_rebooted_gets_its_healthy_disks_back() {
    case(|| {
        let [stuck, healthy] = start();
        let [a, other] = [DEVICE, OTHER].map(|name| map("a", name, "no_path_timeout=0"));
        stuck.suspend(true);
        let writer = a.waiting_write();
        a.trigger(0, "disconnect");
        assert!(writer.wait().is_err());
        for disk in [a, other] {
            disk.put("unmap_device", "force");
        }
        within(5 * SECOND, move || map("a", OTHER, "").goes_on(healthy));
        let again = background(|| map("a", DEVICE, ""));
        again.expect_waiting();
        stuck.suspend(false);
        again.wait().goes_on(stuck);
    });
}

#[test]
fn no_admin_waits_for_a_device_that_is_not_concerned() {
    cases(
        &["reconnect", "revoke", "force_close", "load_rules"],
        |first| {
            let [stuck, healthy] = start();
            let rules = |rules: &[&str]| format!("begin\n{}\ncommit", rules.join("\n"));
            let [own, others] = ["ip:10.2.0.1 /dev/disk", "ip:10.2.1.1 /dev/other"];
            server::put(
                "load_rules",
                &rules(&[&format!("{own} rw"), &format!("{others} rw")]),
            );
            let (a, b) = (map("a", DEVICE, ""), map("b", OTHER, ""));
            stuck.suspend(true);
            let writer = a.waiting_write();
            let rest = rules(&[&format!("{others} rw")]);
            let admin = background(move || match first {
                "reconnect" => a.come_back(),
                "revoke" => server::put("revoke", own),
                "force_close" => server::force_close("disk", "a"),
                _ => server::put("load_rules", &rest),
            });
            sleep(SECOND);
            if first != "reconnect" {
                // New I/O is refused while the old is waited for.
                let before = stuck.requests();
                assert!(within(SECOND, move || a.stamp("new")).is_err());
                assert_eq!(stuck.requests(), before);
                admin.expect_waiting();
            }

            within(SECOND, move || server::put("revoke", others));
            assert!(b.stamp("revoked").is_err());
            within(SECOND, move || {
                server::put("allow", &format!("{others} rw"))
            });
            b.goes_on(healthy);
            let same = server::read("allow");
            within(SECOND, move || server::put("load_rules", &rules(&[&same])));
            stuck.suspend(false);
            admin.wait();
            writer.wait().unwrap();
        },
    );
}

fn killed(f: impl FnOnce() -> Result + 'static) -> Result {
    within(10 * SECOND, || {
        sched::signal_after(SECOND);
        f()
    })
}

#[test]
fn a_fatal_signal_ends_each_wait_for_a_stuck_device() {
    case(|| {
        let [stuck, _] = start();
        stuck.suspend(true);
        // This one waits for the scan for partitions.
        assert_eq!(killed(|| try_map("b", DEVICE, "").map(drop)), Err(EINTR));
        assert!(find("/sys/block").is_empty());
        stuck.suspend(false);
        server::await_end("b");

        let a = map("a", DEVICE, "");
        map("a", OTHER, "");
        stuck.suspend(true);
        let writer = a.waiting_write();
        a.come_back();
        assert_eq!(killed(move || a.store("remap_device", "1")), Err(EINTR));
        let revoke = || killed(|| write(&format!("{}/revoke", server::CTL), "* *"));
        assert_eq!(server::on(revoke), Err(EINTR));
        // The revoke holds all the same.
        a.await_standing("closed failing not-allowed");
        assert_eq!(writer.wait(), Err(EIO));
        server::put("allow", "* * rw");
        assert_eq!(killed(|| try_map("b", DEVICE, "").map(drop)), Err(EINTR));
        stuck.suspend(false);
    });
}

#[test]
fn a_small_read_passes_a_deep_large_writer() {
    cases(&[35, u32::MAX], |entries| {
        rdma::params::max_queue_entries.set(entries);
        start();
        let [a, other] = [DEVICE, OTHER].map(|name| map("a", name, ""));
        link(0).delay(MS);
        let largest = || Job::write(0, vec![1; 64 << 10], false);
        let writers = Vec::from_iter((0..6).map(|_| flood(other, 600, largest)));
        sleep(20 * MS);
        for _ in 0..6 {
            within(15 * MS, move || a.read_stamp()).unwrap();
        }
        assert!(other.traffic(0)[4] > 100, "the writers were done too soon");
        writers
            .into_iter()
            .for_each(|writer| assert_eq!(writer.wait(), 0));
    });
}

#[test]
fn a_path_that_passes_heartbeats_but_no_data_is_left() {
    cases(
        &[(true, true), (true, false), (false, true)],
        |(extensions, outward)| {
            // As with Soft-RoCE, no adapter gives up.
            fabric::set_patience(10_000 * SECOND, 0);
            rtrs_client::params::extensions.set(extensions);
            let device = device("disk");
            server::load();
            let two = map("two", DEVICE, "");
            two.set("mpath_policy", "round-robin");
            let (load, start) = (Load::start(two, device), now());
            [link(1).back(), link(1)][usize::from(outward)].limit_packets(1500);
            wait_for(50, || {
                two.path(1, "events").contains("heartbeats but no data")
            });
            assert!(!extensions || now() - start < 10 * SECOND);
            load.flows();
            if outward && extensions {
                // It does not come back to hold up more requests.
                sleep(60 * SECOND);
                assert!(two.path(1, "stats/reconnects").starts_with("0 "));
                assert!(two.path(1, "last_error").contains("MTU"));
                link(1).limit_packets(usize::MAX);
                two.await_path(1, "connected");
            }
            assert_eq!(two.path(0, "stats/reconnects"), "0 0");
            load.stop();
        },
    );
}

#[test]
fn a_stuck_device_is_not_taken_for_a_bad_path() {
    cases(&[true, false], |extensions| {
        rtrs_client::params::extensions.set(extensions);
        let [stuck, _] = start();
        let a = map("a", DEVICE, "");
        stuck.takes_nowait.set(false);
        stuck.suspend(true);
        let writer = flood(a, 600, large_write);
        sleep(120 * SECOND);
        assert_eq!(a.path(0, "last_error"), "none");
        stuck.suspend(false);
        assert_eq!(writer.wait(), 0);
    });
}
