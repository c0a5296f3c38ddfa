// SPDX-License-Identifier: GPL-2.0

//! Lines as people type them do what a clean line does, and each refusal logs why.

use crate::lab::*;

/// Not the default port, so that a map works only if `dest_port` is heeded.
fn start() {
    rnbd_server::params::port_nr.set(4321);
    device("disk");
    server::load();
}

#[track_caller]
fn says(error: Error, line: &str, cause: &str) {
    forget_log();
    assert_eq!(write(MAP, line), Err(error));
    expect_logged(&format!("rnbd_client: map_device refused: {cause}"));
}

#[test]
fn white_space_order_and_letter_case_do_not_change_a_map() {
    case(|| {
        start();
        let words = [
            "dest_port=4321",
            "sessname=%",
            "path=ip:10.2.0.1,ip:10.1.0.1",
            "path=ip:10.2.1.1,ip:10.1.1.1",
            "device_path=/dev/disk",
            "access_mode=migration",
            "no_path_timeout=forever",
            "tos=32",
        ];
        let clean = words.join(" ");
        let lines = [
            clean.clone(),
            format!("{clean}\r"),
            format!(" \t{clean} \t\r\n"),
            format!("{clean} {}", words[4..].join(" ")),
            words.join("\t"),
            words.join("   "),
            words.join(" \r\n"),
            [1, 2, 3, 4, 5, 6, 7, 0].map(|n| words[n]).join(" "),
            [4, 5, 6, 7, 3, 1, 2, 0].map(|n| words[n]).join(" "),
            (clean
                .replace("ip:", "IP:")
                .replace("migration", "MiGrAtIoN"))
            .replace("forever", "FOREVER"),
        ];
        for (number, line) in lines.iter().enumerate() {
            let name = format!("s{number}");
            put(MAP, &line.replace('%', &name));
            let disk = Disk::find(&name, DEVICE);
            let shown = ["session", "mapping_path", "access_mode", "no_path_timeout"];
            assert_eq!(
                shown.map(|file| disk.show(file)),
                [&name, DEVICE, "migration", "forever"]
            );
            assert_eq!(read(&disk.session_file("tos")), "32");
            assert_eq!(
                [0, 1].map(|link| disk.path(link, "state")),
                ["connected"; 2]
            );
            disk.unmap();
        }
    });
}

#[test]
fn nor_a_value_that_is_written_to_another_file() {
    case(|| {
        start();
        let disk = map("a", DEVICE, "dest_port=4321");
        let session = |name| disk.session_file(name);
        for form in ["%", "%\r", " \t%  "] {
            disk.put("resize", "8192");
            disk.put("resize", &form.replace('%', "4096"));
            assert_eq!(disk.sectors(), 4096);
            for (file, reset, value, shown) in [
                (disk.file("no_path_timeout"), "0", "Forever", "forever"),
                (session("mpath_policy"), "mi", "RR", "round-robin (RR: 0)"),
                (session("max_reconnect_attempts"), "-1", "5", "5"),
                (session("heartbeat_timeout_ms"), "35000", "60000", "60000"),
                (session("retry_delay_ms"), "30000", "100", "100"),
                (session("tos"), "-1", "255", "255"),
            ] {
                put(&file, reset);
                put(&file, &form.replace('%', value));
                assert_eq!(read(&file), shown);
            }
        }
        for (file, value) in [
            (disk.file("no_path_timeout"), "2147484"),
            (session("heartbeat_timeout_ms"), "699"),
            (session("retry_delay_ms"), "99"),
            (session("tos"), "256"),
            (session("tos"), "1 2"),
        ] {
            assert_eq!(write(&file, value), Err(EINVAL), "{file}");
        }
        assert_eq!(write(&session("tos"), "4294967296"), Err(ERANGE));
        assert_eq!(disk.store("resize", &"9".repeat(30)), Err(ERANGE));

        disk.set("add_path", &format!("\t{} \r", PATH[1].to_uppercase()));
        assert_eq!(disk.path(1, "state"), "connected");
        put(&disk.path_file(1, "disconnect"), " 1\r");
        assert_eq!(disk.path(1, "state"), "disconnected");
        disk.put("unmap_device", " Normal\r");
        assert!(find("/sys/block").is_empty());
    });
}

#[test]
fn a_refused_option_is_named_in_the_log() {
    case(|| {
        start();
        let (path, long) = ("path=ip:10.1.0.1 dest_port=4321", "x".repeat(255));
        let more_paths = String::from_iter((3..9).map(|n| format!(" path=ip:10.1.0.{n}")));
        let too_long = " ".repeat(4096) + "access_mode=ro";
        for (error, more, cause) in [
            (EINVAL, "colour=blue", "unknown option 'colour'"),
            (EINVAL, "access_mode=", "option 'access_mode' has no value"),
            (
                EINVAL,
                "access_mode=ro access_mode=rw",
                "option 'access_mode' is given with diff",
            ),
            (
                EINVAL,
                "dest_port=1234",
                "option 'dest_port' is given with different values",
            ),
            (
                EINVAL,
                "nr_poll_queues=99",
                "option 'nr_poll_queues' must be ",
            ),
            (
                ENOMEM,
                &more_paths,
                "option 'path' is given more than 6 times",
            ),
            (EINVAL, &too_long, "the line has 4096 bytes or more"),
            (
                EPROTONOSUPPORT,
                "path=10.1.1.1",
                "option 'path' has a bad address: 10.1.1.1 ",
            ),
            (
                EINVAL,
                "path=ip:fd00::1%3",
                "option 'path' has a bad address",
            ),
            (
                EINVAL,
                "path=ip:fe80::1%nothing",
                "option 'path' has a bad address",
            ),
            (EINVAL, "heartbeat_timeout_ms=1", "*'heartbeat_timeout_ms'"),
        ] {
            says(
                error,
                &format!("sessname=s {path} device_path=/dev/disk {more}"),
                cause,
            );
        }
        expect_logged("heartbeat_timeout_ms must be from 700 to ");
        for (line, cause) in [
            (
                format!("{path} device_path=/dev/disk"),
                "'sessname' is missing",
            ),
            (
                format!("sessname={long} {path} device_path=d"),
                "'sessname' must be at most 254",
            ),
            (
                format!("sessname=s {path} device_path={long}"),
                "'device_path' must be at most 254",
            ),
        ] {
            says(EINVAL, &line, &format!("option {cause}"));
        }
        says(
            ENXIO,
            "sessname=s device_path=/dev/disk",
            "new session s needs option 'path'",
        );
        assert!(find(SESSIONS).is_empty());
    });
}

#[test]
fn a_refusal_by_the_network_or_the_server_is_logged_with_its_cause() {
    case(|| {
        start();
        let new = |path| format!("sessname=new device_path=/dev/disk path={path}");
        says(
            ECONNRESET,
            &new(PATH[0]),
            "session new: the server does not listen",
        );
        for path in ["ip:10.1.9.1", "ip:fd00::1", "ip:fe80::1%3", "gid:fe80::1"] {
            says(ENETUNREACH, &new(path), "session new: this host has no ");
        }
        says(
            EADDRNOTAVAIL,
            &new("ip:10.2.0.9,ip:10.1.0.1"),
            "session new: this host has no ",
        );

        let disk = map("a", DEVICE, "dest_port=4321");
        let old = |rest| format!("sessname=a device_path={rest}");
        says(
            EEXIST,
            &old("/dev/disk"),
            "/dev/disk is already mapped on a",
        );
        says(
            EINVAL,
            &old("other nr_poll_queues=1"),
            "option 'nr_poll_queues' needs a session",
        );
        says(ENOENT, &old("/dev/other"), "*the server has no such device");
        expect_logged("rnbd_server: a: ip:10.2.0.1 cannot open /dev/other rw: ");
        says(
            EEXIST,
            &old("dev/disk access_mode=ro"),
            "*has the device open*another name",
        );
        expect_logged("rnbd_server: *cannot open dev/disk ro: *another name");
        says(EINVAL, &old("../x"), "*the server rejects the name");
        expect_logged("rnbd_server: *contains \"..\"");
        says(
            EPERM,
            &new("ip:10.1.0.1 dest_port=4321"),
            "*the server has another writer",
        );
        expect_logged("rnbd_server: new: *another session has it open for writing");
        disk.trigger(0, "disconnect");
        says(ECONNABORTED, &old("/dev/other"), "*no path to the server");
    });
}
