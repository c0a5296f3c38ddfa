// SPDX-License-Identifier: GPL-2.0

//! A mapping changes its mode without an unmap.

use crate::lab::*;

fn start(options: &str) -> (&'static Storage, Disk) {
    let device = cached_device("disk");
    server::load();
    (device, map("a", DEVICE, options))
}

#[track_caller]
fn expect_mode(disk: Disk, mode: &str) {
    let on_server = format!("devices/disk/sessions/{}/access_mode", disk.session);
    assert_eq!(
        [disk.show("access_mode"), server::read(&on_server)],
        [mode; 2]
    );
}

#[test]
fn a_live_migration_ends_in_rw() {
    case(|| {
        let (device, source) = start("");
        let target = map("b", DEVICE, "access_mode=migration");
        let load = Load::start(target, device);
        assert_eq!(target.store("access_mode", "rw"), Err(EPERM));
        expect_mode(target, "migration");
        source.unmap();
        target.put("access_mode", "rw");
        expect_mode(target, "rw");
        wait_for(10, || target.show("writes") == "copied");
        server::reboot(&[device]);
        load.flows();
        load.stop();
        expect_mode(target, "rw");
    });
}

#[test]
fn a_change_takes_no_claim_of_a_writer_that_is_away() {
    case(|| {
        let (device, source) = start("");
        let target = map("b", DEVICE, "access_mode=migration");
        source.leave();
        assert_eq!(target.store("access_mode", "rw"), Err(EPERM));
        source.come_back();
        source.goes_on(device);
    });
}

#[test]
fn no_copy_outlasts_a_change_to_shared() {
    case(|| {
        let (device, first) = start("");
        first.set("retry_delay_ms", "100");
        let _open = first.open(true).unwrap();
        first.stamp_cached("old").unwrap();
        assert_ne!(first.show("copied_bytes"), "0");
        first.put("access_mode", "shared");
        assert_eq!(first.show("copied_bytes"), "0");
        (map("b", DEVICE, "access_mode=shared").stamp_cached("new")).unwrap();
        server::reboot(&[device]);
        assert_eq!(first.read_stamp(), Ok("new".into()));
    });
}

#[test]
fn a_reader_becomes_a_writer_and_a_reader_again() {
    case(|| {
        let (device, disk) = start("access_mode=ro");
        let open = disk.open(false).unwrap();
        assert_eq!(disk.store("access_mode", "rw"), Err(EBUSY));
        drop(open);
        disk.put("access_mode", "rw");
        expect_mode(disk, "rw");
        disk.stamp_cached("cached").unwrap();
        server::reboot(&[device]);
        assert_eq!(disk.read_stamp(), Ok("cached".into()));

        disk.stamp_cached("last").unwrap();
        disk.put("access_mode", "ro");
        expect_mode(disk, "ro");
        assert_eq!(&device.durable(STAMPED)[..4], b"last");
        assert_eq!(disk.stamp("a reader"), Err(EPERM));
        server::expect_claim("a", "none");
    });
}

#[test]
fn a_reader_that_is_refused_reads_on() {
    cases(&[EPERM, EACCES], |error| {
        let (_, reader) = start("access_mode=ro");
        let writer = map("b", DEVICE, "");
        writer.stamp("the writer").unwrap();
        writer.leave();
        if error == EACCES {
            server::put("allow", "* * ro");
        }
        assert_eq!(reader.store("access_mode", "rw"), Err(error));
        expect_mode(reader, "ro");
        assert_eq!(reader.read_stamp(), Ok("the writer".into()));
    });
}

#[test]
fn a_change_to_ro_gives_up_the_claim_whenever_the_path_breaks() {
    cases(&Vec::from_iter(0..10), |delay| {
        let (_, disk) = start("");
        link(0).delay(MS);
        let change = background(move || disk.store("access_mode", "ro"));
        sleep(delay * MS / 2);
        link(0).back().break_connection();
        link(0).break_connection();
        disk.leave();
        let _ = change.wait();
        disk.come_back();
        disk.await_standing("open running none");
        let is_writer = disk.show("access_mode") == "rw";
        server::expect_claim("a", if is_writer { "attached" } else { "none" });
    });
}

#[test]
fn a_change_that_is_interrupted_leaves_the_writes_as_they_were() {
    case(|| {
        let (device, disk) = start("");
        let _open = disk.open(true).unwrap();
        disk.stamp_cached("cached").unwrap();
        device.suspend(true);
        link(0).delay(10 * MS);
        let change = background(move || {
            sched::signal_after(MS);
            disk.store("access_mode", "shared")
        });
        assert_eq!(change.wait(), Err(EINTR));
        sleep(SECOND);
        device.suspend(false);
        expect_mode(disk, "rw");
        assert_eq!(disk.show("writes"), "copied");
    });
}
