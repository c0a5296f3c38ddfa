// SPDX-License-Identifier: GPL-2.0

//! A record of writers that is missing, damaged or unwritable never means that nobody else has
//! written.

use crate::lab::*;
use block::fs;

/// Host `a` has the device, and is away.
fn start() -> (&'static Storage, Disk) {
    let device = device("disk");
    server::load();
    let a = map("a", DEVICE, "");
    a.leave();
    (device, a)
}

fn b_comes_and_goes() {
    let b = map("b", DEVICE, "");
    b.stamp("the new writer").unwrap();
    b.unmap();
    server::await_end("b");
}

/// Changes the file while the server is not loaded.
fn reload_with(change: impl FnOnce(&mut Option<Vec<u8>>) + 'static) {
    server::unload();
    server::on(|| fs::edit(server::RECORD, change));
    server::load();
}

#[test]
fn it_carries_a_claim_and_its_loss_across_a_reload() {
    case(|| {
        let (device, a) = start();
        server::load();
        a.come_back();
        a.goes_on(device);
        a.leave();
        b_comes_and_goes();
        server::load();
        a.come_back();
        a.stays_out(device, "another-writer");
        assert_eq!(server::read("record"), "kept");
        assert_eq!(a.show("protection"), "record");
    });
}

/// The writer has written since an unload stored the device's count of sectors.
fn start_with_writes() -> (&'static Storage, Disk) {
    let (device, a) = start();
    server::load();
    a.come_back();
    a.goes_on(device);
    a.leave();
    (device, a)
}

#[test]
fn an_unload_stores_it_though_an_allocation_fails() {
    case(|| {
        let (device, a) = start_with_writes();
        kernel::alloc::fail_after(Some((server::MACHINE, 0)));
        server::unload();
        assert_eq!(kernel::alloc::fail_after(None), None);
        server::load();
        a.come_back();
        a.goes_on(device);
    });
}

/// A local write in that time would look the same as the writer's own.
#[test]
fn an_unload_that_cannot_store_it_says_so_and_the_disk_stops() {
    cases(&["no memory", "no space"], |lack| {
        let (device, a) = start_with_writes();
        match lack {
            "no memory" => kernel::alloc::fail_one_in(Some((server::MACHINE, 1))),
            _ => fs::refuse_writes(1000 * SECOND),
        }
        server::unload();
        expect_logged("claims_file is out of date");
        kernel::alloc::fail_one_in(None);
        fs::refuse_writes(0);
        server::load();
        a.come_back();
        a.stays_out(device, "local-writer");
    });
}

#[test]
fn a_missing_record_stops_the_disk() {
    case(|| {
        let (device, a) = start();
        b_comes_and_goes();
        reload_with(|file| *file = None);
        a.come_back();
        a.stays_out(device, "no-record");
    });
}

#[test]
fn so_does_a_damaged_one() {
    cases(&["wrong bytes", "cut short", "twice"], |damage| {
        let (device, a) = start();
        let b = map("b", DEVICE, "");
        b.stamp("the new writer").unwrap();
        b.leave();
        reload_with(move |file| match (file.as_mut().unwrap(), damage) {
            (bytes, "wrong bytes") => bytes[70..77].copy_from_slice(b"garbage"),
            (bytes, "cut short") => bytes.truncate(70),
            (bytes, _) => bytes.extend_from_within(..),
        });
        for disk in [a, b] {
            disk.come_back();
            disk.stays_out(device, "no-record");
        }
        assert_eq!(server::read("record"), "damaged");
        assert_eq!(try_map("a2", DEVICE, "takeover=no"), Err(EUCLEAN));

        server::put("release", "damaged");
        assert_eq!(server::read("record"), "kept");
        a.stays_out(device, "no-record");
        b.put("remap_device", "force");
        b.goes_on(device);
    });
}

/// If `b` were let in unrecorded, a reload would give the device back to `a`.
#[test]
fn no_writer_gets_in_while_it_is_unwritable() {
    case(|| {
        let (device, a) = start();
        fs::refuse_writes(1000 * SECOND);
        assert_eq!(try_map("b", DEVICE, ""), Err(EREMOTEIO));
        assert_eq!(server::read("record"), "unwritable");
        server::load();
        a.come_back();
        a.goes_on(device);

        a.leave();
        fs::refuse_writes(0);
        b_comes_and_goes();
        assert_eq!(server::read("record"), "kept");
        server::load();
        a.come_back();
        a.stays_out(device, "another-writer");
    });
}

#[test]
fn a_server_without_a_place_for_it_is_trusted_and_says_so() {
    case(|| {
        rnbd_server::params::claims_file.set(b"/nowhere/claims");
        let (device, a) = start();
        server::load();
        a.come_back();
        a.goes_on(device);
        a.leave();
        b_comes_and_goes();
        a.come_back();
        a.stays_out(device, "another-writer");
        assert_eq!(server::read("record"), "none");
        assert_eq!(a.show("protection"), "none");
    });
}

#[test]
fn a_file_that_is_deleted_is_made_anew_with_every_claim() {
    case(|| {
        let (first, a) = start();
        device("next");
        server::on(|| fs::edit(server::RECORD, |file| *file = None));
        map("b", "/dev/next", "").leave();
        server::load();
        a.come_back();
        a.goes_on(first);
    });
}

#[test]
fn a_right_that_is_given_back_waits_until_it_can_be_recorded() {
    case(|| {
        let device = device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        server::put("allow", "* * ro");
        disk.await_standing("open running read-only");
        block::fs::refuse_writes(5 * SECOND);
        server::put("allow", "* * rw");
        disk.await_standing("open running none");
        disk.goes_on(device);
    });
}
