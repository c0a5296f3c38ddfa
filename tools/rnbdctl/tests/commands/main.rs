// SPDX-License-Identifier: GPL-2.0

//! What rnbdctl prints and writes, given a tree of ordinary files. What depends on the kernel's
//! answers is in selftests/guest/rnbdctl, rules and set-up.

mod editing;
mod everyday;
mod health;
mod keys;
mod rules;
mod scale;
mod selftest;
mod serving;
mod tree;
mod upgrade;

use std::{
    fs,
    os::unix::net::UnixDatagram,
    process::{Command, Stdio},
    time::Duration,
};

use serde_json::{json, Value};

use tree::Tree;

const HOSTILE: &str = r#"e\x1b[2J"\x0a}\\\x20\xe2\x80\xae\xff"#;
const MAP_DEVICE: &str = "class/rnbd-client/ctl/map_device";

const SHIPPED: &str = include_str!("../../../rnbd.toml");

const CONFIG: &str = r#"[[session]]
name = "one"
paths = ["192.0.2.1@192.0.2.2", "203.0.113.2"]
policy = "round-robin"
heartbeat_timeout_ms = 35000

[[session.disk]]
device = "vg/vm1"
no_path_timeout = 120

[[session.disk]]
device = "base"
mode = "ro"

[[server.allow]]
client = "192.0.2.0/24"
device = "/vm2"
access = "rw"

[[server.allow]]
client = "*"
device = "base"
access = "ro"
"#;

const PLAN: &str = "\
would allow * base ro
would revoke * old
would add path ip:203.0.113.2 to one
would set no_path_timeout of vg/vm1@one to 120
would map base@one
would set mpath_policy of one to round-robin
";

#[test]
fn list_shows_a_tree() {
    let tree = Tree::new();
    let client = "\
client (rust)
`- session one  min-inflight
   |- disk /dev/rnbd0  /vg/vm1  1 GiB  rw  open
   |- path ip:192.0.2.1@ip:192.0.2.2        rxe0/1  connected
   `- path ip:198.51.100.1@ip:198.51.100.2  rxe0/1  disconnected  heartbeat timeout
";
    assert_eq!(tree.ok("list").split("server (").next(), Some(client));
    let session = &tree.json("list")["client"]["sessions"][0];
    assert_eq!(session["disks"][0]["size_bytes"], 1 << 30);
    assert_eq!(session["paths"][0]["failovers"], 4);
    assert_eq!(session["paths"][1]["failed_reconnects"], 6);
}

#[test]
fn a_peers_names_stay_plain_text() {
    let tree = Tree::new();
    for command in ["list", "metrics", "top -n 1 -i 0.1"] {
        for text in [tree.ok(command), tree.json(command).to_string()] {
            assert!(text.contains("x1b[2J"), "{text}");
            assert!(
                text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')),
                "{text}"
            );
            assert!(
                !text.contains("\nrnbd_path_up 0") && !text.contains(r"\u00"),
                "{text}"
            );
        }
    }
    assert_eq!(tree.json("list")["server"]["sessions"][1]["name"], HOSTILE);
    tree.fails("close dm-0", 1, HOSTILE);
    tree.ok(&format!("close dm-0 --session {HOSTILE}"));
}

#[test]
fn metrics_are_in_base_units_and_buckets_add_up() {
    let text = Tree::new().ok("metrics");
    let path = r#"path="ip:192.0.2.1@ip:192.0.2.2",session="one"}"#;
    let bucket = r#"rnbd_disk_request_duration_seconds_bucket{device="/vg/vm1""#;
    for line in [
        format!(r#"rnbd_path_round_trip_seconds{{end="client",{path} 0.0000015"#),
        format!(r#"rnbd_path_bytes_total{{end="client",op="write",{path} 8256"#),
        format!(r#"{bucket},le="0.000002",op="read",session="one"}} 3"#),
        format!(r#"{bucket},le="+Inf",op="read",session="one"}} 7"#),
    ] {
        assert!(text.lines().any(|own| own == line), "{line}\n{text}");
    }
}

#[test]
fn doctor_gives_a_fix_for_each_failure() {
    let tree = Tree::new();
    tree.put("class/infiniband/rxe0/ports/1/state", "1: DOWN\n");
    tree.disk(&[
        "state=closed",
        "io=stopped",
        "cause=lost-writes: gone",
        "lost_writes=1",
    ]);
    tree.put("class/rnbd-server/ctl/access_control", "pending\n");
    tree.put("bad.toml", "\nsesion = 1\n");
    let findings: Vec<Value> =
        serde_json::from_str(&tree.run("doctor --json -c bad.toml", 1).0).unwrap();
    let failures: Vec<_> = findings.iter().filter(|f| f["status"] == "fail").collect();
    assert!(failures
        .iter()
        .all(|f| f["fix"].as_str().is_some_and(|fix| !fix.is_empty())));
    let checks: Vec<_> = failures
        .iter()
        .map(|f| f["check"].as_str().unwrap())
        .collect();
    assert_eq!(checks, ["config", "link", "path", "disk", "access"]);
}

#[test]
fn a_missing_module_is_named() {
    let tree = Tree::new();
    fs::remove_dir_all(tree.0.join("class")).unwrap();
    tree.fails("map 192.0.2.2 vm1", 1, "modprobe rnbd_client");
    tree.fails("allow", 1, "modprobe rnbd_server");
    tree.fails("list", 1, "modprobe");
    assert_eq!(tree.ok("metrics"), "");
}

#[test]
fn map_writes_nothing_when_it_would_do_the_wrong_thing() {
    let tree = Tree::new();
    tree.fails("map 203.0.113.2 vm2 -s one", 1, "no path to this server");
    tree.fails(
        "map 192.0.2.2 vg//vm1 -s one",
        1,
        "mapped already, as /dev/rnbd0",
    );
    tree.fails(
        "map 192.0.2.2 vm2 -s one --poll-queues -1",
        1,
        "session to itself",
    );
    tree.fails("map 192.0.2.2 vm2 -s a.b", 2, "'/' or a '.'");
    tree.fails("map 192.0.2.2:1234 vm2", 2, "port separately");
    tree.fails(r"map 192.0.2.2 vm2\x20access_mode=ro", 2, "white space");
    fs::remove_file(tree.0.join("module/rnbd_client/version")).unwrap();
    tree.fails(
        "map 192.0.2.2 vm2 --no-path-timeout 5",
        1,
        "C client has no no_path_timeout",
    );
    assert_eq!(tree.get(MAP_DEVICE), "");
}

#[test]
fn the_last_path_and_the_size_are_guarded() {
    let tree = Tree::new();
    let file = "class/rtrs-client/one/paths/ip:192.0.2.1@ip:192.0.2.2/remove_path";
    tree.fails("path remove one 192.0.2.2", 1, "last connected path");
    tree.ok("path remove one 198.51.100.1");
    assert_eq!(tree.get(file), "");
    tree.ok("path remove one 192.0.2.2 --force");
    assert_eq!(tree.get(file), "1");

    tree.fails("resize rnbd0 512M", 1, "--shrink");
    tree.fails("resize rnbd0 2147484160", 1, "whole blocks of 4096");
    assert_eq!(
        tree.ok("resize /vg/vm1@one 2G --force"),
        "/dev/rnbd0: 1 GiB -> 2 GiB\n"
    );
    assert_eq!(tree.get("block/rnbd0/rnbd/resize"), "4194304");

    tree.fails("unmap rnbd0 rnbd1", 1, "rnbd1 is not a mapped disk");
    assert_eq!(tree.get("block/rnbd0/rnbd/unmap_device"), "");
}

#[test]
fn a_dry_run_plans_the_same_with_a_bom_or_crlf_and_writes_nothing() {
    let tree = Tree::new();
    let crlf = CONFIG.replace('\n', "\r\n");
    for text in [CONFIG, &crlf, &format!("\u{feff}{crlf}")] {
        tree.put("rnbd.toml", text);
        assert_eq!(tree.ok("apply -n -c rnbd.toml"), PLAN);
    }
    let step = json!({"action": "allow * base ro", "outcome": "planned", "error": null});
    assert_eq!(tree.json("apply -n -c rnbd.toml")[0], step);
    for file in [
        MAP_DEVICE,
        "class/rtrs-client/one/add_path",
        "class/rnbd-server/ctl/load_rules",
    ] {
        assert_eq!(tree.get(file), "");
    }
}

/// How many `read` calls `line` makes on a host with `count` sessions of two disks each.
fn reads(line: &str, count: usize) -> u64 {
    let tree = Tree::new();
    tree.set_server("rules", "");
    // The shell's counters include those of the children that it has waited for.
    let script = r#"
        for n in $(seq "$1"); do
            cp -r class/rtrs-client/one class/rtrs-client/s$n
            printf '[[session]]\nname = "s%s"\npaths = ["192.0.2.2"]\n' $n
            for disk in ${n}0 ${n}1; do
                cp -r block/rnbd0 block/rnbd$disk
                echo s$n >block/rnbd$disk/rnbd/session
                echo d$disk >block/rnbd$disk/rnbd/mapping_path
                ln -s ../../../../block/rnbd$disk class/rnbd-client/ctl/devices/d$disk@s$n
                printf '[[session.disk]]\ndevice = "d%s"\nno_path_timeout = 1\n' $disk
            done
        done >rnbd.toml
        sh -ec '"$0" --sysfs . $1 -c rnbd.toml >steps; grep syscr /proc/$$/io' "$0" "$2"
    "#;
    let output = Command::new("sh")
        .args(["-ec", script, env!("CARGO_BIN_EXE_rnbdctl")])
        .args([&count.to_string(), line])
        .current_dir(&tree.0)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(tree.get("steps").lines().count(), 2 * count);
    let text = String::from_utf8(output.stdout).unwrap();
    text.trim_start_matches("syscr:").trim().parse().unwrap()
}

#[test]
fn apply_reads_in_proportion_to_the_disks() {
    for line in ["apply", "apply --undo"] {
        let [few, many] = [5, 20].map(|count| reads(line, count));
        assert!(few < many && many <= 4 * few, "{line}: {few}, {many}");
    }
}

#[test]
fn a_sessions_name_is_not_a_path() {
    let tree = Tree::new();
    for name in ["..", ".", "one/", "one/paths", "../rtrs-client/one", "/"] {
        tree.fails(&format!("recover {name}"), 1, "no such session");
    }
}

#[test]
fn a_mistake_in_the_file_names_its_line() {
    let tree = Tree::new();
    for (right, wrong, line, words) in [
        ("\"one\"", "one", 2, "quoted"),
        ("\"one\"", "\"a.b\"", 2, "'a.b'"),
        ("203.0.113.2", "203.0.113.256", 3, "203.0.113.256"),
        ("203.0.113.2", "ip:192.0.2.1,192.0.2.2", 3, "repeated"),
        ("policy", "polcy", 4, "polcy"),
        ("round-robin", "random", 4, "min-latency"),
        ("35000", "35", 5, "700 to"),
        ("35000", "\"35000\"", 5, "without quotes"),
        ("120", "-1", 9, "0 to"),
        ("120", "1.5", 9, "forever"),
        ("\"base\"\nmode", "\"/vg/vm1\"\nmode", 12, "repeated"),
        ("mode = \"ro\"", "poll_queues = 1", 12, "session to itself"),
        ("192.0.2.0/24", "192.0.2.1/24", 16, "host bits"),
        ("access = \"ro\"", "", 20, "access"),
    ] {
        let text = CONFIG.replacen(right, wrong, 1);
        for text in [
            text.clone(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        ] {
            tree.put("rnbd.toml", text);
            let (_, error) = tree.run("apply -c rnbd.toml", 2);
            let place = format!("rnbd.toml, line {line}: ");
            assert!(
                error.contains(&place) && error.contains(words),
                "{wrong}: {error}"
            );
        }
    }
    tree.put("rnbd.toml", b"\n# caf\xe9\n");
    tree.fails("apply -c rnbd.toml", 2, "line 2: this is not UTF-8");
    assert_eq!(tree.get(MAP_DEVICE), "");
}

#[test]
fn the_shipped_files_do_nothing_until_they_are_uncommented() {
    for shipped in [SHIPPED, include_str!("../fixtures/shipped-a37542a.toml")] {
        let tree = Tree::new();
        tree.put("rnbd.toml", shipped);
        tree.set_server("rules", "");
        assert_eq!(tree.ok("apply -c rnbd.toml"), "");
        let lines = shipped.lines().filter(|line| !line.starts_with("# "));
        let lines: Vec<_> = lines.map(|line| line.trim_start_matches('#')).collect();
        tree.put("rnbd.toml", lines.join("\n"));
        fs::create_dir(tree.0.join("keys")).unwrap();
        fs::create_dir(tree.0.join("hosts")).unwrap();
        for file in ["keys/host1-storage1.key", "hosts/hv1.key"] {
            tree.put_key(file, keys::KEY);
        }
        let plan = tree.ok("apply -n -c rnbd.toml");
        for step in [
            "map images/base@host1-storage1",
            "allow ip:10.0.0.0/23 vm1 rw",
        ] {
            assert!(plan.contains(&format!("would {step}\n")), "{plan}");
        }
    }
}

#[test]
fn the_example_of_an_earlier_manual_applies() {
    let tree = Tree::new();
    tree.put("rnbd.toml", include_str!("../fixtures/manual-a37542a.toml"));
    // The disk that a kernel would make.
    tree.disk(&["session=host1", "mapping_path=vm1"]);
    let link = tree.0.join("class/rnbd-client/ctl/devices/vm1@host1");
    std::os::unix::fs::symlink(tree.0.join("block/rnbd0"), link).unwrap();
    let steps = tree.ok("apply -c rnbd.toml");
    assert!(
        steps.ends_with("set no_path_timeout of vm1@host1 to 120\n"),
        "{steps}"
    );
    assert_eq!(
        tree.server("load_rules"),
        "begin\nip:10.0.0.0/23 vm1 rw\ncommit"
    );
}

/// The line that `command` writes to `map_device`. No disk comes of it, so the command fails.
fn map_line(tree: &Tree, command: &str) -> String {
    tree.put(MAP_DEVICE, "");
    tree.run(command, 1);
    tree.get(MAP_DEVICE)
}

#[test]
fn only_an_admins_map_may_take_a_claim() {
    let tree = Tree::new();
    tree.put("rnbd.toml", CONFIG);
    assert!(map_line(&tree, "apply -c rnbd.toml").contains(" takeover=no "));
    assert!(!map_line(&tree, "map 192.0.2.2 vm2 -s two").contains("takeover"));
    fs::remove_file(tree.0.join("class/rnbd-client/ctl/features")).unwrap();
    let line = map_line(&tree, "apply -c rnbd.toml");
    assert!(
        line.ends_with("=base") && !line.contains("takeover"),
        "{line}"
    );
}

#[test]
fn io_timeout_is_given_to_a_map_and_set_on_a_live_disk() {
    let tree = Tree::new();
    let map = "map 192.0.2.2 vm2 -s two --io-timeout";
    assert!(map_line(&tree, &format!("{map} 30")).contains(" io_timeout=30 "));
    tree.fails(&format!("{map} 2147484"), 2, "0 to 2147483");
    tree.fails(&format!("{map} forever"), 2, "--io-timeout");

    let config = CONFIG.replace("no_path_timeout = 120", "io_timeout = 30");
    tree.put(
        "rnbd.toml",
        config.replace("mode = \"ro\"", "io_timeout = 7"),
    );
    assert!(map_line(&tree, "apply -c rnbd.toml").contains(" io_timeout=7 "));
    assert_eq!(tree.get("block/rnbd0/rnbd/io_timeout"), "0\n30");
    tree.disk(&["io_timeout=30"]);
    assert!(!tree.ok("apply -n -c rnbd.toml").contains("io_timeout"));
    assert_eq!(
        tree.json("list")["client"]["sessions"][0]["disks"][0]["io_timeout"],
        30
    );
}

#[test]
fn an_io_timeout_that_the_module_lacks_is_an_error() {
    let tree = Tree::new();
    tree.set_server("rules", "");
    tree.put("class/rnbd-client/ctl/features", "takeover\n");
    fs::remove_file(tree.0.join("block/rnbd0/rnbd/io_timeout")).unwrap();
    let config = |seconds: u32| {
        let disk = format!("disk = [{{ device = 'vg/vm1', io_timeout = {seconds} }}]");
        tree.put(
            "rnbd.toml",
            format!("[[session]]\nname = 'one'\npaths = ['192.0.2.2', '198.51.100.2']\n{disk}"),
        );
    };
    for words in ["too old for io_timeout", "C client has no io_timeout"] {
        tree.put(MAP_DEVICE, "");
        tree.fails("map 192.0.2.2 vm2 --io-timeout 5", 1, words);
        assert_eq!(tree.get(MAP_DEVICE), "");
        config(5);
        tree.fails("apply -c rnbd.toml", 1, words);

        // No timeout is what such a module has.
        let line = map_line(&tree, "map 192.0.2.2 vm2 --io-timeout 0");
        assert!(
            line.ends_with("=vm2") && !line.contains("timeout"),
            "{line}"
        );
        config(0);
        assert_eq!(tree.run("apply -c rnbd.toml", 0), Default::default());
        tree.put("module/rnbd_client/version", "");
    }
}

#[test]
fn a_probe_does_not_wait_for_a_path() {
    let tree = Tree::new();
    assert!(map_line(&tree, "resize rnbd0").contains(" no_path_timeout=0 "));
    fs::remove_file(tree.0.join("module/rnbd_client/version")).unwrap();
    let line = map_line(&tree, "resize rnbd0");
    assert!(line.contains("=ro ") && !line.contains("timeout"), "{line}");
}

#[test]
fn systemd_is_told_after_the_first_attempt_even_if_that_fails() {
    let tree = Tree::new();
    fs::remove_dir_all(tree.0.join("class")).unwrap();
    tree.put("rnbd.toml", CONFIG);
    let socket = UnixDatagram::bind(tree.0.join("notify")).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(120)))
        .unwrap();
    let mut command = tree.command("apply --retry -c rnbd.toml");
    command.env("NOTIFY_SOCKET", "notify").stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    let mut message = [0; 7];
    let received = socket.recv(&mut message);
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), None, "it gave up");
    assert_eq!((received.unwrap(), &message), (7, b"READY=1"));
}

#[test]
fn a_shutdown_waits_for_a_server_only_while_it_has_something_to_get() {
    let tree = Tree::new();
    tree.disk(&["state=closed", "io=waiting", "cause=no-path: so"]);
    assert_eq!(tree.ok("internal await-disks"), "");

    for (file, busy, quiet) in [
        ("rnbd/copied_bytes", "8192", "0"),
        ("stat", "1 0 8 1 2 0 16 2 3 3 3", "1 0 8 1 2 0 16 2 0 3 3"),
    ] {
        // Copies count before the server is missed.
        let is_missed = file == "stat";
        tree.disk(if is_missed {
            &["io=waiting"]
        } else {
            &["state=open", "io=running"]
        });
        tree.put(&format!("block/rnbd0/{file}"), busy);
        let mut command = tree.command("internal await-disks");
        let mut child = command
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        let mut said =
            std::io::BufRead::lines(std::io::BufReader::new(child.stdout.take().unwrap()));
        if !is_missed {
            std::thread::sleep(std::time::Duration::from_millis(300));
            tree.disk(&["state=closed", "io=waiting"]);
        }
        let line = said.next().unwrap().unwrap();
        assert!(
            line.starts_with("waiting for the server of /vg/vm1@one"),
            "{line}"
        );
        assert!(
            line.contains("forever") && line.contains("no-path"),
            "{line}"
        );
        assert!(child.try_wait().unwrap().is_none());
        tree.disk(&["io=failing"]);
        assert!(said.next().unwrap().unwrap().starts_with("giving up"));
        assert!(child.wait().unwrap().success());
        tree.put(&format!("block/rnbd0/{file}"), quiet);
    }
}

#[test]
fn the_console_hears_of_a_server_that_is_missed_late_in_a_shutdown() {
    let tree = Tree::new();
    tree.disk(&["state=open", "io=running"]);
    let mut command = tree.command("internal await-disks --endless");
    let mut child = command
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let mut said = std::io::BufRead::lines(std::io::BufReader::new(child.stdout.take().unwrap()));
    // One that is not endless has looked, and ended.
    assert_eq!(tree.ok("internal await-disks"), "");
    tree.disk(&["state=closed", "io=waiting", "cause=no-path: so"]);
    tree.put("block/rnbd0/stat", "1 0 8 1 2 0 16 2 3 3 3");
    let line = said.next();
    child.kill().unwrap();
    child.wait().unwrap();
    let line = line.unwrap().unwrap();
    assert!(line.contains("vm1@one to take its requests (3)"), "{line}");
}

#[test]
fn apply_sets_what_protects_writes() {
    let tree = Tree::new();
    tree.set_server("rules", "");
    tree.set_server("write_through", "old\n/kept");
    let disk = "[[session]]\nname = 'one'\npaths = ['192.0.2.1@192.0.2.2']\n\
        disk = [{ device = '/vg/vm1', protect_writes = false }]\n";
    tree.put(
        "rnbd.toml",
        format!("{disk}[server]\nwrite_through = ['kept', 'new']\n"),
    );
    tree.ok("apply --force -c rnbd.toml");
    assert_eq!(tree.get("block/rnbd0/rnbd/protect_writes"), "yes\nno");
    assert_eq!(tree.server("set_cache"), "new through\nold back");

    tree.put("rnbd.toml", "[server]\nwrite_through = ['*']\n");
    tree.fails("apply -c rnbd.toml", 2, "line 2: write_through takes names");
    tree.put("rnbd.toml", "[server]\nwrite_through = ['new']\n");
    std::fs::remove_file(tree.0.join("class/rnbd-server/ctl/write_through")).unwrap();
    tree.fails(
        "apply --force -c rnbd.toml",
        1,
        "this release's rnbd_server",
    );
}

#[test]
fn different_devices_have_different_stable_names() {
    let tree = Tree::new();
    for (device, id) in [
        ("/vg/vm1", "vg+vm1"),
        ("vg+vm1", "vg=2bvm1"),
        ("vm1-part2", "vm1=2dpart2"),
        ("a\nB=1", "a=0aB=3d1"),
    ] {
        tree.put("block/rnbd0/rnbd/mapping_path", device);
        let properties = format!("RNBD_ID=one:{id}\nRNBD_STATE=open\n");
        assert_eq!(tree.ok("internal udev-id rnbd0p1"), properties);
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let tree = Tree::new();
    let mut command = tree.command("top -i 0.1");
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(141), vec![]));
}
