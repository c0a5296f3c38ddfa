// SPDX-License-Identifier: GPL-2.0

//! What one client takes of a server is not missed by another, and a shortage only slows.

use crate::lab::*;
use kernel::alloc::fail_pages;
use rdma::fabric::mapped_bytes;
use rtrs_server::params;

const MIB: u64 = 1 << 20;

/// The default queue depth, and a device that is slow enough to fill it.
fn start() -> &'static Storage {
    params::sess_queue_depth.set(512);
    let slow = device_with("disk", |model| model.tags = 512);
    slow.delay.set(20 * MS);
    server::load();
    slow
}

fn burst(disk: Disk) -> Background<usize> {
    flood(disk, 512, || Job::read(0, 24))
}

#[test]
fn a_greedy_client_leaves_room_for_another() {
    let limits = [
        ("max_sessions", EDQUOT),
        ("max_paths", EUSERS),
        ("max_connections", EMLINK),
        ("max_memory_mb", ENOBUFS),
        ("max_devices", ENFILE),
    ];
    cases(&limits, |(limit, error)| {
        device("disk");
        server::load();
        match limit {
            "max_sessions" => params::max_sessions.set(16),
            "max_paths" => params::max_paths.set(16),
            "max_connections" => params::max_connections.set(16 * (sched::cpus() + 1)),
            "max_memory_mb" => params::max_memory_mb.set(112),
            _ => rnbd_server::params::max_devices.set(16),
        }
        let attempt = |host: char, n| try_map(&format!("{host}{n}"), DEVICE, "access_mode=ro");
        let greedy = Vec::from_iter((0..).map_while(|n| attempt('a', n).ok()));
        assert_eq!(attempt('a', 99).err(), Some(error));
        assert!(greedy.len() >= 14);
        attempt('b', 0).unwrap().read_stamp().unwrap();
        greedy[0].trigger(0, "reconnect");
        greedy[0].read_stamp().unwrap();
        // What it had is still its share after an outage.
        greedy.iter().for_each(|disk| disk.leave());
        greedy.iter().for_each(|disk| disk.come_back());
        for disk in greedy {
            disk.read_stamp().unwrap();
        }
    });
}

#[test]
fn twenty_bursts_are_served_by_a_small_server_and_their_memory_returns() {
    case(|| {
        start();
        params::max_memory_mb.set(460);
        let session = |n| map(&format!("a{n}"), DEVICE, "access_mode=ro no_path_timeout=0");
        let disks = Vec::from_iter((0..20).map(session));
        let idle = mapped_bytes();
        disks
            .iter()
            .for_each(|disk| assert_eq!(burst(*disk).wait(), 0));
        expect_logged("path * waits for memory: max_memory_mb");
        assert!(mapped_bytes() > idle + 64 * MIB);
        // Growth has left room for a newcomer.
        map("b", DEVICE, "access_mode=ro").unmap();

        wait_for(35, || mapped_bytes() == idle);
        assert_eq!(burst(disks[19]).wait(), 0);
        assert!(mapped_bytes() > idle + 32 * MIB);
        disks
            .iter()
            .for_each(|disk| assert_eq!(disk.path(0, "last_error"), "none"));
    });
}

#[test]
fn a_path_that_cannot_grow_is_slower_and_stays() {
    case(|| {
        let (device, healthy) = (start(), device("other"));
        let [a, other] = [DEVICE, "/dev/other"].map(|name| map("a", name, "no_path_timeout=0"));
        fail_pages(0..usize::MAX);
        assert_eq!(burst(a).wait(), 0);
        expect_logged("a: path * waits for memory: Linux has none");
        // Even so, a stuck disk does not get every chunk.
        device.suspend(true);
        let stuck = burst(a);
        sleep(60 * SECOND);
        within(5 * SECOND, move || Load::start(other, healthy).stop());
        fail_pages(0..0);
        device.suspend(false);
        assert_eq!(stuck.wait(), 0);
        assert_eq!(a.path(0, "last_error"), "none");
    });
}

#[test]
fn chunks_need_no_contiguous_memory() {
    cases(
        &[(true, u32::MAX), (false, 19)],
        |(invalidates, entries)| {
            params::always_invalidate.set(invalidates);
            rdma::params::max_queue_entries.set(entries);
            rdma::params::bounce.set(true);
            // The mailboxes' rings are contiguous, and at this depth larger than a chunk.
            params::sess_queue_depth.set(64);
            device("disk");
            server::load();
            fail_pages(64 << 10..129 << 10);
            let a = map("a", DEVICE, "");
            let most = a.open(false).unwrap().max_sectors();
            // The lengths put the message and its header at and across the ends of pieces.
            for sectors in [17, 23, 24, 31, 32, 33, most] {
                let data = Vec::from_iter((0..sectors * SECTOR).map(|n| (n / 7 + sectors) as u8));
                a.run(Job::write(8, data.clone(), false)).unwrap();
                assert!(a.run(Job::read(8, sectors)).unwrap() == data, "{sectors}");
            }
        },
    );
}

#[test]
fn a_chunk_size_beyond_the_adapter_is_lowered_to_what_works() {
    case(|| {
        // Their regions have 512 pages, and bounce buffers would lower that.
        for end in [link(0).from, link(0).to] {
            rdma::fabric::install_adapters(end.machine, "rxe", false);
        }
        params::max_chunk_size.set(4 << 20);
        let device = device("disk");
        server::load();
        let a = map("a", DEVICE, "");
        assert_eq!(a.open(false).unwrap().max_sectors(), 1024);
        a.run(Job::write(0, vec![7; 1024 * SECTOR], false)).unwrap();
        assert_eq!(device.visible(1023)[511], 7);
    });
}
