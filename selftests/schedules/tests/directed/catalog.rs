// SPDX-License-Identifier: GPL-2.0

//! What a server offers, and what it tells its clients about that.

use crate::lab::*;

const DISCOVER: &str = "/sys/class/rnbd-client/ctl/discover";

/// The lines of the answer, but for the first, in order.
fn discover(link: usize, options: &str) -> Result<Vec<String>> {
    let line = format!("sessname=ask path={} {options}", PATH[link]);
    write(DISCOVER, &line)?;
    let answer = read(&format!("{DISCOVER}ed"));
    let mut lines = Vec::from_iter(answer.lines().map(String::from));
    assert_eq!(lines.remove(0), "session ask");
    lines.sort();
    Ok(lines)
}

#[test]
fn a_client_discovers_what_it_may_map_and_nothing_else() {
    case(|| {
        for name in ["one", "two", "secret", "plain"] {
            device(name);
        }
        server::load_bare().unwrap();
        for line in [
            "vm1 /dev/one",
            "vm2 /dev/two",
            "vm3 /dev/secret",
            "vm4 /dev/gone",
        ] {
            server::put("export", line);
        }
        server::put("addresses", "ip:10.1.0.1 ip:10.1.1.1");
        assert_eq!(discover(0, ""), Err(EAGAIN));
        let rules = "begin\nip:10.2.0.1 vm1 rw\nip:10.2.0.1 vm2 ro\nip:10.2.0.1 vm4 rw\n\
                     ip:10.2.0.1 /dev/plain shared\ncommit";
        server::put("load_rules", rules);
        map("a", "vm1", "");

        let addresses = ["address ip:10.1.0.1", "address ip:10.1.1.1"];
        let devices = [
            "device /dev/plain 1024 shared 0",
            "device vm1 1024 rw 1",
            "device vm2 1024 ro 0",
        ];
        assert_eq!(
            discover(0, "").unwrap(),
            [&addresses[..], &devices].concat()
        );
        let one = discover(0, "device_path=vm1").unwrap();
        assert_eq!(one[2..], [devices[1], "holder a ip:10.2.0.1 rw", "open 1"]);
        assert_eq!(discover(0, "device_path=vm3"), Ok(vec![]));
        assert_eq!(discover(1, ""), Ok(vec![]));
    });
}

#[test]
fn discovery_does_no_io() {
    case(|| {
        let device = device("one");
        server::load();
        server::put("export", "vm1 /dev/one");
        device.write_buffered(STAMPED, &[1; SECTOR]);
        assert_eq!(discover(0, "").unwrap(), ["device vm1 1024 shared 0"]);
        assert_eq!(device.visible(STAMPED)[0], 0);
        map("a", "vm1", "");
        assert_eq!(device.visible(STAMPED)[0], 1);
    });
}

#[test]
fn an_export_is_mapped_by_its_name_until_it_is_withdrawn() {
    case(|| {
        let one = device("one");
        server::load();
        server::put("export", "vm1 /dev/one");
        assert_eq!(server::write("export", "vm1 /dev/two"), Err(EEXIST));
        for line in ["vm* /dev/one", "../vm /dev/one", "vm2 dev/one", "vm2"] {
            assert_eq!(server::write("export", line), Err(EINVAL), "{line}");
        }
        assert_eq!(server::read("exports"), "vm1 /dev/one");
        let disk = map("a", "vm1", "");
        assert_eq!(try_map("b", "/dev/one", ""), Err(EPERM));
        server::put("unexport", "vm1");
        disk.goes_on(one);
        assert_eq!(try_map("b", "vm1", "access_mode=ro"), Err(ENOENT));
    });
}

#[test]
fn a_disk_follows_a_device_that_grows_but_not_one_that_shrinks() {
    cases(&[true, false], |hears_news| {
        rtrs_client::params::extensions.set(hears_news);
        let device = device("disk");
        server::load();
        let disks = [map("a", DEVICE, ""), map("b", DEVICE, "access_mode=ro")];
        device.resize(2048);
        wait_for(10, || disks.iter().all(|disk| disk.sectors() == 2048));
        disks[0].run(Job::write(2040, vec![7; 4096], true)).unwrap();
        assert_eq!(device.visible(2047)[0], 7);
        device.resize(1536);
        sleep(20 * SECOND);
        assert_eq!(disks.map(Disk::sectors), [2048; 2]);
    });
}

#[test]
fn a_serial_is_the_same_on_every_host_and_through_a_reboot() {
    case(|| {
        let device = cached_device("disk");
        cached_device("other");
        server::device("nameless");
        server::load();
        let serial = map("a", DEVICE, "").show("serial");
        assert_eq!(serial.len(), 32);
        server::reboot(&[device]);
        assert_eq!(map("b", DEVICE, "access_mode=ro").show("serial"), serial);
        assert_ne!(map("b", "/dev/other", "").show("serial"), serial);
        assert_eq!(map("b", "/dev/nameless", "").show("serial"), "");
    });
}

#[test]
fn the_port_changes_while_paths_stay_up() {
    case(|| {
        let device = device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        server::put("port", "4321");
        assert_eq!(server::read("port"), "4321");
        disk.goes_on(device);
        assert!(try_map("b", DEVICE, "access_mode=ro").is_err());
        map("b", DEVICE, "access_mode=ro dest_port=4321");
    });
}
