// SPDX-License-Identifier: GPL-2.0

//! After a reboot of the server, a disk goes on only with the device that it had.

use crate::lab::*;
use block::fs;

fn named(file: &'static str, text: &str) -> &'static Storage {
    device_with("disk", |model| model.attributes.push((file, text.into())))
}

fn make_file(path: &'static str, text: &'static str) {
    server::on(move || fs::edit(path, |file| *file = Some(text.into())));
}

fn loop_device(backing: &str) -> &'static Storage {
    device_with("disk", |model| {
        model.attributes = vec![
            ("loop/offset", "0".into()),
            ("loop/backing_file", backing.into()),
        ];
    })
}

/// Maps `device`, which must be known again after a reboot. What `other` makes must not pass for it.
fn is_recognised(device: &'static Storage, other: impl FnOnce() -> &'static Storage) {
    server::load();
    let a = map("a", DEVICE, "");
    assert_eq!(a.show("protection"), "record identity");
    a.leave();
    server::reboot(&[device]);
    a.come_back();
    a.goes_on(device);

    a.leave();
    device.pull();
    let other = other();
    server::reboot(&[]);
    a.come_back();
    a.stays_out(other, "another-device");
}

#[test]
fn a_device_is_known_by_what_its_driver_says() {
    cases(
        &["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial"],
        |file| {
            is_recognised(named(file, "one"), || named(file, "two"));
        },
    );
}

#[test]
fn or_by_what_the_admin_has_given_it() {
    case(|| {
        make_file("/run/rnbd/identity/1", "one");
        make_file("/run/rnbd/identity/2", "two");
        is_recognised(device("disk"), || device("disk"));
    });
}

#[test]
fn a_loop_device_is_known_by_its_file_or_by_the_device_below() {
    cases(
        &[("/one", "/two"), ("/dev/one", "/dev/two")],
        |(own, other)| {
            for (path, name) in [("/one", "one"), ("/two", "two")] {
                make_file(path, "");
                device_with(name, |model| model.attributes.push(("wwid", name.into())));
            }
            is_recognised(loop_device(own), || loop_device(other));
        },
    );
}

#[test]
fn a_device_without_a_name_is_not_accepted_back() {
    cases(&["zeros", "deleted file"], |kind| {
        let device = match kind {
            "zeros" => named("md/uuid", "00000000-0000"),
            _ => loop_device("/deleted"),
        };
        server::load();
        let a = map("a", DEVICE, "");
        assert_eq!(a.show("protection"), "record");
        a.leave();
        server::reboot(&[device]);
        a.come_back();
        a.stays_out(device, "unknown-device");
        a.put("remap_device", "force");
        a.goes_on(device);
    });
}

#[test]
fn two_devices_of_one_name_are_not_both_written() {
    case(|| {
        named("wwid", "same");
        device_with("clone", |model| {
            model.attributes.push(("wwid", "same".into()))
        });
        server::load();
        map("a", DEVICE, "");
        assert_eq!(try_map("b", "/dev/clone", ""), Err(EBUSY));
        expect_logged("another exported device has the same identity");
        assert_eq!(server::write("reclaim", "/dev/clone"), Err(EBUSY));
    });
}
