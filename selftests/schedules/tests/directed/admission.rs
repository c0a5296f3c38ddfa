// SPDX-License-Identifier: GPL-2.0

//! A server admits nobody until a rule does, and a client shows why its disk or one of its paths
//! is not served.

use crate::lab::*;

fn allow(link: usize, right: &str) {
    server::put("allow", &format!("{} {DEVICE} {right}", ADDRESS[link]));
}

fn revoke(link: usize) {
    server::put("revoke", &format!("{} {DEVICE}", ADDRESS[link]));
}

fn start_with_rule_for(link: usize) -> &'static Storage {
    server::load_bare().unwrap();
    allow(link, "rw");
    server::put("access_control", "on");
    device("disk")
}

fn start_with_both_rules() -> &'static Storage {
    let device = start_with_rule_for(0);
    allow(1, "rw");
    device
}

/// Host `a` is back before its rule is.
fn restart(options: &str) -> (&'static Storage, Disk) {
    let device = start_with_rule_for(0);
    let a = map("a", DEVICE, options);
    a.leave();
    server::load_bare().unwrap();
    a.come_back();
    (device, a)
}

fn every_read_works(disk: Disk) {
    (0..32).for_each(|_| drop(disk.read_stamp().unwrap()));
}

fn is_barred(disk: Disk, link: usize) {
    disk.await_path(link, "disconnected");
    wait_for(10, || disk.path(link, "last_error").contains("allow-list"));
}

#[test]
fn nobody_gets_in_until_a_rule_says_so() {
    case(|| {
        let device = device("disk");
        server::load_bare().unwrap();
        assert_eq!(try_map("a1", DEVICE, ""), Err(EAGAIN));
        assert_eq!(try_map("a2", DEVICE, "access_mode=ro"), Err(EAGAIN));
        allow(0, "rw");
        assert_eq!(server::read("access_control"), "pending");
        map("a3", DEVICE, "").goes_on(device);
        assert_eq!(try_map("b1", DEVICE, ""), Err(EAGAIN));
        server::put("access_control", "on");
        assert_eq!(try_map("b2", DEVICE, "access_mode=ro"), Err(EACCES));
    });
}

#[test]
fn without_access_control_everybody_does() {
    case(|| {
        let device = device("disk");
        rnbd_server::params::access_control.set(false);
        server::load_bare().unwrap();
        map("a", DEVICE, "").goes_on(device);
        assert_eq!(server::read("access_control"), "off");
    });
}

#[test]
fn a_disk_whose_io_fails_reopens_when_its_rule_comes() {
    case(|| {
        let (device, a) = restart("no_path_timeout=0");
        a.await_standing("closed failing server-starting");
        allow(0, "rw");
        a.goes_on(device);
    });
}

#[test]
fn a_reopen_without_the_extension_is_held_back_until_its_rule_comes() {
    case(|| {
        rnbd_server::params::extensions.set(false);
        let (device, a) = restart("");
        sleep(SECOND);
        assert_eq!(a.show("state"), "closed");
        allow(0, "rw");
        a.goes_on(device);
    });
}

#[test]
fn io_waits_for_a_rule_that_is_the_last_of_4000() {
    case(|| {
        let (device, a) = restart("");
        let writer = a.waiting_write();
        server::put("load_rules", "begin");
        let rule = |n| format!("ip:10.78.0.1 /dev/other{n:04} rw\n");
        let mut rules = Vec::from_iter((1..4000).map(rule));
        rules.push(format!("{} {DEVICE} rw", ADDRESS[0]));
        (rules.chunks(120)).for_each(|lines| server::put("load_rules", &lines.concat()));
        assert_eq!(a.standing(), "closed waiting server-starting");
        server::put("load_rules", "commit");
        writer.wait().unwrap();
        assert_eq!(stamp_on(device), "waited");
        assert_eq!(server::read("rules").lines().count(), 4000);
        let page = server::read("allow");
        assert!(page.ends_with(&format!("# and {} more", 4001 - page.lines().count())));
    });
}

#[test]
fn a_path_without_a_rule_is_not_added() {
    case(|| {
        let device = start_with_rule_for(0);
        let disk = map("a", DEVICE, "");
        disk.set("mpath_policy", "round-robin");
        assert_eq!(write(&disk.session_file("add_path"), PATH[1]), Err(EACCES));
        every_read_works(disk);
        disk.goes_on(device);

        allow(1, "rw");
        disk.set("add_path", PATH[1]);
        every_read_works(disk);
        assert!(disk.traffic(1)[0] > 0, "the path is not used");
    });
}

#[test]
fn a_map_does_without_a_path_that_has_no_rule() {
    cases(&[0, 1], |link| {
        let device = start_with_rule_for(1 - link);
        let disk = map("two", DEVICE, "");
        disk.set("mpath_policy", "round-robin");
        every_read_works(disk);
        disk.goes_on(device);
        is_barred(disk, link);
    });
}

#[test]
fn a_disk_reopens_although_its_path_without_a_rule_returns_first() {
    case(|| {
        let device = start_with_both_rules();
        let disk = map("two", DEVICE, "no_path_timeout=0");
        disk.trigger(1, "disconnect");
        revoke(1);
        disk.leave();
        disk.trigger(1, "reconnect");
        disk.await_standing("closed failing not-allowed");
        disk.trigger(0, "reconnect");
        disk.goes_on(device);
    });
}

#[test]
fn no_io_fails_when_one_path_loses_its_rule() {
    case(|| {
        let device = start_with_both_rules();
        let disk = map("two", DEVICE, "");
        disk.set("mpath_policy", "round-robin");
        let load = Load::start(disk, device);
        revoke(0);
        load.flows();
        load.stop();
        is_barred(disk, 0);
    });
}

#[test]
fn a_disk_shows_a_revoke_and_a_lowered_right_and_goes_on_with_its_rule() {
    case(|| {
        let device = start_with_both_rules();
        let a = map("a", DEVICE, "");
        revoke(0);
        a.await_standing("closed failing not-allowed");
        assert_eq!(a.stamp("revoked"), Err(EIO));
        server::expect_claim("a", "ended");
        allow(0, "rw");
        a.goes_on(device);

        allow(0, "ro");
        a.await_standing("open running read-only");
        every_read_works(a);
        allow(0, "rw");
        a.await_standing("open running none");
        a.goes_on(device);
    });
}

#[test]
fn a_disk_shows_that_its_device_was_pulled() {
    case(|| {
        let device = start_with_both_rules();
        let a = map("a", DEVICE, "");
        device.pull();
        a.await_standing("closed failing device-gone");
        assert_eq!(a.stamp("pulled"), Err(EIO));
    });
}

#[test]
fn a_disk_shows_that_the_server_has_closed_it() {
    case(|| {
        let device = start_with_both_rules();
        let a = map("a", DEVICE, "");
        server::force_close("disk", "a");
        a.await_standing("closed failing closed-by-server");
        a.put("remap_device", "1");
        a.goes_on(device);
    });
}
