// SPDX-License-Identifier: GPL-2.0

//! A host is known by its key, wherever it comes from.

use crate::lab::*;

fn key(host: &str, secret: u8) -> String {
    format!("rtrs-key-1:{host}:{secret:064x}")
}

fn with_key(host: &str, secret: u8) -> String {
    format!("key={}", key(host, secret))
}

fn configure() {
    server::put("set_host", &key("hv1", 1));
    server::put("set_host", &key("hv2", 2));
    let rules = "begin\nhost:hv1 /dev/disk rw\nhost:hv2 /dev/disk rw\ncommit";
    server::put("load_rules", rules);
}

fn start() -> (&'static Storage, Disk) {
    let device = cached_device("disk");
    server::load_bare().unwrap();
    configure();
    (device, map("s", DEVICE, &with_key("hv1", 1)))
}

/// The host and the number of paths of each key.
fn paths_by_key() -> Vec<String> {
    let line = |line: &str| {
        let words = Vec::from_iter(line.split(' '));
        format!("{} {}", words[0], words[2])
    };
    server::read("hosts").lines().map(line).collect()
}

#[test]
fn one_rule_covers_all_paths_of_a_host() {
    case(|| {
        let (device, disk) = start();
        assert_eq!(paths_by_key(), ["hv1 2", "hv2 0"]);
        for link in [0, 1] {
            assert!(disk.path(link, "extensions").contains("proof"));
            disk.trigger(link, "disconnect");
            disk.goes_on(device);
            disk.trigger(link, "reconnect");
        }
        server::expect_claim("s.hv1", "attached");
    });
}

#[test]
fn a_refusal_names_its_cause_and_disturbs_nobody() {
    case(|| {
        let (device, disk) = start();
        let (load, events) = (Load::start(disk, device), disk.path(0, "events"));
        for (options, error, cause) in [
            (
                with_key("hv1", 2),
                EKEYREJECTED,
                "another key for this host",
            ),
            (with_key("hv3", 1), ENOKEY, "does not know the key's host"),
            (String::new(), ENOKEY, "this session has no key"),
        ] {
            assert_eq!(try_map("t", DEVICE, &options), Err(error));
            expect_logged(&format!("map_device refused*{cause}"));
            load.flows();
        }
        assert_eq!(disk.path(0, "events"), events);
        load.stop();
    });
}

#[test]
fn a_key_is_replaced_under_load() {
    case(|| {
        let (device, disk) = start();
        let load = Load::start(disk, device);
        server::put("set_host", &format!("{} {}", key("hv1", 3), key("hv1", 1)));
        disk.set("key", &key("hv1", 3));
        assert_eq!(paths_by_key(), ["hv1 0", "hv1 2", "hv2 0"]);
        server::put("set_host", &key("hv1", 3));
        wait_for(20, || paths_by_key() == ["hv1 2", "hv2 0"]);
        load.flows();
        load.stop();
        assert_eq!(read(&disk.session_file("key")).split(' ').count(), 2);
        let old = try_map("t", DEVICE, &with_key("hv1", 1));
        assert_eq!(old, Err(EKEYREJECTED));
    });
}

#[test]
fn a_host_that_is_removed_writes_no_more() {
    case(|| {
        let (device, disk) = start();
        disk.stamp("before").unwrap();
        server::put("remove_host", "hv1");
        let writer = disk.waiting_write();
        sleep(30 * SECOND);
        assert_eq!(stamp_on(device), "before");
        server::put("set_host", &key("hv1", 1));
        assert_eq!(writer.wait(), Ok(()));
    });
}

#[test]
fn a_server_that_is_starting_has_a_host_wait() {
    case(|| {
        let (device, disk) = start();
        disk.stamp_cached("cached").unwrap();
        server::cut_power();
        device.lose_cache(|| false);
        device.cut_power();
        sched::boot(1);
        server::load_bare().unwrap();
        sleep(60 * SECOND);
        let reader = background(move || disk.read_stamp());
        reader.expect_waiting();
        configure();
        assert_eq!(reader.wait(), Ok("cached".into()));
    });
}

#[test]
fn a_claim_goes_by_the_host_and_the_last_writer_by_the_mapping() {
    case(|| {
        let (device, old) = start();
        for link in [0, 1] {
            old.trigger(link, "disconnect");
        }
        server::await_end("s.hv1");
        let options = |host, secret| format!("{} takeover=no", with_key(host, secret));
        assert_eq!(try_map("a", DEVICE, &options("hv2", 2)), Err(EPERM));
        expect_logged("another writer: s.hv1 at ip:10.2.");
        map("b", DEVICE, &options("hv1", 1)).goes_on(device);
        old.come_back();
        old.stays_out(device, "another-writer");
    });
}

#[test]
fn a_session_is_joined_only_with_its_own_key() {
    case(|| {
        start();
        device("next");
        server::put("allow", "host:hv1 /dev/next rw");
        let other = try_map("s", "/dev/next", &with_key("hv2", 2));
        assert_eq!(other, Err(EKEYREJECTED));
        map("s", "/dev/next", "").stamp("joined").unwrap();
    });
}
