// SPDX-License-Identifier: GPL-2.0

//! When a path is given up, when it comes back, and what it then tells the admin.

use crate::lab::*;

fn loaded_paths(options: &str) -> (Disk, Load) {
    let device = device("disk");
    server::load();
    let disk = map("two", DEVICE, options);
    disk.set("mpath_policy", "round-robin");
    let load = Load::start(disk, device);
    (0..2).for_each(|link| carries(disk, link));
    (disk, load)
}

#[track_caller]
fn carries(disk: Disk, link: usize) {
    let before = disk.traffic(link)[2];
    wait_for(30, || disk.traffic(link)[2] >= before + 2);
}

/// The time of each event of a path, in milliseconds, and its text.
fn events(disk: Disk, link: usize) -> Vec<(u64, String)> {
    let event = |line: &str| {
        let (time, text) = line.split_once(' ').unwrap();
        (time.replace('.', "").parse().unwrap(), text.into())
    };
    disk.path(link, "events").lines().map(event).collect()
}

/// When the last event that begins with `text` was.
fn last(disk: Disk, text: &str) -> Option<u64> {
    let event = events(disk, 0)
        .into_iter()
        .rfind(|event| event.1.starts_with(text));
    event.map(|event| event.0)
}

#[test]
fn io_leaves_a_silent_path() {
    cases(
        &[("heartbeat_timeout_ms=2000", 2000, 1, 3), ("", 9000, 7, 10)],
        |(options, timeout, least, most)| {
            // Otherwise the adapter could be the first to notice.
            rdma::fabric::set_patience(60 * SECOND, 10 * MS);
            let (disk, load) = loaded_paths(&format!("{options} retry_delay_ms=500"));
            assert_eq!(disk.path(0, "last_error"), "none");
            assert_eq!(
                read(&disk.session_file("heartbeat_timeout_ms")),
                timeout.to_string()
            );
            let start = now();
            link(0).cut(12 * SECOND);
            link(0).back().cut(12 * SECOND);
            wait_for(20, || disk.traffic(1)[5] > 0);
            assert!((least..most).contains(&((now() - start) / SECOND)));
            assert_eq!(disk.path(0, "last_error"), "heartbeat timeout");
            load.flows();

            disk.await_path(0, "connected");
            carries(disk, 0);
            load.stop();
            let story = Vec::from_iter(events(disk, 0).into_iter().map(|event| event.1));
            assert_eq!(story[..2], ["connected", "disconnected: heartbeat timeout"]);
            assert!(story[2].ends_with(" requests moved to other paths, 0 had none"));
            assert!(!story[2].starts_with('0') && story.last().unwrap() == "connected");
            assert_eq!(disk.path(1, "last_error"), "none");
        },
    );
}

#[test]
fn a_flapping_path_is_held_back() {
    case(|| {
        let (disk, load) = loaded_paths("");
        let flap = |count| {
            server::put(&disk.server_file(0, "disconnect"), "1");
            wait_for(20, || {
                disk.path(0, "stats/reconnects")
                    .starts_with(&format!("{count} "))
            });
            disk.await_path(0, "connected");
            last(disk, "connected").unwrap() - last(disk, "disconnected").unwrap()
        };
        let pauses = Vec::from_iter((1..=6).map(flap));
        assert!(pauses[0] < 1600 && pauses[5] >= 1600, "{pauses:?}");
        assert_eq!(disk.path(0, "last_error"), "the peer disconnected");

        server::put(&disk.server_file(0, "disconnect"), "1");
        disk.await_path(0, "disconnected");
        disk.trigger(0, "reconnect");
        carries(disk, 0);
        load.stop();
    });
}

/// Seven attempts have 6.3 to 12.6 s of pauses between them.
#[test]
fn sessions_do_not_retry_in_step() {
    case(|| {
        rdma::fabric::set_patience(60 * SECOND, 0);
        device("disk");
        server::load();
        let disks = Vec::from_iter((0..8).map(|n| map(&format!("a{n}"), DEVICE, "access_mode=ro")));
        (disks.iter()).for_each(|disk| disk.set("max_reconnect_attempts", "7"));
        server::unload();
        let span = |disk: &Disk| {
            wait_for(60, || last(*disk, "gave up").is_some());
            last(*disk, "gave up").unwrap() - last(*disk, "disconnected").unwrap()
        };
        let mut spans = Vec::from_iter(disks.iter().map(span));
        spans.sort();
        assert!(spans[0] >= 6300 && spans[7] - spans[0] > 500, "{spans:?}");
    });
}

#[test]
fn adapters_go_and_come_under_load() {
    case(|| {
        let (disk, load) = loaded_paths("heartbeat_timeout_ms=2000 retry_delay_ms=500");
        for (link, address) in [(0, link(0).from), (1, link(1).to)] {
            address.remove_adapter();
            disk.await_path(link, "disconnected");
            load.flows();
            address.add_adapter();
            disk.await_path(link, "connected");
            carries(disk, link);
        }
        load.stop();
        expect_logged("the RDMA device was removed");
    });
}

#[test]
fn a_device_that_blocks_its_submitters_does_not_make_a_path_dead() {
    case(|| {
        rtrs_server::params::heartbeat_timeout_ms.set(2000);
        let device = device_with("disk", |model| model.tags = 1);
        server::load();
        let a = map("a", DEVICE, "heartbeat_timeout_ms=2000");
        let load = Load::start(a, device);
        device.suspend(true);
        sleep(10 * SECOND);
        device.suspend(false);
        load.flows();
        load.stop();
        assert_eq!(a.path(0, "stats/reconnects"), "0 0");
    });
}
