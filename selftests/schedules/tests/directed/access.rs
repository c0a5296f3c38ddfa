// SPDX-License-Identifier: GPL-2.0

//! Who may open what: the search path and the allow-list.

use crate::lab::*;

/// Loads the server with an allow-list that is empty and off.
fn serve() {
    rnbd_server::params::access_control.set(false);
    server::load_bare().unwrap();
}

/// Maps and unmaps, in a session of its own.
fn opens(link: usize, device: &str, mode: &str) -> Result {
    let options = format!("path={} access_mode={mode}", PATH[link]);
    try_map(&format!("try{}", now()), device, &options).map(Disk::unmap)
}

#[test]
fn names_stay_beneath_the_search_path_and_a_session_in_its_directory() {
    case(|| {
        let [inside, outside] = ["inside", "outside"].map(device);
        inside.links.borrow_mut().push("/exports/a/disk".into());
        outside.links.borrow_mut().push("/exports/b/disk".into());
        rnbd_server::params::dev_search_path.set(b"/exports/%SESSNAME%");
        serve();
        map("a", "disk", "").goes_on(inside);
        map("b", "//./disk", "").goes_on(outside);
        assert_eq!(
            server::read("devices/outside/sessions/b/mapping_path"),
            "//./disk"
        );
        for name in ["../b/disk", "/../b/disk", "x/../disk", ".."] {
            assert_eq!(try_map("a", name, "access_mode=ro"), Err(EINVAL), "{name}");
        }
        for name in ["/dev/outside", "b/disk"] {
            assert_eq!(try_map("a", name, "access_mode=ro"), Err(ENOENT), "{name}");
        }
        for session in ["..", ".", "a/..", "/"] {
            assert_eq!(
                try_map(session, "disk", "access_mode=ro"),
                Err(EINVAL),
                "{session}"
            );
        }
    });
}

#[test]
fn rules_tie_addresses_to_devices_and_rights() {
    case(|| {
        serve();
        device("a");
        device("b");
        assert_eq!(server::read("access_control"), "off");
        for line in [
            "",
            "ip:10.2.0.1 /dev/a",
            "ip:10.2.0.1 /dev/a rx",
            "10.2.0.1 /dev/a rw",
            "ip:10.2.0.1/33 /dev/a rw",
            "ip:10.2.0.1 /dev/a rw x",
        ] {
            assert_eq!(server::write("allow", line), Err(EINVAL), "{line}");
        }
        assert_eq!(server::write("access_control", "maybe"), Err(EINVAL));
        assert_eq!(server::write("revoke", "ip:10.2.0.1 /dev/a"), Err(ENOENT));
        opens(1, "/dev/a", "rw").unwrap();

        server::put("allow", "ip:10.2.0.1 /dev/a rw");
        server::put("allow", " IP:10.2.1.0/24\t/dev/b  RO\r");
        assert_eq!(server::read("access_control"), "on");
        assert_eq!(
            server::read("allow"),
            "ip:10.2.0.1 /dev/a rw\nip:10.2.1.0/24 /dev/b ro"
        );
        opens(0, "dev//a", "migration").unwrap();
        assert_eq!(opens(0, "/dev/b", "ro"), Err(EACCES));
        opens(1, "/dev/b", "ro").unwrap();
        forget_log();
        assert_eq!(opens(1, "/dev/b", "rw"), Err(EACCES));
        assert_eq!(opens(1, "/dev/a", "ro"), Err(EACCES));
        expect_logged("ip:10.2.1.1 cannot open /dev/b rw: the allow-list grants only ro");
        expect_logged("ip:10.2.1.1 cannot open /dev/a ro: the allow-list has no rule");
        expect_logged("map_device refused: *allow-list");
        // A stranger does not learn which devices exist.
        assert_eq!(opens(1, "/dev/missing", "rw"), Err(EACCES));

        server::put("allow", "* * rw");
        opens(1, "/dev/a", "rw").unwrap();
        assert_eq!(server::write("revoke", "ip:10.2.0.1 /dev/a"), Err(EBUSY));
        server::put("revoke", "* *");
        server::put("revoke", "ip:10.2.1.0/24 /dev/b");
        assert_eq!(opens(0, "/dev/a", "rw"), Err(EACCES));
        server::put("access_control", "off");
        opens(0, "/dev/a", "rw").unwrap();
    });
}

/// The client has mapped the disk `rw`, so nothing on its side stops these writes.
#[test]
fn the_server_refuses_every_kind_of_write_on_a_read_only_mapping() {
    cases(&[true, false], |extensions| {
        rtrs_server::params::extensions.set(extensions);
        let device = device_with("disk", |model| model.write_cache = true);
        serve();
        server::put("allow", "ip:10.2.0.1 /dev/disk rw");
        let disk = map("a", DEVICE, "");
        let writes = || {
            let plain = [false, true].map(|fua| Job::write(8, vec![1; 4096], fua));
            let empty = [Operation::Discard, Operation::WriteZeroes];
            plain
                .into_iter()
                .chain(empty.map(|kind| Job::without_data(kind, 8, 8)))
        };
        writes().for_each(|job| drop(disk.run(job).unwrap()));
        disk.stamp("kept").unwrap();

        server::put("allow", "ip:10.2.0.1 /dev/disk ro");
        assert_eq!(server::read("devices/disk/sessions/a/read_only"), "1");
        for job in writes() {
            forget_log();
            assert_eq!(disk.run(job), Err(EROFS));
            expect_logged("rnbd_server: a: I/O refused: the mapping is read-only");
        }
        assert_eq!(stamp_on(device), "kept");
        assert_eq!(disk.read_stamp().unwrap(), "kept");
    });
}

/// The server has forgotten the session's devices by the time that the second path connects.
#[test]
fn a_path_without_a_rule_carries_no_io() {
    cases(&[true, false], |extensions| {
        rtrs_server::params::extensions.set(extensions);
        let device = device("disk");
        serve();
        server::admit_hosts();
        let disk = map("two", DEVICE, "no_path_timeout=0");
        disk.stamp("kept").unwrap();
        disk.trigger(1, "disconnect");
        server::put("revoke", "ip:10.2.1.1 /dev/disk");
        disk.leave();
        disk.trigger(1, "reconnect");
        assert_eq!(disk.store("remap_device", "1"), Err(EACCES));
        assert_eq!(disk.stamp("no rule"), Err(EIO));
        assert_eq!(disk.read_stamp(), Err(EIO));
        assert_eq!(stamp_on(device), "kept");
        server::put("allow", "ip:10.2.1.1 /dev/disk rw");
        // The server has no way to tell it then.
        if !extensions {
            disk.put("remap_device", "1");
        }
        disk.goes_on(device);
    });
}

#[test]
fn a_revoke_waits_for_writes_and_outlasts_a_reconnect() {
    cases(&[true, false], |extensions| {
        rtrs_server::params::extensions.set(extensions);
        let device = device("disk");
        serve();
        server::admit_hosts();
        let old = map("a", DEVICE, "");
        device.suspend(true);
        let writer = old.waiting_write();
        let revoker = background(|| server::write("revoke", "ip:10.2.0.1 /dev/disk"));
        wait_for(20, || !server::read("allow").contains(ADDRESS[0]));
        let successor = background(|| opens(1, DEVICE, "rw"));
        successor.expect_waiting();
        server::expect_claim("a", "attached");
        revoker.expect_waiting();
        device.suspend(false);
        successor.wait().unwrap();
        revoker.wait().unwrap();
        writer.wait().unwrap();
        assert!(old.stamp("revoked").is_err());

        old.leave();
        old.come_back();
        assert_eq!(old.store("remap_device", "1"), Err(EACCES));
        assert_eq!(old.stamp("revoked"), Err(EIO));
        assert_eq!(opens(0, DEVICE, "migration"), Err(EACCES));

        let heir = map("b", DEVICE, "");
        assert_eq!(old.stamp("revoked"), Err(EIO));
        assert_eq!(heir.read_stamp().unwrap(), "waited");
        heir.goes_on(device);
    });
}

#[test]
fn a_disk_moves_to_another_client() {
    case(|| {
        let device = device("disk");
        server::load_bare().unwrap();
        assert_eq!(opens(0, DEVICE, "rw"), Err(EAGAIN));
        server::put("allow", "ip:10.2.0.0/24 dev/disk ro");
        server::put("access_control", "on");
        assert_eq!(opens(0, DEVICE, "rw"), Err(EACCES));
        server::put("allow", "ip:10.2.0.0/24 /dev/disk rw");
        assert_eq!(server::read("allow"), "ip:10.2.0.0/24 /dev/disk rw");
        let old = map("a", DEVICE, "");
        old.goes_on(device);

        server::put("allow", "ip:10.2.0.0/24 /dev/disk ro");
        assert_eq!(old.stamp("read-only"), Err(EROFS));
        old.read_stamp().unwrap();
        server::put("revoke", "ip:10.2.0.0/24 /dev/disk");
        assert!(old.read_stamp().is_err());
        assert_eq!(
            server::write("revoke", "ip:10.2.0.0/24 /dev/disk"),
            Err(ENOENT)
        );

        server::put("allow", "ip:10.2.1.1 /dev/disk rw");
        map("b", DEVICE, "").goes_on(device);
        old.come_back();
        assert_eq!(old.stamp("the old writer"), Err(EIO));

        device.links.borrow_mut().push("/alias".into());
        server::put("allow", "ip:10.2.1.1 /alias rw");
        assert_eq!(server::write("revoke", "ip:10.2.1.1 /dev/disk"), Err(EBUSY));
        server::put("allow", "* /dev/disk rw");
        assert_eq!(server::write("revoke", "* /dev/disk"), Err(EBUSY));
        server::put("revoke", "ip:10.2.1.1 /alias");
    });
}
