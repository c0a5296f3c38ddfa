// SPDX-License-Identifier: GPL-2.0

//! What is said of a disk that cannot do its I/O, and of the server's claims.

use std::{fs, time::UNIX_EPOCH};

use serde_json::{json, Value};

use crate::tree::{Tree, SERVER};

const CLAIMS: &str = r"00aa attached dm-0 no rw ip:192.0.2.9 e\x1b\n\x20 vm1
00bb unheld - yes rw ip:192.0.2.7,ip:192.0.2.8 two /vm2
00cc away dm-2 yes rw ip:192.0.2.6 three vm2";

const CAUSES: [(&str, &str, &str); 18] = [
    ("stalled", "running", "`rnbdctl doctor` on the server"),
    ("stalled", "waiting", "`rnbdctl doctor` on the server"),
    ("timed-out", "stopped", "rnbdctl remap /dev/rnbd0"),
    ("no-path", "waiting", "rnbdctl recover /dev/rnbd0"),
    ("server-starting", "waiting", "rnbdctl apply"),
    ("device-gone", "failing", "the same device"),
    ("device-busy", "waiting", "what uses the device"),
    ("record-unwritable", "waiting", "rnbdctl doctor"),
    ("refused", "failing", "dmesg"),
    ("not-allowed", "failing", "rnbdctl allow"),
    ("read-only", "running", "rnbdctl allow"),
    ("closed-by-server", "failing", "if nobody else has written"),
    ("lost-writes", "stopped", "check its filesystem"),
    ("another-writer", "stopped", "rnbdctl unmap /dev/rnbd0"),
    ("local-writer", "stopped", "rnbdctl unmap /dev/rnbd0"),
    ("no-record", "stopped", "rnbdctl unmap /dev/rnbd0"),
    ("another-device", "stopped", "the right device"),
    ("unknown-device", "stopped", "the right device"),
];

impl Tree {
    /// A host on which `doctor` finds nothing.
    fn healthy() -> Self {
        let tree = Self::new();
        let down = "class/rtrs-client/one/paths/ip:198.51.100.1@ip:198.51.100.2";
        fs::remove_dir_all(tree.0.join(down)).unwrap();
        tree.set_server("rules", "");
        tree.put("rnbd.toml", "[server]");
        tree
    }

    fn ail(&self, cause: &str, io: &str) {
        let state = if io == "running" { "open" } else { "closed" };
        let files = [
            format!("state={state}"),
            format!("io={io}"),
            format!("cause={cause}: so"),
        ];
        self.disk(&files.each_ref().map(String::as_str));
    }

    /// The findings that are not `ok`, each as one line.
    #[track_caller]
    fn findings(&self, status: i32) -> Vec<String> {
        let (text, _) = self.run("doctor --json -c rnbd.toml", status);
        let findings: Vec<Value> = serde_json::from_str(&text).unwrap();
        let line = |f: &Value| {
            ["status", "check", "detail", "fix"]
                .map(|k| f[k].as_str().unwrap())
                .join("|")
        };
        findings
            .iter()
            .filter(|f| f["status"] != "ok")
            .map(line)
            .collect()
    }

    /// `doctor` must have one finding, which begins with `start` and has `words`.
    #[track_caller]
    fn finds(&self, start: &str, words: &str) {
        let findings = self.findings(start.starts_with("fail").into());
        assert!(
            matches!(&findings[..], [one] if one.starts_with(start) && one.contains(words)),
            "{findings:#?}"
        );
    }

    #[track_caller]
    fn has_metrics(&self, lines: &[&str]) {
        let text = self.ok("metrics").replace(r#"device="/vg/vm1","#, "");
        for line in lines {
            assert!(text.lines().any(|own| own == *line), "{line}\n{text}");
        }
    }
}

#[test]
fn every_cause_shows_everywhere_with_a_safe_next_step() {
    let tree = Tree::healthy();
    assert_eq!(tree.findings(0), [""; 0]);
    for (cause, io, words) in CAUSES {
        tree.ail(cause, io);
        let disk = &tree.json("list")["client"]["sessions"][0]["disks"][0];
        assert_eq!(
            [&disk["io"], &disk["cause"], &disk["reason"]],
            [io, cause, "so"]
        );
        let step = disk["next_step"].as_str().unwrap();
        assert!(step.contains(words) && !step.contains("force"), "{step}");
        assert!(io != "stopped" || step.starts_with("unmount"), "{step}");

        let condition = format!("{io} ({cause}): so");
        let failures = ["recover", "remap rnbd0"].map(|line| tree.run(line, 1).1);
        let reports = ["list", "top -n 1 -i 0.1"].map(|line| tree.ok(line));
        for text in reports.iter().chain(&failures).chain(&tree.findings(1)) {
            assert!(text.contains(&condition) && text.contains(step), "{text}");
        }
        tree.has_metrics(&[
            &format!(r#"rnbd_disk_io{{session="one",state="{io}"}} 1"#),
            &format!(r#"rnbd_disk_cause{{cause="{cause}",session="one"}} 1"#),
        ]);
    }
    assert!(!tree.get("block/rnbd0/rnbd/remap_device").contains("force"));
}

#[test]
fn failures_and_losses_are_counted() {
    let tree = Tree::healthy();
    tree.disk(&["failed_requests=1 2 3", "losses=4"]);
    let disk = &tree.json("list")["client"]["sessions"][0]["disks"][0];
    let counts = json!({"reads": 1, "writes": 2, "others": 3});
    assert_eq!(
        (&disk["failed_requests"], &disk["losses"]),
        (&counts, &json!(4))
    );
    let words = "failed reads 1, writes 2, others 3; losses 4";
    assert!(tree.ok("list").contains(words));
    tree.finds("warn|disk", words);
    tree.has_metrics(&[
        r#"rnbd_disk_failed_requests_total{op="write",session="one"} 2"#,
        r#"rnbd_disk_losses_total{session="one"} 4"#,
        r#"rnbd_disk_io{session="one",state="stopped"} 0"#,
    ]);
}

#[test]
fn nothing_is_forced_beneath_an_array() {
    let tree = Tree::healthy();
    tree.ail("lost-writes", "stopped");
    tree.disk(&["lost_writes=1"]);
    let holder = tree.0.join("block/rnbd0/holders/md0");
    fs::create_dir_all(&holder).unwrap();
    tree.fails("remap rnbd0 --force", 1, "held by md0");
    assert_eq!(tree.get("block/rnbd0/rnbd/remap_device"), "");
    tree.fails("recover rnbd0 --accept-lost-writes", 1, "held by md0");
    assert_eq!(tree.get("block/rnbd0/rnbd/lost_writes"), "1");

    fs::remove_dir(holder).unwrap();
    tree.fails("remap rnbd0 --force", 1, "acknowledged may be missing");
    assert!(tree.get("block/rnbd0/rnbd/remap_device").ends_with("force"));
}

#[test]
fn writes_that_cost_more_or_are_at_risk_are_named() {
    let tree = Tree::healthy();
    tree.disk(&["copied_bytes=8192", "replays=2"]);
    tree.has_metrics(&[
        r#"rnbd_disk_writes{session="one",state="copied"} 1"#,
        r#"rnbd_disk_copied_bytes{session="one"} 8192"#,
        r#"rnbd_disk_replays_total{session="one"} 2"#,
    ]);
    tree.disk(&["writes=through shared"]);
    assert_eq!(tree.findings(0), [""; 0]);
    tree.disk(&["writes=through no-record"]);
    tree.finds(
        "warn|writes",
        "most of their speed, because its server keeps no record",
    );
    tree.finds("warn|writes", "protect_writes = false");
    tree.disk(&["writes=unprotected"]);
    tree.finds("warn|writes", "can lose some");

    tree.disk(&["writes=copied"]);
    tree.ail("replaying", "waiting");
    tree.finds("fail|disk", "goes on by itself");
    tree.ail("another-device", "stopped");
    tree.finds("fail|disk", "the only copy of some writes");
}

#[test]
fn a_stalled_disk_shows_its_oldest_request() {
    let tree = Tree::healthy();
    tree.has_metrics(&[r#"rnbd_disk_stalled_seconds{session="one"} 0"#]);
    tree.ail("stalled", "running");
    tree.disk(&["stalled_ms=7250"]);
    let words = "running (stalled): so; its oldest request is 7 s old";
    assert!(tree.ok("list").contains(words));
    tree.finds("fail|disk", words);
    assert_eq!(
        tree.json("list")["client"]["sessions"][0]["disks"][0]["stalled_ms"],
        7250
    );
    tree.has_metrics(&[r#"rnbd_disk_stalled_seconds{session="one"} 7.25"#]);

    // A reopen would wait for the device, and keep the other disks waiting.
    tree.ail("stalled", "waiting");
    tree.fails("recover", 1, "waiting (stalled)");
    assert_eq!(tree.get("block/rnbd0/rnbd/remap_device"), "");
}

#[test]
fn a_stalled_export_shows_also_after_its_session_has_ended() {
    let tree = Tree::healthy();
    let dir = format!("{SERVER}/devices/dm-7/sessions/gone");
    fs::create_dir_all(tree.0.join(&dir)).unwrap();
    tree.put(&format!("{dir}/mapping_path"), "vm7\n");
    tree.put(&format!("{dir}/access_mode"), "rw\n");
    let export = || tree.json("list")["server"]["sessions"][2]["exports"][0].clone();
    assert_eq!(export()["device"], "vm7");
    assert_eq!(export()["stalled_ms"], Value::Null);
    assert_eq!(tree.findings(0), [""; 0]);

    tree.put(&format!("{dir}/stalled_ms"), "61500\n");
    let (export, words) = (export(), "stalled: its oldest request is 61 s old");
    assert_eq!(export["stalled_ms"], 61500);
    let (list, step) = (tree.ok("list"), export["next_step"].as_str().unwrap());
    assert!(list.contains(words) && list.contains(step), "{list}");
    tree.finds(&format!("fail|export|dm-7 (vm7@gone) is {words}"), step);
    tree.has_metrics(&[
        r#"rnbd_export_stalled_seconds{backing="dm-7",device="vm7",session="gone"} 61.5"#,
    ]);
}

#[test]
fn only_a_remap_of_an_unused_disk_ends_a_timeout() {
    let tree = Tree::healthy();
    tree.ail("timed-out", "stopped");
    for line in ["recover", "recover rnbd0 --accept-lost-writes"] {
        tree.fails(line, 1, "rnbdctl remap /dev/rnbd0");
    }
    let holder = tree.0.join("block/rnbd0/holders/md0");
    fs::create_dir_all(&holder).unwrap();
    tree.fails("remap rnbd0", 1, "held by md0");
    assert_eq!(tree.get("block/rnbd0/rnbd/remap_device"), "");

    fs::remove_dir(holder).unwrap();
    tree.run("remap rnbd0", 1);
    assert_eq!(tree.get("block/rnbd0/rnbd/remap_device"), "1");
}

#[test]
fn doctor_says_why_an_adapter_cannot_be_used() {
    let keys = Some("its driver cannot take a memory key back");
    for (kind, driver, reason) in [
        ("1: CA", "mlx5_core", None),
        ("4: RNIC", "ice", Some("it is iWARP")),
        ("1: CA", "hns3", keys),
        ("1: CA", "hfi1", keys),
    ] {
        let (tree, device) = (Tree::healthy(), "class/infiniband/other");
        for dir in ["device", "ports/1"] {
            fs::create_dir_all(tree.0.join(device).join(dir)).unwrap();
        }
        tree.put(&format!("{device}/node_type"), kind);
        tree.put(&format!("{device}/ports/1/state"), "4: ACTIVE");
        let link = tree.0.join(device).join("device/driver");
        std::os::unix::fs::symlink(format!("../drivers/{driver}"), link).unwrap();
        let Some(reason) = reason else {
            assert_eq!(tree.findings(0), [""; 0]);
            continue;
        };
        tree.finds("warn|adapter|other/1 cannot be used", reason);
        fs::remove_dir_all(tree.0.join("class/infiniband/rxe0")).unwrap();
        tree.finds("fail|adapter|other/1 cannot be used", reason);
    }
}

#[test]
fn doctor_suggests_the_mtu_for_a_path_that_passes_no_data() {
    let path = "class/rtrs-client/one/paths/ip:192.0.2.1@ip:192.0.2.2";
    let port = "class/infiniband/rxe0/ports/1";
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
    for why in [
        "it passes heartbeats but no data; compare the MTU of both ends and of what is between",
        "transport retry counter exceeded",
    ] {
        let tree = Tree::healthy();
        let set = |file: &str, content: &str| tree.put(&format!("{path}/{file}"), content);
        set("state", "disconnected");
        set("last_error", why);
        tree.finds("fail|path", "|compare the MTU");

        for dir in [
            &format!("{port}/gids"),
            &format!("{port}/gid_attrs/ndevs"),
            "class/net/eth0.5",
        ] {
            fs::create_dir_all(tree.0.join(dir)).unwrap();
        }
        for (index, gid, netdev) in [(0, "fe80::1", "eth0"), (3, "::ffff:c000:0201", "eth0.5")] {
            tree.put(&format!("{port}/gids/{index}"), gid);
            tree.put(&format!("{port}/gid_attrs/ndevs/{index}"), netdev);
        }
        tree.put("class/net/eth0.5/mtu", "9000\n");
        tree.finds("fail|path", "eth0.5 has 9000");

        // Such a path connects again and again.
        set("state", "connected");
        set(
            "events",
            &format!("{}.250 lost: {why}\n{now}.000 connected\n", now - 5),
        );
        tree.finds("warn|path", "eth0.5 has 9000");
        set("events", &format!("{}.250 lost: {why}\n", now - 3600));
        assert_eq!(tree.findings(0), [""; 0]);
    }
}

#[test]
fn apply_reports_a_stopped_disk_and_leaves_it_so() {
    let tree = Tree::healthy();
    tree.ail("another-writer", "stopped");
    let session = "name = 'one'\npaths = ['192.0.2.2']\ndisk = [{ device = 'vg/vm1' }]";
    tree.put("rnbd.toml", format!("[[session]]\n{session}"));
    tree.fails("apply --force -c rnbd.toml", 1, "stopped (another-writer)");
    assert_eq!(tree.get("block/rnbd0/rnbd/remap_device"), "");
    assert_eq!(tree.get("block/rnbd0/rnbd/unmap_device"), "");
}

#[test]
fn doctor_names_what_does_not_protect_a_disk() {
    let path = "class/rtrs-client/one/paths/ip:192.0.2.1@ip:192.0.2.2";
    let tree = Tree::healthy();
    tree.disk(&["protection=identity"]);
    tree.finds("warn|record", "the server of one keeps no record");
    tree.disk(&["protection=record"]);
    tree.finds("warn|identity", "/dev/rnbd0");
    tree.disk(&["protection=record identity"]);
    tree.put(&format!("{path}/state"), "disconnected");
    tree.put(&format!("{path}/last_error"), "its allow-list has no rule");
    tree.finds("fail|path", "`rnbdctl allow` it");

    let claims: Vec<_> = CLAIMS.lines().collect();
    for (file, content, start, words) in [
        ("record", "none", "warn|record", "/etc/rnbd/claims"),
        ("record", "damaged", "fail|record", "release --damaged"),
        ("record", "unwritable", "fail|record", "free space"),
        ("access_control", "pending", "fail|access", "rnbdctl apply"),
        ("access_control", "off", "fail|access", "anybody"),
        ("rules", "* vm9 rw", "warn|access", "differ in 1"),
        ("claims", claims[0], "warn|identity", r"vm1@e\x1b\x0a\x20"),
        ("claims", claims[1], "fail|claim", "rnbdctl release 00bb"),
        ("claims", claims[2], "warn|claim", "vm2@three is away"),
    ] {
        let tree = Tree::healthy();
        tree.set_server(file, content);
        tree.finds(start, words);
    }
}

#[test]
fn the_c_modules_show_what_they_have() {
    let tree = Tree::healthy();
    for file in [
        "io",
        "cause",
        "failed_requests",
        "losses",
        "protection",
        "io_timeout",
        "stalled_ms",
    ] {
        fs::remove_file(tree.0.join("block/rnbd0/rnbd").join(file)).unwrap();
    }
    for file in ["claims", "record", "release", "access_control"] {
        fs::remove_file(tree.0.join("class/rnbd-server/ctl").join(file)).unwrap();
    }
    fs::remove_dir_all(tree.0.join("module")).unwrap();
    tree.disk(&["state=closed"]);
    let ends = tree.json("list");
    assert_eq!(ends["client"]["sessions"][0]["disks"][0]["io"], Value::Null);
    assert_eq!(ends["server"]["claims"], Value::Null);
    assert!(!tree.ok("metrics").contains("rnbd_disk_stalled"));
    let findings = tree.findings(1);
    assert!(findings[0].contains("is closed|if nobody else has written"));
    assert!(findings[1].starts_with("fail|access|the C server ignores the file's rules"));
    assert!(findings[2].starts_with("warn|record"));
    tree.fails("remap -f rnbd0", 1, "has no --force");
    tree.fails("release vm1", 1, "keeps no record");
}

#[test]
fn claims_are_listed_and_released_by_any_name() {
    let tree = Tree::healthy();
    tree.set_server("claims", CLAIMS);
    let rows = r"
|- claim dm-0  vm1@e\x1b\x0a\x20  rw  attached  ip:192.0.2.9
|- claim -     /vm2@two           rw  unheld    ip:192.0.2.7,ip:192.0.2.8
`- claim dm-2  vm2@three          rw  away      ip:192.0.2.6
";
    assert!(tree.ok("list").ends_with(rows), "{}", tree.ok("list"));
    assert_eq!(
        tree.json("list")["server"]["claims"][1]["backing"],
        Value::Null
    );
    tree.has_metrics(&[
        r#"rnbd_server_record{state="kept"} 1"#,
        r#"rnbd_claim_info{addresses="ip:192.0.2.6",backing="dm-2",device="vm2",key="00cc",mode="rw",session="three",state="away"} 1"#,
    ]);

    tree.fails(
        "release vm2",
        1,
        "ambiguous: 00bb of /vm2@two, 00cc of vm2@three",
    );
    tree.fails("release vm3", 1, "no client has a claim");
    assert_eq!(
        tree.ok("release dm-2"),
        "release dm-2, which stops vm2@three\n"
    );
    for name in ["vm1", "00bb", "--damaged"] {
        tree.ok(&format!("release {name}"));
    }
    assert_eq!(tree.server("release"), "00cc\n00aa\n00bb\ndamaged");
}

#[test]
fn a_rule_for_every_device_of_the_host_is_pointed_out() {
    let tree = Tree::serving(&[]);
    assert_eq!(tree.run("allow * * ro -c rnbd.toml", 0).1, "");
    tree.put("module/rnbd_server/parameters/dev_search_path", "/");
    tree.fails("allow * * ro -c rnbd.toml", 0, "the root disk too");
    tree.loaded();
    let (findings, _) = tree.run("doctor -c rnbd.toml", 1);
    assert!(findings.contains("'* * ro' reaches every"), "{findings}");
}
