// SPDX-License-Identifier: GPL-2.0

//! The server's limits: each refuses with its own errno, is named in both ends' logs, spares what
//! is connected, and lets a client in once there is room.

use crate::lab::*;
use rtrs_server::params;

fn start() {
    params::sess_queue_depth.set(64);
    device("disk");
    device("slow").delay.set(100 * MS);
    server::load();
}

/// Its I/O fails when the server closes its path.
fn map_one(session: &str, device: &str) -> Result<Disk> {
    try_map(session, device, "access_mode=ro no_path_timeout=0")
}

#[track_caller]
fn refused<T>(parameter: &str, error: Error, attempt: impl FnOnce() -> Result<T>) {
    forget_log();
    let start = now();
    assert_eq!(attempt().err(), Some(error));
    assert!(now() - start < 10 * SECOND);
    expect_logged(&format!("_server: *the server has reached {parameter}"));
    expect_logged(&format!("_client: * has reached {parameter}"));
}

/// A path that reconnects at the limit takes its own place.
fn reconnects(disk: Disk) {
    disk.trigger(0, "reconnect");
    wait_for(10, || disk.read_stamp().is_ok());
}

fn end_session(disk: Disk) {
    disk.unmap();
    server::await_end(disk.session);
}

#[test]
fn max_sessions() {
    case(|| {
        start();
        params::max_sessions.set(2);
        let [first, second] = ["a1", "a2"].map(|name| map_one(name, DEVICE).unwrap());
        refused("max_sessions", EDQUOT, || map_one("a3", DEVICE));
        first.set("add_path", PATH[1]);
        reconnects(first);
        end_session(second);
        map_one("a3", DEVICE).unwrap();
    });
}

#[test]
fn max_paths_and_max_connections() {
    cases(
        &[("max_paths", EUSERS), ("max_connections", EMLINK)],
        |(name, error)| {
            start();
            match name {
                "max_paths" => params::max_paths.set(2),
                _ => params::max_connections.set(2 * (sched::cpus() + 1)),
            }
            let [first, second] = ["a1", "a2"].map(|name| map_one(name, DEVICE).unwrap());
            refused(name, error, || {
                write(&first.session_file("add_path"), PATH[1])
            });
            refused(name, error, || map_one("a3", DEVICE));
            reconnects(first);
            end_session(second);
            first.set("add_path", PATH[1]);
        },
    );
}

/// A path of this depth starts with 3.5 to 5 MiB, by the number of CPUs.
#[test]
fn max_memory_mb_refuses_a_path() {
    case(|| {
        start();
        params::max_memory_mb.set(12 + sched::cpus());
        let [_, second] = ["a1", "a2"].map(|name| map_one(name, DEVICE).unwrap());
        refused("max_memory_mb", ENOBUFS, || map_one("a3", DEVICE));
        end_session(second);
        map_one("a3", DEVICE).unwrap();
    });
}

#[test]
fn max_devices() {
    case(|| {
        start();
        rnbd_server::params::max_devices.set(2);
        let [first, second] = ["a1", "a2"].map(|name| map_one(name, DEVICE).unwrap());
        refused("max_devices", ENFILE, || map_one("a1", "/dev/slow"));
        first.read_stamp().unwrap();
        // The id stays the client's until it closes it.
        server::force_close("disk", "a2");
        refused("max_devices", ENFILE, || map_one("a1", "/dev/slow"));
        end_session(second);
        map_one("a1", "/dev/slow").unwrap();
    });
}

#[test]
fn a_module_does_not_load_with_a_bad_parameter() {
    case(|| {
        for (depth, chunk) in [(32, 4096), (32, 100_000), (0, 1 << 17), (1 << 16, 1 << 17)] {
            params::sess_queue_depth.set(depth);
            params::max_chunk_size.set(chunk);
            assert_eq!(server::load_bare(), Err(EINVAL), "{depth} of {chunk}");
        }
        params::sess_queue_depth.set(32);
        rnbd_server::params::claims_file.set(b"claims");
        assert_eq!(server::load_bare(), Err(EINVAL));

        unload_client();
        rtrs_client::params::reserve_mb.set(2048);
        assert_eq!(rtrs_client::load().err(), Some(EINVAL));
        expect_logged("reserve_mb may be at most a quarter");
    });
}

#[test]
fn a_session_that_has_ended_leaves_nothing_on_the_server() {
    case(|| {
        device("disk");
        server::load();
        let objects_after = |session: &str| {
            map(session, DEVICE, "").unmap();
            server::await_end(session);
            sleep(SECOND);
            server::on(|| kernel::sync::live_objects(sched::host()).len())
        };
        assert_eq!(objects_after("a1"), objects_after("a2"));
    });
}
