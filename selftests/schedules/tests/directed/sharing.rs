// SPDX-License-Identifier: GPL-2.0

//! Any number of `shared` writers have a device together, and never stop each other.

use crate::lab::*;
use block::fs;

const SHARED: &str = "access_mode=shared";

/// More than one slot of the record holds.
fn start() -> (&'static Storage, [Disk; 5]) {
    let device = cached_device("disk");
    server::load();
    let disks = ["a1", "b1", "a2", "b2", "a3"].map(|session| map(session, DEVICE, SHARED));
    (device, disks)
}

#[test]
fn they_ride_out_a_power_cut_together() {
    case(|| {
        let (device, disks) = start();
        for disk in disks {
            assert_eq!(disk.show("writes"), "through shared");
            disk.stamp_cached(disk.session).unwrap();
        }
        server::reboot(&[device]);
        // No earlier write may come back over the last.
        for disk in disks.into_iter().rev() {
            assert_eq!(disk.read_stamp(), Ok("a3".into()));
            assert_eq!(disk.show("replays"), "0");
        }
        disks.iter().for_each(|disk| disk.goes_on(device));
        assert_eq!(server::read("claims").lines().count(), 5);
    });
}

#[test]
fn one_that_is_away_stays_a_writer_while_others_come_and_go() {
    case(|| {
        let (device, [away, others @ ..]) = start();
        away.leave();
        others.into_iter().for_each(Disk::unmap);
        let new = map("b9", DEVICE, "access_mode=shared takeover=no");
        new.goes_on(device);
        server::load();
        away.come_back();
        away.goes_on(device);
        new.goes_on(device);
    });
}

#[test]
fn they_exclude_other_writers_and_are_excluded_by_them() {
    case(|| {
        let (device, disks) = start();
        for mode in ["rw", "migration"] {
            let options = format!("access_mode={mode}");
            assert_eq!(try_map("c", DEVICE, &options), Err(EPERM));
        }
        expect_logged("the server has another writer: *, shared");
        disks.into_iter().for_each(Disk::leave);
        map("c", DEVICE, "").goes_on(device);
        assert_eq!(try_map("d", DEVICE, SHARED), Err(EPERM));
        for disk in disks {
            disk.come_back();
            disk.stays_out(device, "another-writer");
        }
    });
}

#[test]
fn sharing_takes_a_right_of_its_own() {
    case(|| {
        let (device, [first, ..]) = start();
        server::put("allow", "* * rw");
        first.await_standing("open running read-only");
        assert!(first.stamp("demoted").is_err());
        assert_eq!(try_map("c", DEVICE, SHARED), Err(EACCES));
        assert_eq!(stamp_on(device), "");
    });
}

#[test]
fn a_server_without_the_extension_cannot_share() {
    case(|| {
        rnbd_server::params::extensions.set(false);
        device("disk");
        server::load();
        assert_eq!(try_map("a", DEVICE, SHARED), Err(EOPNOTSUPP));
    });
}

/// Spoils a slot of the record while the server is not loaded.
fn damage(slot: usize) {
    server::unload();
    server::on(move || {
        fs::edit(server::RECORD, |file| {
            file.as_mut().unwrap()[slot * 2048 + 70] ^= 1
        })
    });
    server::load();
}

#[test]
fn the_rest_of_a_damaged_record_never_joins_a_later_one() {
    case(|| {
        let (device, disks) = start();
        disks.into_iter().for_each(Disk::leave);
        damage(0);
        let new = map("c", DEVICE, "");
        new.stamp_cached("cached").unwrap();
        server::reboot(&[device]);
        assert_eq!(new.read_stamp(), Ok("cached".into()));
        assert_eq!(server::read("record"), "damaged");
        disks[4].come_back();
        disks[4].stays_out(device, "no-record");
    });
}

#[test]
fn a_damaged_sequel_does_not_mean_that_nobody_has_a_claim() {
    case(|| {
        let (_, [first, second, third, fourth, last]) = start();
        last.leave();
        [first, second, third, fourth]
            .into_iter()
            .for_each(Disk::unmap);
        damage(2);
        assert_eq!(try_map("c", DEVICE, "takeover=no"), Err(EUCLEAN));
    });
}

#[test]
fn a_sequel_brings_back_no_writer_that_was_evicted() {
    case(|| {
        let (device, disks) = start();
        disks.into_iter().for_each(Disk::leave);
        let mut before = server::on(|| {
            let mut bytes = None;
            fs::edit(server::RECORD, |file| bytes.clone_from(file));
            bytes.unwrap()
        });
        map("c", DEVICE, "").leave();
        server::unload();
        let sequels = before.split_off(2048);
        server::on(move || {
            fs::edit(server::RECORD, |file| {
                file.as_mut().unwrap()[2048..].copy_from_slice(&sequels)
            })
        });
        server::load();
        assert_eq!(server::read("claims").lines().count(), 1);
        disks[4].come_back();
        disks[4].stays_out(device, "another-writer");
    });
}
