// SPDX-License-Identifier: GPL-2.0

//! The server protects an exported device: from its own users, from a cache that comes or is left
//! behind, and from writes once it is read-only.

use crate::lab::*;

fn start() -> (&'static Storage, Disk) {
    let device = device("disk");
    server::load();
    (device, map("a", DEVICE, ""))
}

fn is_free(device: &Storage) -> bool {
    device.hold().map(|()| device.let_go()).is_ok()
}

/// `disk` returns to a server that has mounted the device.
fn take_before_the_load(disk: Disk, device: &Storage) {
    disk.leave();
    server::unload();
    device.hold().unwrap();
    server::load();
    disk.come_back();
    disk.await_standing("closed waiting device-busy");
}

#[test]
fn a_device_is_mounted_on_the_server_or_mapped_for_writing() {
    case(|| {
        let device = device("disk");
        server::load();
        device.hold().unwrap();
        assert_eq!(try_map("a1", DEVICE, ""), Err(EBUSY));
        assert_eq!(try_map("a2", DEVICE, "access_mode=migration"), Err(EBUSY));
        map("b", DEVICE, "access_mode=ro");
        device.let_go();

        let a = map("a", DEVICE, "");
        assert!(!is_free(device));
        a.unmap();
        assert!(is_free(device));
    });
}

#[test]
fn it_is_held_through_an_outage_and_a_reload() {
    case(|| {
        let (device, a) = start();
        a.leave();
        assert!(!is_free(device));
        server::expect_claim("a", "away");
        server::unload();
        assert!(is_free(device));
        server::load();
        assert!(!is_free(device));
        server::put("reclaim", DEVICE);
        a.come_back();
        a.goes_on(device);
        a.unmap();
        assert_eq!(server::write("reclaim", DEVICE), Err(ENOENT));
    });
}

#[test]
fn a_disk_waits_while_something_on_the_server_has_its_device() {
    case(|| {
        let (device, a) = start();
        take_before_the_load(a, device);
        let writer = a.waiting_write();
        assert_eq!(stamp_on(device), "");
        server::expect_claim("a", "unheld");
        assert_eq!(server::write("reclaim", DEVICE), Err(EBUSY));
        device.let_go();
        writer.wait().unwrap();
        assert_eq!(stamp_on(device), "waited");
        assert!(!is_free(device));
    });
}

#[test]
fn an_unmap_ends_a_claim_even_if_the_device_is_not_open() {
    case(|| {
        let (device, a) = start();
        server::force_close("disk", "a");
        a.await_standing("closed failing closed-by-server");
        a.unmap();
        server::expect_claim("a", "none");

        let b = map("b", DEVICE, "");
        take_before_the_load(b, device);
        b.unmap();
        server::expect_claim("b", "none");
    });
}

#[test]
fn a_release_frees_the_device_and_stops_its_writer() {
    case(|| {
        let (device, a) = start();
        assert!(!is_free(device));
        let (key, _) = server::claim_of("a").unwrap();
        assert_eq!(server::write("release", &key), Err(EBUSY));
        assert_eq!(
            server::write("release", &"0123456789abcdef".repeat(2)),
            Err(ENOENT)
        );
        a.leave();
        server::put("release", &key);
        assert!(is_free(device));
        server::load();
        assert!(is_free(device));
        a.come_back();
        a.stays_out(device, "local-writer");
    });
}

#[test]
fn so_does_a_write_on_the_server() {
    cases(&["away", "reloaded", "unloaded", "closed"], |when| {
        let (device, a) = start();
        a.stamp("the client").unwrap();
        match when {
            "closed" => server::force_close("disk", "a"),
            _ => a.leave(),
        }
        if when == "unloaded" {
            server::unload();
        }
        server::stamp_locally(device, "the server");
        if when.ends_with("loaded") {
            server::load();
        }
        a.come_back();
        a.stays_out(device, "local-writer");
    });
}

#[test]
fn a_buffered_write_is_noticed_and_never_lands_on_a_later_writers_data() {
    cases(&[0, 2], |seconds| {
        let (device, a) = start();
        let write =
            |text| device.write_buffered(server::STAMPED, &server::stamp_bytes(text, SECTOR));
        a.leave();
        write("the server");
        sleep(seconds * SECOND);
        a.come_back();
        a.await_standing("closed stopped local-writer");
        a.stays_out(device, "local-writer");

        map("b", DEVICE, "").leave();
        write("the server again");
        map("b2", DEVICE, "").stamp("the next writer").unwrap();
        device.write_dirty_pages();
        assert_eq!(stamp_on(device), "the next writer");
    });
}

#[test]
fn a_device_that_turns_read_only_takes_no_write() {
    // The server looks at its devices once a second.
    cases(&[0, 2], |seconds| {
        let (device, a) = start();
        a.stamp("before").unwrap();
        device.read_only.set(true);
        assert_eq!(a.stamp("after"), Err(EROFS));
        assert_eq!(a.read_stamp().unwrap(), "before");
        a.await_standing("open running read-only");
        sleep(seconds * SECOND);
        device.read_only.set(false);
        a.await_standing("open running none");
        a.goes_on(device);
    });
}

#[test]
fn a_write_is_durable_on_a_device_that_has_gained_a_cache() {
    case(|| {
        let (device, a) = start();
        assert!(!a.open(false).unwrap().has_write_cache());
        device.write_cache.set(true);
        a.stamp_cached("synced").unwrap();
        device.lose_cache(|| false);
        assert_eq!(stamp_on(device), "synced");
        a.run(Job::without_data(Operation::WriteZeroes, 8, 8))
            .unwrap();
        device.lose_cache(|| false);
        assert_eq!(stamp_on(device), "");
    });
}

#[test]
fn every_way_of_closing_flushes() {
    cases(&["unmap", "outage", "close", "unload"], |way| {
        let device = device_with("disk", |model| model.write_cache = true);
        server::load();
        let a = map("a", DEVICE, "");
        a.stamp_cached("cached").unwrap();
        match way {
            "unmap" => a.unmap(),
            "outage" => a.leave(),
            "close" => server::force_close("disk", "a"),
            _ => server::unload(),
        }
        device.lose_cache(|| false);
        assert_eq!(stamp_on(device), "cached");
    });
}

#[test]
fn without_exclusive_it_is_shared_with_the_server_but_with_no_other_mapping() {
    case(|| {
        rnbd_server::params::exclusive.set(false);
        let device = device("disk");
        device.hold().unwrap();
        server::load();
        let a = map("a", DEVICE, "");
        a.leave();
        server::stamp_locally(device, "the server");
        device.let_go();
        a.come_back();
        a.goes_on(device);

        a.leave();
        map("b", DEVICE, "").unmap();
        a.come_back();
        a.stays_out(device, "another-writer");
    });
}
