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
