// SPDX-License-Identifier: GPL-2.0

//! A stopped disk sends nothing, and its stop ends only when going on is safe.

use crate::lab::*;
use block::{fs, mq::User};

fn volume(uuid: &str) -> &'static Storage {
    device_with("disk", |model| {
        model.write_cache = true;
        model.attributes.push(("dm/uuid", uuid.into()));
    })
}

/// The server cannot know what became of the old one's cache.
fn replace(old: &Storage, uuid: &str) -> &'static Storage {
    server::unload();
    old.pull();
    let new = volume(uuid);
    server::load();
    new
}

fn each_request(disk: Disk) -> [Result; 6] {
    let empty = |operation, sector| {
        disk.run(Job::without_data(operation, sector, 128))
            .map(drop)
    };
    [
        disk.read_stamp().map(drop),
        disk.stamp_cached("plain"),
        disk.stamp("FUA"),
        empty(Operation::Discard, 128),
        empty(Operation::WriteZeroes, 256),
        disk.flush(),
    ]
}

/// Returns a disk that is stopped for `cause`, and what keeps it open.
fn stop(cause: &str) -> (&'static Storage, Disk, User) {
    let mut device = volume("original");
    server::load();
    let a = map(
        "a",
        DEVICE,
        if cause == "lost-writes" {
            "protect_writes=no"
        } else {
            ""
        },
    );
    let holder = a.open(false).unwrap();
    assert_eq!(each_request(a), [Ok(()); 6]);
    if cause == "lost-writes" {
        a.stamp_cached("cached").unwrap();
    }
    a.leave();
    match cause {
        "lost-writes" => device = replace(device, "original"),
        "another-device" => device = replace(device, "other"),
        "another-writer" => map("b", DEVICE, "").unmap(),
        "local-writer" => server::stamp_locally(device, "the server"),
        _ => {
            server::unload();
            server::on(|| fs::edit(server::RECORD, |file| *file = None));
            server::load();
        }
    }
    a.come_back();
    // No request is sent, since one that fails is a step towards the end of a stop.
    wait_for(20, || a.show("io") == "stopped");
    (device, a, holder)
}

fn sends_nothing(disk: Disk, device: &Storage, cause: &str) {
    // A refused device is closed again, and this returns only after that.
    assert_eq!(disk.store("remap_device", "1"), Err(ESTALE));
    let traffic = || {
        (
            server::read(&disk.server_file(0, "stats/rdma")),
            device.requests(),
        )
    };
    let before = traffic();
    assert_eq!(each_request(disk), [Err(EIO); 6]);
    assert_eq!(traffic(), before);
    assert_eq!(disk.standing(), format!("closed stopped {cause}"));
}

fn expect_one_past_loss(disk: Disk) {
    assert_eq!(disk.standing(), "open running none");
    assert_eq!(disk.show("lost_writes"), "0");
    assert_eq!(disk.show("losses"), "1");
}

#[test]
fn lost_writes_last_until_a_request_has_failed_and_the_disk_is_closed() {
    case(|| {
        let (device, a, holder) = stop("lost-writes");
        // Nobody has been told yet.
        drop(holder);
        let holder = a.open(false).unwrap();
        sends_nothing(a, device, "lost-writes");
        a.come_back();
        assert_eq!(a.stamp("early"), Err(EIO));
        assert_eq!(a.show("lost_writes"), "1");
        drop(holder);
        a.goes_on(device);
        expect_one_past_loss(a);
    });
}

#[test]
fn or_until_the_admin_accepts_them() {
    cases(
        &[("lost_writes", "0"), ("remap_device", "force")],
        |(file, text)| {
            let (device, a, _holder) = stop("lost-writes");
            assert_eq!(a.stamp("early"), Err(EIO));
            a.put(file, text);
            a.goes_on(device);
            expect_one_past_loss(a);
        },
    );
}

#[test]
fn nothing_is_sent_until_a_remap_is_forced() {
    cases(
        &[
            "another-writer",
            "local-writer",
            "no-record",
            "another-device",
        ],
        |cause| {
            let (device, a, holder) = stop(cause);
            sends_nothing(a, device, cause);
            drop(holder);
            a.put("lost_writes", "0");
            a.come_back();
            a.stays_out(device, cause);
            a.put("remap_device", "force");
            assert_eq!(a.standing(), "open running none");
            assert_eq!(each_request(a), [Ok(()); 6]);
            a.come_back();
            a.goes_on(device);
        },
    );
}

#[test]
fn a_new_map_ends_it_and_no_force_ousts_a_writer_at_work() {
    case(|| {
        let (device, a, holder) = stop("another-writer");
        a.stays_out(device, "another-writer");
        server::await_end("b");
        let b = map("b", DEVICE, "");
        assert_eq!(a.store("remap_device", "force"), Err(EPERM));
        b.unmap();
        drop(holder);
        a.unmap();
        server::await_end("a");
        map("a", DEVICE, "").goes_on(device);
    });
}

#[test]
fn a_remap_ends_it_once_the_original_is_back() {
    case(|| {
        let (other, a, _holder) = stop("another-device");
        a.stays_out(other, "another-device");
        a.leave();
        let original = replace(other, "original");
        a.come_back();
        a.put("remap_device", "1");
        a.goes_on(original);
    });
}
