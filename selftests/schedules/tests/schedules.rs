// SPDX-License-Identifier: GPL-2.0

//! The short form of the schedules.

use std::process::Command;

/// The rarest of the hard cases comes in about one schedule of 110.
const SCHEDULES: &str = "800";

fn run(arguments: [&str; 2]) -> String {
    let mut program = Command::new(env!("CARGO_BIN_EXE_rnbd-schedules"));
    let output = program.args(arguments).output().expect("a process");
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{complaint}");
    String::from_utf8(output.stdout).expect("text")
}

#[test]
fn schedules_pass_and_reach_the_hard_cases() {
    let tally = run(["0", SCHEDULES]);
    for what in [
        "a disk is mapped",
        "a disk is verified at the end",
        "a disk is stopped at the end",
        "a map takes a device from another writer",
        "a power cut loses acknowledged writes",
        "a power cut leaves writes only in their copies",
        "an unmap is refused for its copies",
        "a loss of writes is accepted",
        "a packet arrives after its sender has failed",
        "an adapter runs out of retries",
        "machines with bounce buffers",
        "a send queue is full",
        "a receiver is not ready",
        "a poll finds completions",
        "a device has no tag left",
        "a healthy disk works beside a stuck one",
        "a disk has timed out",
        "an allocation fails",
        "a range is discarded or zeroed",
        "admin: a disk grows",
        "a device grows, and nobody tells its clients",
        "a client is a named host",
        "admin: a key is replaced",
        "admin: a mode is changed",
        "faults: a wrong key is refused",
        "faults: an adapter is removed",
        "admin: a right is taken away",
        "faults: the server is reloaded",
        "schedules with all extensions",
        "schedules with no extension",
    ] {
        assert!(tally.contains(what), "never: {what}\n{tally}");
    }
    for driver in rdma::fabric::usable_drivers() {
        let what = format!("machines with {driver}");
        assert!(tally.contains(&what), "never: {what}\n{tally}");
    }
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    let trace = run(["--trace", "1"]);
    assert!(trace == run(["--trace", "1"]), "a replay differs");
    assert!(trace != run(["--trace", "2"]), "two seeds are alike");
    // Both end with their tally.
    assert!(trace.ends_with(&run(["--one", "1"])), "tracing changes it");
}
