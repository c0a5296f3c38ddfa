// SPDX-License-Identifier: GPL-2.0

//! What the files in sysfs show, and what they refuse.

use crate::lab::*;

fn start() -> (&'static Storage, Disk) {
    let device = device_with("disk", |model| {
        model.attributes.push(("wwid", "naa.1".into()))
    });
    server::load();
    server::put("set_cache", "other through");
    (device, map("a", DEVICE, ""))
}

/// Each file must show something, and refuse nonsense with a line in the log or as read-only.
fn try_every_file() {
    let all = find("/sys");
    let is_file = |path: &&String| {
        !all.iter()
            .any(|other| other.starts_with(&format!("{path}/")))
    };
    let takes_a_name = |file: &str| file.ends_with("/unexport") || file.ends_with("/remove_host");
    for file in all.iter().filter(is_file) {
        assert!(!read(file).is_empty(), "{file}");
        for text in ["", "nonsense", "1 2 3 4"] {
            forget_log();
            match write(file, text) {
                Err(EACCES) => (),
                Ok(()) if text.is_empty() && file.ends_with("/load_rules") => (),
                // It could be a name.
                Err(ENOENT) if text == "nonsense" && takes_a_name(file) => assert!(logged("")),
                outcome => assert!(outcome == Err(EINVAL) && logged(""), "{file}: {outcome:?}"),
            }
        }
    }
}

#[test]
fn every_file_shows_something_and_refuses_nonsense() {
    case(|| {
        let (device, a) = start();
        server::put("export", "vm1 /dev/disk");
        server::put("addresses", "ip:10.1.0.1");
        server::put("set_host", &format!("rtrs-key-1:hv1:{:064}", 1));
        put("/sys/class/rnbd-client/ctl/discover", "sessname=a");
        try_every_file();
        server::on(try_every_file);
        a.goes_on(device);
        assert_eq!(a.path(0, "stats/reconnects"), "0 0");
    });
}

#[test]
fn both_ends_describe_a_path_alike() {
    cases(
        &[(true, "fence mailbox"), (false, "none")],
        |(extensions, names)| {
            rtrs_client::params::extensions.set(extensions);
            let (_, a) = start();
            for (file, text) in [
                ("hca_name", "sim0"),
                ("hca_port", "1"),
                ("src_addr", "ip:10.2.0.1"),
                ("dst_addr", "ip:10.1.0.1"),
                ("extensions", names),
            ] {
                assert_eq!(a.path(0, file), text);
                assert_eq!(server::read(&a.server_file(0, file)), text);
            }
        },
    );
}

#[test]
fn statistics_count_requests_and_can_be_reset() {
    case(|| {
        let (device, a) = start();
        a.come_back();
        a.goes_on(device);
        assert_eq!(a.path(0, "stats/reconnects"), "1 0");
        a.trigger(0, "stats/reconnects");
        assert_eq!(a.path(0, "stats/reconnects"), "0 0");

        let on_server = a.server_file(0, "stats/rdma");
        server::put(&on_server, "1");
        a.trigger(0, "stats/reset_all");
        a.put("latency", "1");
        a.stamp("one").unwrap();
        (0..2).for_each(|_| drop(a.read_stamp().unwrap()));
        let traffic = a.traffic(0);
        assert_eq!([0, 2, 4, 5].map(|n| traffic[n]), [2, 1, 0, 0]);
        assert!(traffic[1] >= 8192 && traffic[3] >= 4096);
        assert!(server::read(&on_server).starts_with("2 "));
        let sum = |column| -> u64 {
            let count = |line: &str| line.split(' ').nth(column).unwrap().parse::<u64>().unwrap();
            a.show("latency").lines().skip(1).map(count).sum()
        };
        assert_eq!([1, 2, 3].map(sum), [2, 1, 0]);

        for file in ["stats/cpu_migration_from", "stats/cpu_migration_to"] {
            a.trigger(0, file);
            assert_eq!(a.path(0, file), vec!["0"; sched::cpus() as usize].join(" "));
        }
    });
}

#[test]
fn a_list_of_rules_is_loaded_whole_or_not_at_all() {
    case(|| {
        let (device, a) = start();
        for bad in ["nonsense", &"\n".repeat(4096)] {
            server::put("load_rules", "begin\nip:10.9.0.1 /dev/other rw");
            assert_eq!(server::write("load_rules", bad), Err(EINVAL));
            assert_eq!(server::write("load_rules", "commit"), Err(EINVAL));
            assert_eq!(server::read("rules"), "* * shared");
        }
        a.goes_on(device);
    });
}

#[test]
fn a_path_is_added_once_and_can_be_removed() {
    case(|| {
        let (device, a) = start();
        assert_eq!(write(&a.session_file("add_path"), PATH[0]), Err(EEXIST));
        a.set("add_path", PATH[1]);
        a.trigger(0, "remove_path");
        assert_eq!(write(&a.path_file(0, "reconnect"), "1"), Err(ENOENT));
        a.goes_on(device);
        assert_eq!(a.store("remap_device", "1"), Err(EALREADY));
    });
}
