// SPDX-License-Identifier: GPL-2.0

//! What `selftest` decides from a server's answer. Its I/O is in selftests/guest/selftest.

use std::fs;

use serde_json::{json, Value};

use crate::{tree::Tree, MAP_DEVICE};

const CLIENT: &str = "class/rnbd-client/ctl";

fn session() -> String {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let host = (host.trim()).replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    format!("rnbdctl-probe-{host}-selftest")
}

fn answering(lines: &str) -> Tree {
    let tree = Tree::new();
    tree.put(&format!("{CLIENT}/discover"), "");
    tree.put(
        &format!("{CLIENT}/features"),
        "takeover io_timeout key shared",
    );
    let answer = format!("session {}\n{lines}\n", session());
    tree.put(&format!("{CLIENT}/discovered"), answer);
    tree
}

#[test]
fn a_device_that_may_be_anothers_is_not_even_mapped() {
    for (answer, words) in [
        ("", "no such device"),
        ("device scratch 8192 ro 0", "only read"),
        ("device scratch 8192 rw 0\nopen 1", "another session"),
        ("device scratch 8192 rw 1", "has a writer"),
        (
            "device scratch 8192 rw 1\nholder a\\x1b.hv1 ip:192.0.2.9 rw",
            r"held by session a\x1b of host hv1",
        ),
    ] {
        let tree = answering(answer);
        let (report, _) = tree.run("selftest 192.0.2.2", 1);
        assert!(report.contains(words), "{report}");
        assert_eq!(tree.get(MAP_DEVICE), "");
    }
}

#[test]
fn the_first_map_only_reads_even_after_a_run_that_has_left_its_claim() {
    let tree = answering(&format!(
        "device scratch 8192 rw 1\nholder {} ip:192.0.2.1 rw",
        session()
    ));
    tree.run("selftest 192.0.2.2", 1);
    let line = tree.get(MAP_DEVICE);
    assert!(
        line.contains("access_mode=ro") && line.contains("takeover=no"),
        "{line}"
    );
}

#[test]
fn a_failure_is_reported_with_the_adapter_and_without_the_key() {
    let (tree, secret) = (answering(""), "5ec2e7".repeat(10) + "0000");
    tree.put("key", format!("rtrs-key-1:hv1:{secret}"));
    tree.put("class/infiniband/rxe0/fw_ver", "16.35\x1b\n");
    tree.put("class/infiniband/rxe0/node_desc", "rxe\n");
    let (text, error) = tree.run("selftest 192.0.2.2 --key key --json", 1);
    assert!(tree.get(&format!("{CLIENT}/discover")).contains(&secret));
    assert!(!(text.clone() + &error).contains("5ec2e7"));
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(report["passed"], false);
    assert_eq!(report["adapters"][0]["driver"], "rxe");
    assert_eq!(report["adapters"][0]["firmware"], r"16.35\x1b");
    let module = json!({ "name": "rnbd_client", "version": "0.1-rust", "build_id": null });
    assert_eq!(report["modules"][1], module);
}
