// SPDX-License-Identifier: GPL-2.0

//! A disk never resumes after another mapping has had its device for writing, and the newer writer
//! keeps the device.

use crate::lab::*;

fn start() -> (&'static Storage, Disk) {
    let device = device("disk");
    server::load();
    (device, map("a", DEVICE, ""))
}

fn take_over(session: &str) -> Disk {
    let disk = map(session, DEVICE, "");
    disk.stamp("the new writer").unwrap();
    disk
}

/// `old` tries while `new` is away.
fn keeps_it(new: Disk, old: Disk, device: &Storage) {
    new.leave();
    old.come_back();
    old.stays_out(device, "another-writer");
    new.come_back();
    new.goes_on(device);
}

#[test]
fn the_newer_writer_keeps_the_device_through_an_outage() {
    case(|| {
        let (device, a) = start();
        a.leave();
        let b = take_over("b");
        a.come_back();
        assert_eq!(a.stamp("the old writer"), Err(EIO));
        keeps_it(b, a, device);
    });
}

#[test]
fn it_does_so_after_a_forced_close() {
    case(|| {
        let (device, a) = start();
        server::force_close("disk", "a");
        keeps_it(take_over("b"), a, device);
    });
}

#[test]
fn it_does_so_after_a_revoke_that_is_undone() {
    case(|| {
        let (device, a) = start();
        server::admit_hosts();
        server::put("revoke", "ip:10.2.0.1 /dev/disk");
        let b = take_over("b");
        server::put("allow", "ip:10.2.0.1 /dev/disk rw");
        keeps_it(b, a, device);
    });
}

#[test]
fn a_second_mapping_of_one_host_is_another_writer() {
    case(|| {
        let (device, a) = start();
        a.leave();
        take_over("a2").unmap();
        a.come_back();
        a.stays_out(device, "another-writer");
    });
}

#[test]
fn a_reader_has_no_claim_and_stops_nobody() {
    case(|| {
        let (device, a) = start();
        let b = map("b", DEVICE, "access_mode=ro");
        b.leave();
        a.leave();
        b.come_back();
        a.come_back();
        a.goes_on(device);
        assert_eq!(b.read_stamp(), Ok(stamp_on(device)));
        server::expect_claim("a", "attached");
        server::expect_claim("b", "none");
    });
}

#[test]
fn no_takeover_takes_only_the_hosts_own_claim() {
    // A host that reboots forgets its mappings, and tells the server nothing.
    fn reboot(disk: Disk) {
        disk.leave();
        disk.put("unmap_device", "force");
    }
    fn is_not_free(session: &str, link: usize) {
        let options = format!("path={} takeover=no", PATH[link]);
        assert_eq!(try_map(session, DEVICE, &options), Err(EPERM));
        server::await_end(session);
    }
    case(|| {
        let (device, a) = start();
        reboot(a);
        is_not_free("b", 1);
        is_not_free("a", 1);
        is_not_free("a2", 0);
        let a = map("a", DEVICE, "takeover=no");
        a.goes_on(device);

        reboot(a);
        let b = take_over("b");
        b.leave();
        is_not_free("a", 0);
        b.come_back();
        b.goes_on(device);
        b.unmap();
        map("a", DEVICE, "takeover=no");
        assert_eq!(
            read("/sys/class/rnbd-client/ctl/features"),
            "takeover io_timeout protect_writes key shared"
        );
    });
}

#[test]
fn a_migration_survives_reconnects_and_a_reload() {
    case(|| {
        let (device, a) = start();
        let b = map("b", DEVICE, "access_mode=migration");
        for (one, other) in [(a, b), (b, a)] {
            one.leave();
            other.goes_on(device);
            one.come_back();
            one.goes_on(device);
        }
        a.leave();
        b.leave();
        server::load();
        for disk in [b, a] {
            disk.come_back();
            disk.goes_on(device);
        }
        a.unmap();
        b.leave();
        b.come_back();
        b.goes_on(device);
    });
}

#[test]
fn writers_exclude_each_other() {
    case(|| {
        start();
        assert_eq!(try_map("b", DEVICE, ""), Err(EPERM));
        assert_eq!(try_map("a", "//dev/disk", "access_mode=ro"), Err(EEXIST));
        map("c", DEVICE, "access_mode=migration");
        assert_eq!(try_map("d", DEVICE, "access_mode=migration"), Err(EPERM));
        let reader = map("e", DEVICE, "access_mode=ro");
        assert_eq!(server::read("devices/disk/sessions/e/read_only"), "1");
        assert_eq!(reader.stamp("a reader"), Err(EPERM));
        reader.read_stamp().unwrap();
    });
}

#[test]
fn an_id_that_is_closed_by_force_is_not_reused() {
    cases(&[true, false], |extensions| {
        rnbd_server::params::extensions.set(extensions);
        let (_, closed) = start();
        let next = device("next");
        server::force_close("disk", "a");
        assert!(server::find("devices").is_empty());
        let disk = map("a", "/dev/next", "");
        assert!(closed.stamp("closed").is_err());
        assert_eq!(stamp_on(next), "");
        disk.goes_on(next);
    });
}
