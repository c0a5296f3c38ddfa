// SPDX-License-Identifier: GPL-2.0

//! When a disk keeps copies of its writes, what it does without, and how they end.

use crate::lab::*;
use kernel::sync::live_objects;

fn is_durable(device: &Storage) -> bool {
    (0..device.sectors()).all(|n| device.visible(n) == device.durable(n))
}

fn write_block(disk: Disk, block: u64) {
    let job = Job::write(block % 128 * 8, vec![1 + block as u8 % 250; 4096], false);
    disk.run(job).unwrap();
}

/// Has the server crash under an acknowledged write, and keeps the client away.
fn crash_under_a_write(options: &str) -> (Disk, &'static Storage) {
    server::load();
    let (device, disk) = (cached_device("disk"), map("a", DEVICE, options));
    disk.stamp_cached("only in the cache").unwrap();
    server::cut_power();
    device.lose_cache(|| false);
    device.cut_power();
    disk.trigger(0, "disconnect");
    disk.await_state("closed");
    server::boot();
    assert_eq!(stamp_on(device), "");
    (disk, device)
}

#[test]
fn an_idle_disk_is_flushed_once() {
    case(|| {
        server::load();
        let (device, disk) = (cached_device("disk"), map("a", DEVICE, ""));
        write_block(disk, 0);
        assert_eq!(
            [disk.show("writes"), disk.show("copied_bytes")],
            ["copied", "4096"]
        );
        assert!(!is_durable(device));
        let requests = device.requests();
        wait_for(2, || is_durable(device) && disk.show("copied_bytes") == "0");
        sleep(10 * SECOND);
        assert_eq!(device.requests(), requests + 1);
    });
}

#[test]
fn a_busy_disk_is_flushed_before_the_pool_is_full() {
    case(|| {
        rnbd_client::params::copy_pool_kb.set(1024);
        server::load();
        let (device, disk) = (cached_device("disk"), map("a", DEVICE, ""));
        let requests = device.requests();
        for block in 0..1000 {
            write_block(disk, block);
            assert!(disk.show("copied_bytes").parse::<u32>().unwrap() < 768 << 10);
        }
        let flushes = device.requests() - requests - 1000;
        assert!((8..16).contains(&flushes), "{flushes} flushes");
    });
}

#[test]
fn a_write_without_room_goes_through_and_waits_for_nobody() {
    case(|| {
        rnbd_client::params::copy_pool_kb.set(64);
        server::load();
        let (device, disk) = (cached_device("disk"), map("b", DEVICE, ""));
        cached_device("away");
        let away = map("a", "/dev/away", "");
        // One write takes the whole pool, and its flush never arrives.
        away.run(Job::write(0, vec![1; 64 << 10], false)).unwrap();
        link(0).cut(20 * SECOND);
        within(SECOND, move || {
            for block in 0..20 {
                write_block(disk, block);
                assert!(is_durable(device));
            }
        });
        assert_eq!(away.show("copied_bytes"), "65536");
        wait_for(60, || away.show("copied_bytes") == "0");
        sleep(10 * MS);
        write_block(disk, 99);
        assert!(!is_durable(device));
    });
}

#[test]
fn a_device_without_a_cache_pays_nothing() {
    cases(&[false, true], |by_the_admin| {
        server::load();
        let device = if by_the_admin {
            cached_device("disk")
        } else {
            device("disk")
        };
        if by_the_admin {
            server::put("set_cache", "/dev//disk through");
            assert_eq!(server::read("write_through"), "/dev//disk");
        }
        let disk = map("a", DEVICE, "");
        let requests = device.requests();
        write_block(disk, 0);
        assert!(is_durable(device) && !disk.open(true).unwrap().has_write_cache());
        sleep(10 * SECOND);
        assert_eq!(device.requests(), requests + 1);
        assert_eq!(disk.show("writes"), "durable");
        assert!(live_objects(sched::host()).len() < 1000, "there is a pool");

        for bad in ["", "/dev/disk", "/dev/disk sideways", "/dev/disk back now"] {
            assert_eq!(server::write("set_cache", bad), Err(EINVAL));
        }
        server::put("set_cache", "/dev/disk BACK\r\n");
        disk.unmap();
        let wanted = if by_the_admin { "copied" } else { "durable" };
        assert_eq!(map("a", DEVICE, "").show("writes"), wanted);
    });
}

#[test]
fn what_could_not_be_replayed_is_written_through() {
    cases(&["no-record", "no-identity", "no-pool"], |why| {
        rnbd_server::params::extensions.set(why != "no-record");
        rnbd_client::params::copy_pool_kb.set(if why == "no-pool" { 0 } else { 64 });
        server::load();
        let device = match why {
            "no-identity" => device_with("disk", |model| model.write_cache = true),
            _ => cached_device("disk"),
        };
        let disk = map("a", DEVICE, "");
        assert_eq!(disk.show("writes"), format!("through {why}"));
        for operation in [Operation::WriteZeroes, Operation::Discard] {
            write_block(disk, 0);
            assert!(is_durable(device));
            disk.run(Job::without_data(operation, 0, 8)).unwrap();
            assert!(is_durable(device) && device.durable(0)[0] == 0);
        }
        disk.stamp_cached("through").unwrap();
        server::reboot(&[device]);
        disk.come_back();
        assert_eq!(stamp_on(device), "through");
        match why {
            "no-identity" => disk.await_standing("closed stopped unknown-device"),
            _ => disk.goes_on(device),
        }
    });
}

#[test]
fn without_protection_a_lost_cache_stops_the_disk() {
    case(|| {
        let (disk, device) = crash_under_a_write("protect_writes=no");
        assert_eq!(
            [disk.show("protect_writes"), disk.show("writes")],
            ["no", "unprotected"]
        );
        disk.come_back();
        disk.await_standing("closed stopped lost-writes");
        assert_eq!([disk.show("lost_writes"), disk.show("losses")], ["1", "1"]);
        disk.put("lost_writes", "0");

        // What was written before protection began must be safe too.
        write_block(disk, 0);
        assert_eq!(disk.store("protect_writes", "perhaps"), Err(EINVAL));
        disk.put("protect_writes", "yes");
        disk.stamp_cached("protected").unwrap();
        server::reboot(&[device]);
        disk.come_back();
        assert_eq!(disk.read_stamp().unwrap(), "protected");
        assert_eq!(device.durable(0)[0], 1);
    });
}

#[test]
fn copies_outlive_the_timeout_and_keep_disk_and_module() {
    case(|| {
        let (disk, device) = crash_under_a_write("no_path_timeout=1");
        disk.await_standing("closed failing no-path");
        assert_eq!(disk.store("unmap_device", "normal"), Err(ENOTEMPTY));
        expect_logged("cannot unmap, this host may have the only copy");
        assert!(is_client_in_use());

        device.delay.set(100 * MS);
        disk.come_back();
        disk.await_standing("closed waiting replaying");
        assert!(is_client_in_use());
        disk.await_standing("open running none");
        assert!(is_durable(device));
        wait_for(1, || !is_client_in_use());
        assert_eq!(stamp_on(device), "only in the cache");
        assert_eq!([disk.show("replays"), disk.show("losses")], ["1", "0"]);
    });
}

#[test]
fn a_forced_unmap_says_that_it_drops_copies() {
    case(|| {
        let (disk, _) = crash_under_a_write("");
        disk.put("unmap_device", "force");
        expect_logged("unmapped by force, although this host may have the only copy");
        assert!(!is_client_in_use());
    });
}

#[test]
fn an_unmap_keeps_the_copies_until_its_flush_has_ended() {
    case(|| {
        // An unmap waits for the adapter's flush.
        rdma::fabric::set_patience(4 * SECOND, 10 * MS);
        server::load();
        let (device, disk) = (cached_device("disk"), map("a", DEVICE, ""));
        disk.stamp_cached("last").unwrap();
        device.suspend(true);
        let unmap = background(move || disk.store("unmap_device", "normal"));
        unmap.expect_waiting();
        server::reboot(&[device]);
        device.suspend(false);
        // It succeeds only if the disk is back before it looks again.
        if unmap.wait().is_err() {
            forget_log();
            disk.await_standing("open running none");
            disk.unmap();
        }
        assert!(is_durable(device) && stamp_on(device) == "last");

        let disk = map("a", DEVICE, "");
        disk.stamp_cached("at once").unwrap();
        within(100 * MS, move || disk.unmap());
        map("a", DEVICE, "").stamp_cached("at an unload").unwrap();
        unload_client();
        assert!(is_durable(device) && !logged("only copy"));
    });
}

#[test]
fn copies_wait_for_their_own_device() {
    cases(&[false, true], |forced| {
        server::load();
        let (own, other) = (cached_device("own"), cached_device("other"));
        own.links.borrow_mut().push(DEVICE.into());
        let disk = map("a", DEVICE, "");
        disk.stamp_cached("for own").unwrap();
        own.links.swap(&other.links);
        server::reboot(&[own, other]);
        disk.come_back();
        disk.await_standing("closed stopped another-device");
        assert_eq!(disk.store("unmap_device", "normal"), Err(ENOTEMPTY));
        if forced {
            disk.put("remap_device", "force");
            assert_eq!(disk.read_stamp().unwrap(), "");
            assert_eq!([disk.show("copied_bytes"), disk.show("losses")], ["0", "1"]);
        } else {
            own.links.swap(&other.links);
            disk.put("remap_device", "1");
            assert_eq!(disk.read_stamp().unwrap(), "for own");
        }
        assert_eq!(stamp_on(other), "");
    });
}

#[test]
fn a_server_that_keeps_no_record_gets_no_replay() {
    case(|| {
        let (disk, device) = crash_under_a_write("");
        rnbd_server::params::extensions.set(false);
        disk.come_back();
        disk.await_standing("closed stopped lost-writes");
        sleep(5 * SECOND);
        assert_eq!([stamp_on(device), disk.show("copied_bytes")], ["", "0"]);
    });
}

#[test]
fn a_replay_that_the_device_fails_stops_the_disk() {
    cases(&[false, true], |at_the_flush| {
        let (disk, device) = crash_under_a_write("");
        match at_the_flush {
            true => device.fail_flushes(1),
            false => device.bad_sector.set(Some(STAMPED)),
        }
        let reader = background(move || disk.run(Job::read(0, 8)));
        disk.come_back();
        assert_eq!(reader.wait(), Err(EIO));
        assert_eq!(disk.show("losses"), "1");
    });
}

#[test]
fn a_replay_that_is_refused_fails_io_until_it_is_allowed() {
    case(|| {
        server::load();
        let (device, disk) = (cached_device("disk"), map("a", DEVICE, ""));
        disk.stamp_cached("first").unwrap();
        disk.stamp_cached("second").unwrap();
        server::reboot(&[device]);
        device.suspend(true);
        let requests = device.requests();
        disk.come_back();
        wait_for(5, || device.requests() > requests);
        device.read_only.set(true);
        device.suspend(false);
        assert_eq!(disk.read_stamp(), Err(EIO));
        assert!(is_client_in_use());
        assert_eq!(disk.store("unmap_device", "normal"), Err(ENOTEMPTY));
        device.read_only.set(false);
        wait_for(10, || disk.read_stamp().is_ok());
        assert_eq!(disk.read_stamp().unwrap(), "second");
    });
}

#[test]
fn a_second_writer_waits_until_the_first_has_replayed() {
    cases(&[true, false], |hears_news| {
        rtrs_server::params::extensions.set(hears_news);
        let (a, device) = crash_under_a_write("");
        device.suspend(true);
        a.come_back();
        a.await_standing("closed waiting replaying");
        let joining = background(|| map("b", DEVICE, "access_mode=migration"));
        sleep(3 * SECOND);
        server::expect_claim("b", "none");
        device.suspend(false);
        let b = joining.wait();
        assert_eq!(b.read_stamp().unwrap(), "only in the cache");
        assert_eq!([a, b].map(|it| it.show("writes")), ["through shared"; 2]);
        b.unmap();
        wait_for(5, || a.show("writes") == "copied");
    });
}

#[test]
fn a_failed_flush_of_the_servers_own_is_not_hidden_by_the_next() {
    case(|| {
        server::load();
        let (device, disk) = (cached_device("disk"), map("a", DEVICE, ""));
        disk.stamp_cached("unflushed").unwrap();
        device.fail_flushes(1);
        server::put("allow", "* * ro");
        disk.await_standing("closed stopped lost-writes");
    });
}

#[test]
fn an_unmap_whose_flush_fails_says_so() {
    case(|| {
        server::load();
        let (device, disk) = (cached_device("disk"), map("a", DEVICE, ""));
        disk.stamp_cached("unflushed").unwrap();
        device.fail_flushes(1);
        assert_eq!(disk.store("unmap_device", "normal"), Err(EIO));
        assert_eq!(disk.show("lost_writes"), "1");
        disk.unmap();
    });
}

#[test]
fn a_second_writer_gives_up_on_a_first_that_cannot_flush() {
    case(|| {
        server::load();
        let (device, a) = (cached_device("disk"), map("a", DEVICE, ""));
        a.stamp_cached("unflushed").unwrap();
        device.suspend(true);
        let joined = within(45 * SECOND, || {
            try_map("b", DEVICE, "access_mode=migration")
        });
        assert_eq!(joined, Err(EBUSY));
        expect_logged("its writer has not made room");
        device.suspend(false);
        wait_for(5, || a.show("writes") == "copied");
    });
}
