// SPDX-License-Identifier: GPL-2.0

//! What a request does to the device.

use crate::lab::*;

#[test]
fn data_reaches_the_medium_and_comes_back() {
    cases(
        &[(true, true), (true, false), (false, true), (false, false)],
        |(extensions, keys)| {
            rtrs_server::params::extensions.set(extensions);
            rtrs_server::params::always_invalidate.set(keys);
            let device = cached_device("disk");
            server::load();
            let disk = map("a", DEVICE, "");
            let most = disk.open(false).unwrap().max_sectors();
            // By mailbox, and by chunk.
            for (start, sectors) in [(3, 1), (8, 8), (21, 17), (500, most)] {
                let data: Vec<_> = (0..sectors * SECTOR)
                    .map(|_| sched::below(256) as u8)
                    .collect();
                let durable =
                    || Vec::from_iter((start..start + sectors).map(|n| device.durable(n))).concat();
                disk.run(Job::write(start as u64, data.clone(), false))
                    .unwrap();
                assert!(disk.run(Job::read(start as u64, sectors)).unwrap() == data);
                assert!(durable() != data);
                disk.flush().unwrap();
                assert!(durable() == data);
            }
            disk.unmap();
            assert!(disk.open(false).is_err());
        },
    );
}

/// Replies are copied or gathered by their size, and large reads have private buffers or not.
#[test]
fn a_burst_of_reads_returns_each_its_own_data_on_any_adapter() {
    // Gather entries, and entries of a queue.
    let adapters = [(32, 4096), (4, 4096), (3, 19), (1, 4096)];
    cases(&adapters, |(segments, entries)| {
        rdma::params::max_send_segments.set(segments);
        rdma::params::max_queue_entries.set(entries);
        rdma::params::bounce.set(true);
        device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        let data = Vec::from_iter((0..200 * SECTOR).map(|_| sched::below(256) as u8));
        for (n, part) in data.chunks(8 * SECTOR).enumerate() {
            let job = Job::write(8 * n as u64, part.to_vec(), false);
            disk.run(job).unwrap();
        }
        for sizes in [&[8][..], &[1, 2, 8, 16], &[8, 17, 24]] {
            let read = |n| Job::read(n, sched::pick(sizes));
            let mut jobs = Vec::from_iter((0..150).map(read));
            let user = disk.open(false).unwrap();
            user.run(&mut jobs, false, |_, _, result| result.unwrap());
            for (n, job) in jobs.iter().enumerate() {
                assert!(data[n * SECTOR..].starts_with(&job.data), "read {n}");
            }
        }
    });
}

#[test]
fn a_discard_or_a_write_of_zeroes_covers_just_its_range() {
    cases(&[true, false], |discards| {
        let operation = if discards {
            Operation::Discard
        } else {
            Operation::WriteZeroes
        };
        device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        disk.run(Job::write(0, vec![7; 32 * SECTOR], false))
            .unwrap();
        disk.run(Job::without_data(operation, 8, 16)).unwrap();
        let mut wanted = vec![7; 32 * SECTOR];
        wanted[8 * SECTOR..24 * SECTOR].fill(0);
        assert!(disk.run(Job::read(0, 32)).unwrap() == wanted);
    });
}

#[test]
fn an_error_of_the_device_reaches_the_program() {
    case(|| {
        device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        let erase = Job::without_data(Operation::SecureErase, 8, 8);
        assert_eq!(disk.run(erase), Err(EOPNOTSUPP));
        assert_eq!(disk.show("failed_requests"), "0 0 1");
    });
}

#[test]
fn a_failed_flush_stops_a_disk_that_has_cached_writes() {
    case(|| {
        let device = cached_device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        let _holder = disk.open(false).unwrap();
        disk.stamp_cached("cached").unwrap();
        device.fail_flushes(1);
        assert_eq!(disk.flush(), Err(EIO));
        assert_eq!(disk.flush(), Err(EIO));
        assert_eq!(disk.standing(), "closed stopped lost-writes");
    });
}

#[test]
fn a_device_that_gains_a_cache_in_an_outage_is_written_through() {
    case(|| {
        let device = device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        disk.leave();
        device.write_cache.set(true);
        disk.come_back();
        disk.stamp_cached("durable").unwrap();
        device.lose_cache(|| false);
        assert_eq!(stamp_on(device), "durable");
    });
}
