// SPDX-License-Identifier: GPL-2.0

//! Admin actions that meet each other half-way, or meet a lack of memory.

use crate::lab::*;
use kernel::sched::US;

fn start() -> &'static Storage {
    rtrs_server::params::sess_queue_depth.set(4);
    server::load();
    device("disk")
}

#[track_caller]
fn nothing_left() {
    assert!(find(SESSIONS).is_empty() && find("/sys/block").is_empty());
    wait_for(60, || server::find(server::SESSIONS).is_empty());
    wait_for(10, || server::find("devices").is_empty());
}

fn interrupted_map(after: u64) -> Result<Disk> {
    let start = now();
    let outcome = background(move || {
        sched::signal_after(after);
        try_map("a", DEVICE, "")
    });
    let outcome = outcome.wait();
    assert!(
        now() - start < after + 5 * SECOND,
        "a map outlives its signal"
    );
    outcome
}

#[test]
fn a_map_is_interrupted_at_any_moment() {
    case(|| {
        let device = start();
        // From before its first step until after its last.
        for step in 0..24 {
            match interrupted_map(step * step * step * 20 * US) {
                Ok(disk) => {
                    disk.goes_on(device);
                    disk.unmap();
                }
                Err(error) => assert_eq!(error, EINTR),
            }
            nothing_left();
        }
        expect_logged("interrupted by a signal");
        expect_logged("mapped rw");

        link(0).back().cut(20 * SECOND);
        for after in [0, 10, 50, 300] {
            assert_eq!(interrupted_map(after * MS), Err(EINTR));
        }
        sleep(20 * SECOND);
        nothing_left();
        map("a", DEVICE, "").goes_on(device);
    });
}

#[test]
fn an_unmap_meets_a_reconnect() {
    case(|| {
        let device = start();
        for round in 0..12 {
            let disk = map("two", DEVICE, "");
            let load = (round % 2 == 1).then(|| Load::start(disk, device));
            // It may fail, but it must end.
            let admin = background(move || write(&disk.path_file(0, "reconnect"), "1"));
            sleep(round * round * 100 * US);
            disk.put(
                "unmap_device",
                if load.is_some() { "force" } else { "normal" },
            );
            let _ = admin.wait();
            load.into_iter().for_each(Load::fails);
            nothing_left();
        }
    });
}

/// Has `remove` take the first path away, later in each round, and adds it again at once.
fn add_again(remove: fn(Disk, u64)) {
    cases(&[true, false], move |extensions| {
        let device = start();
        rtrs_client::params::extensions.set(extensions);
        let disk = map("two", DEVICE, "");
        let load = Load::start(disk, device);
        for round in 0..24 {
            remove(disk, round * round * 50 * US);
            disk.set("add_path", PATH[0]);
        }
        load.stop();
    });
}

#[test]
fn a_path_is_added_again_after_a_removal_that_met_its_reconnect() {
    add_again(|disk, after| {
        disk.trigger(0, "disconnect");
        let admin = background(move || write(&disk.path_file(0, "reconnect"), "1"));
        sleep(after);
        disk.trigger(0, "remove_path");
        let _ = admin.wait();
    });
}

#[test]
fn a_path_is_added_again_after_an_add_that_was_interrupted() {
    add_again(|disk, after| {
        disk.trigger(0, "remove_path");
        let admin = background(move || {
            sched::signal_after(after);
            write(&disk.session_file("add_path"), PATH[0])
        });
        match admin.wait() {
            Ok(()) => disk.trigger(0, "remove_path"),
            Err(error) => assert_eq!(error, EINTR),
        }
    });
}

#[test]
fn a_path_is_added_again_after_a_removal_that_the_server_missed() {
    cases(&[true, false], |extensions| {
        let device = start();
        rtrs_client::params::extensions.set(extensions);
        let disk = map("two", DEVICE, "");
        let mended = now() + 2 * SECOND;
        link(0).cut(2 * SECOND);
        disk.trigger(0, "remove_path");
        sleep(mended - now());
        disk.set("add_path", PATH[0]);
        disk.trigger(1, "remove_path");
        disk.goes_on(device);
    });
}

#[test]
fn an_unload_meets_an_unmap() {
    case(|| {
        start();
        for round in 0..12 {
            let disk = map("a", DEVICE, "");
            forget_log();
            // The unload may take the disk first.
            let admin = background(move || {
                sleep(round * round * 10 * US);
                disk.store("unmap_device", "normal")
            });
            sleep(200 * US);
            unload_client();
            let _ = admin.wait();
            expect_logged(": unmapped");
            nothing_left();
            load_client();
        }
    });
}

#[test]
fn two_maps_share_the_session_that_one_of_them_opens() {
    case(|| {
        let devices = [start(), device("next")];
        let maps = [DEVICE, "/dev/next"].map(|name| background(move || map("a", name, "")));
        for (job, device) in maps.into_iter().zip(devices) {
            job.wait().goes_on(device);
        }
        assert_eq!(
            find(SESSIONS)
                .iter()
                .filter(|file| file.ends_with("/state"))
                .count(),
            1
        );
    });
}

/// Fails each allocation of a map and an unmap in turn, on the server and on the client.
#[test]
fn a_failed_allocation_leaves_nothing_behind() {
    cases(&[1, 2], |machine| {
        let device = start();
        for spared in 0.. {
            kernel::alloc::fail_after(Some((machine, spared)));
            let outcome = try_map("a", DEVICE, "").map(Disk::unmap);
            nothing_left();
            if kernel::alloc::fail_after(None).is_some() {
                assert!(spared > 50 && outcome.is_ok());
                break;
            }
        }
        map("a", DEVICE, "").goes_on(device);
    });
}
