// SPDX-License-Identifier: GPL-2.0

//! What the client does with a disk while its session has no path, and afterwards.

use crate::lab::*;

fn start(options: &str) -> (&'static Storage, Disk) {
    let device = device("disk");
    server::load();
    (device, map("a", DEVICE, options))
}

fn pull_cable(seconds: u64) {
    link(0).cut(seconds * SECOND);
    link(0).back().cut(seconds * SECOND);
}

#[test]
fn io_fails_at_once_or_after_the_timeout_or_waits() {
    case(|| {
        let (device, a) = start("no_path_timeout=0");
        a.leave();
        assert_eq!(a.stamp("no path"), Err(EIO));
        assert_eq!(a.store("remap_device", "1"), Err(ECONNABORTED));
        a.come_back();
        a.goes_on(device);

        a.put("no_path_timeout", "3");
        let start = now();
        a.leave();
        assert_eq!(a.stamp("no path"), Err(EIO));
        assert!((2999..4500).contains(&((now() - start) / MS)));
        a.come_back();
        a.goes_on(device);

        a.put("no_path_timeout", "Forever");
        a.leave();
        let writer = a.waiting_write();
        sleep(700 * SECOND);
        a.come_back();
        writer.wait().unwrap();
    });
}

#[test]
fn on_a_silent_path_io_waits_for_no_path_timeout_and_then_fails() {
    cases(&[0, 20], |seconds| {
        let (device, a) = start(&format!("no_path_timeout={seconds} retry_delay_ms=500"));
        let (load, cut) = (Load::start(a, device), now());
        pull_cable(40);
        let writer = background(move || a.stamp("no path"));
        a.await_state("closed");
        let lost = now();
        assert!(lost - cut < 11 * SECOND);
        assert!(writer.wait().is_err());
        load.fails();
        assert!((now() - lost).abs_diff(seconds * SECOND) < 2 * SECOND);
        a.await_state("open");
        a.goes_on(device);
    });
}

#[test]
fn a_forced_unmap_fails_io_that_waits() {
    cases(&["connected", "disconnected"], |state| {
        let (device, a) = start("no_path_timeout=forever heartbeat_timeout_ms=2000");
        let load = Load::start(a, device);
        pull_cable(100);
        let (writer, start) = (background(move || a.stamp("no path")), now());
        sleep(10 * MS);
        a.await_path(0, state);
        a.put("unmap_device", "force");
        assert!(writer.wait().is_err());
        load.fails();
        assert!(now() - start < 20 * SECOND);
    });
}

#[test]
fn it_ends_the_wait_of_its_own_disk_only() {
    case(|| {
        let (_, first) = start("no_path_timeout=forever");
        device("next");
        let second = map("a", "/dev/next", "no_path_timeout=forever");
        first.leave();
        let writers = (first.waiting_write(), second.waiting_write());
        assert_eq!(first.store("unmap_device", "normal"), Err(EBUSY));
        first.put("unmap_device", "force");
        assert_eq!(writers.0.wait(), Err(EIO));
        second.come_back();
        writers.1.wait().unwrap();
    });
}

#[test]
fn the_server_returns_with_other_settings() {
    use rtrs_server::params::{always_invalidate, max_chunk_size, sess_queue_depth};
    case(|| {
        let (device, a) = start("no_path_timeout=100 retry_delay_ms=500");
        let load = Load::start(a, device);
        for (parameter, value, why) in [
            (
                &sess_queue_depth,
                16,
                "sess_queue_depth is 16, but the session needs 32",
            ),
            (
                &max_chunk_size,
                65536,
                "max_chunk_size is 65536, but the session needs 131072",
            ),
        ] {
            let usual = parameter.get();
            parameter.set(value);
            server::load();
            wait_for(30, || {
                a.path(0, "last_error") == format!("the server's {why}")
            });
            assert_eq!(a.path(0, "state"), "disconnected");
            parameter.set(usual);
            server::load();
            a.come_back();
            load.flows();
        }
        sess_queue_depth.set(64);
        server::load();
        load.flows();
        always_invalidate.set(false);
        server::load();
        load.flows();
        load.stop();
    });
}

#[test]
fn a_changed_device_is_not_accepted_back() {
    case(|| {
        let disk = device("disk");
        disk.links.borrow_mut().push("/link".into());
        server::load();
        let a = map("a", "/link", "no_path_timeout=forever");
        for (other, why) in [
            (device_with("small", |model| model.sectors /= 2), "smaller"),
            (
                device_with("coarse", |model| model.block_size = 4096),
                "with block size 4096",
            ),
            (device("other"), "as another disk"),
        ] {
            other.links.swap(&disk.links);
            server::load();
            assert_eq!(a.stamp("changed"), Err(EIO));
            expect_logged(&format!("came back {why}"));
            assert_eq!(a.store("remap_device", "1"), Err(ESTALE));
            assert!(server::find("devices").is_empty());
            other.links.swap(&disk.links);
            a.put("remap_device", "1");
            a.goes_on(disk);
        }
    });
}

#[test]
fn a_device_may_appear_after_its_server() {
    cases(&["missing", "empty"], |how| {
        let device = device("disk");
        device.links.borrow_mut().push("/link".into());
        server::load();
        let a = map("a", "/link", "no_path_timeout=forever");
        server::unload();
        match how {
            "missing" => drop(device.links.take()),
            _ => device.resize(0),
        }
        server::load();
        let writer = a.waiting_write();
        a.await_standing("closed waiting device-gone");
        expect_logged("cannot reopen");
        device.links.replace(vec!["/link".into()]);
        device.resize(1024);
        writer.wait().unwrap();
    });
}

#[test]
fn a_device_that_has_shrunk_stays_claimed_and_may_grow_back() {
    case(|| {
        let (device, a) = start("");
        a.leave();
        device.resize(512);
        a.come_back();
        a.stays_out(device, "another-device");
        assert_eq!(device.hold(), Err(EBUSY));
        device.resize(1024);
        a.put("remap_device", "1");
        a.goes_on(device);
    });
}

#[test]
fn a_reopen_takes_the_servers_size() {
    case(|| {
        let (device, a) = start("");
        a.put("resize", "0x10000");
        assert_eq!(a.sectors(), 65536);
        assert_eq!(a.run(Job::write(4000, vec![0; 4096], false)), Err(EIO));
        device.resize(1536);
        a.leave();
        a.await_state("closed");
        assert_eq!(a.store("resize", "8"), Err(ENOENT));
        a.come_back();
        a.await_state("open");
        assert_eq!(a.sectors(), 1536);
    });
}

#[test]
fn a_disk_that_has_grown_in_use_does_not_go_back_to_its_old_size() {
    case(|| {
        let (device, a) = start("");
        device.resize(2048);
        a.put("resize", "2048");
        a.run(Job::write(2047, vec![1; SECTOR], false)).unwrap();
        a.leave();
        device.resize(1024);
        a.come_back();
        a.stays_out(device, "another-device");
    });
}
