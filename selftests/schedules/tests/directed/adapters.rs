// SPDX-License-Identifier: GPL-2.0

//! What differs between the drivers of adapters.

use crate::lab::*;
use rdma::fabric::{install_adapters, set_patience, usable_drivers};

const IWARP: &str = "it is iWARP, which lacks immediate data";
const KEYS: &str = "its driver cannot take a memory key back from a peer";

fn install(client: &str, server: &str, bounces: bool) {
    install_adapters(link(0).from.machine, client, bounces);
    install_adapters(link(0).to.machine, server, bounces);
}

/// Requests begin and end within pages, which bounce buffers turn into gaps.
#[test]
fn data_comes_back_on_every_driver_with_and_without_bounce_buffers() {
    let both = |driver| [(driver, false), (driver, true)];
    let variants = Vec::from_iter(usable_drivers().into_iter().flat_map(both));
    cases(&variants, |(driver, bounces)| {
        install(driver, driver, bounces);
        // More than a bounce buffer takes.
        rtrs_server::params::max_chunk_size.set(512 << 10);
        device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        let most = disk.open(false).unwrap().max_sectors();
        assert_eq!(most * SECTOR / 1024, if bounces { 252 } else { 508 });
        for sectors in [1, 8, 17, 18, 23, 24, 31, 64, most] {
            let data = Vec::from_iter((0..sectors * SECTOR).map(|_| sched::below(256) as u8));
            disk.run(Job::write(0, data.clone(), false)).unwrap();
            assert!(disk.run(Job::read(0, sectors)).unwrap() == data);
        }
        assert_eq!(disk.path(0, "last_error"), "none");
    });
}

#[test]
fn an_adapter_that_cannot_work_is_refused_at_either_end() {
    let variants = [
        ("siw", EMEDIUMTYPE, IWARP),
        ("qedr over iWARP", EMEDIUMTYPE, IWARP),
        ("hns", ENOPROTOOPT, KEYS),
        ("hfi1", ENOPROTOOPT, KEYS),
    ];
    cases(&variants, |(driver, errno, reason)| {
        device("disk");
        server::load();
        let own = format!("this host's RDMA adapter cannot be used: {reason}");

        install(driver, "mlx5", false);
        assert_eq!(try_map("a", DEVICE, ""), Err(errno));
        expect_logged(&format!("could not connect: {own}"));
        assert!(!logged("rtrs_server: "));

        install("mlx5", driver, false);
        assert_eq!(try_map("a", DEVICE, ""), Err(errno));
        expect_logged(&format!("rtrs_server: refused {}: {own}", ADDRESS[0]));
        expect_logged(&format!(
            "could not connect: the server's RDMA adapter cannot be used: {reason}"
        ));
    });
}

/// Eight ACK timeouts of RoCE take 4.3 s, and the heartbeat allows 9 s.
#[test]
fn a_silence_that_outlasts_the_retries_costs_a_path_and_no_request() {
    let gives_up = "the connection failed: transport retry counter exceeded";
    cases(&[("rxe", "none"), ("mlx5", gives_up)], |(driver, error)| {
        install(driver, driver, false);
        set_patience(4300 * MS, 0);
        let device = device("disk");
        server::load();
        let disk = map("a", DEVICE, "");
        let load = Load::start(disk, device);
        link(0).cut(6 * SECOND);
        link(0).back().cut(6 * SECOND);
        sleep(6 * SECOND);
        load.flows();
        load.stop();
        assert!(disk.path(0, "events").contains("disconnected") == (error != "none"));
        assert!(error == "none" || disk.path(0, "events").contains(error));
    });
}
