// SPDX-License-Identifier: GPL-2.0

//! Ten times the disks, sessions and rules may cost `apply` and `metrics` eleven times as much.

use std::{fmt::Write, fs, os::unix::fs::symlink, process::Command};

use crate::tree::{Tree, SERVER};

const GROWTH: f64 = 11.0;

/// A host that is both client and server of `disks` disks, with two rules for every five.
struct Fleet {
    tree: Tree,
    disks: usize,
}

impl Fleet {
    /// Unless they `are_mapped`, the disks have names that rnbdctl does not list. It then finds each
    /// only by its link, after a write to `map_device`.
    fn new(disks: usize, sessions: usize, are_mapped: bool) -> Self {
        let tree = Tree::new();
        let files = |dir: &str, files: &[(&str, &str)]| {
            fs::create_dir_all(tree.0.join(dir)).unwrap();
            for (file, content) in files {
                tree.put(&format!("{dir}/{file}"), format!("{content}\n"));
            }
        };
        let (mut config, mut rules, mut claims) = (String::new(), String::new(), String::new());
        let mut allow = String::new();
        for s in 0..sessions {
            let (session, source) = (
                &format!("s{s:05}"),
                format!("ip:10.0.{}.{}", s / 250, s % 250),
            );
            let path = "paths/ip:192.0.2.1@ip:192.0.2.2";
            let client = tree.0.join("class/rtrs-client");
            symlink(client.join("one"), client.join(session)).unwrap();
            let dir = format!("class/rtrs-server/{session}/{path}");
            files(&dir, &[("src_addr", &source), ("dst_addr", "ip:192.0.2.2")]);
            files(&format!("{dir}/stats"), &[("rdma", "1 2 3 4")]);
            writeln!(
                config,
                "[[session]]\nname = '{session}'\npaths = ['192.0.2.2']"
            )
            .unwrap();

            for d in (s..disks).step_by(sessions) {
                let (device, nth) = (&format!("d{d:05}"), d / sessions);
                let block = format!("block/{}nbd1{d:05}", if are_mapped { 'r' } else { 'x' });
                let (name, mode) = (("mapping_path", &**device), ("access_mode", "rw"));
                files(&block, &[("size", "2048")]);
                files(
                    &format!("{block}/rnbd"),
                    &[("session", session), name, mode],
                );
                let shared = "state io cause no_path_timeout io_timeout stalled_ms lost_writes \
                    failed_requests losses protection latency";
                for file in shared.split(' ') {
                    let [from, to] = ["block/rnbd0", &block].map(|b| tree.0.join(b).join("rnbd"));
                    fs::hard_link(from.join(file), to.join(file)).unwrap();
                }
                let link = format!("class/rnbd-client/ctl/devices/{device}@{session}");
                symlink(tree.0.join(block), tree.0.join(link)).unwrap();
                let export = format!("{SERVER}/devices/dm-1{d:05}/sessions/{session}");
                files(&export, &[name, mode, ("stalled_ms", "0")]);
                let claim =
                    format!("{d:05} attached dm-1{d:05} yes rw {source} {session} {device}");
                writeln!(claims, "{claim}").unwrap();
                writeln!(
                    config,
                    "[[session.disk]]\ndevice = '{device}'\nio_timeout = 0"
                )
                .unwrap();
                if nth % 5 < 2 {
                    let device = if nth == 0 { "*" } else { device };
                    writeln!(rules, "{source} {device} rw").unwrap();
                    let rule = format!("client = '{source}'\ndevice = '{device}'\naccess = 'rw'");
                    writeln!(allow, "[[server.allow]]\n{rule}").unwrap();
                }
            }
        }
        fs::remove_dir_all(tree.0.join(SERVER).join("devices/dm-0")).unwrap();
        tree.put("rnbd.toml", config + &allow);
        tree.set_server("claims", &claims);
        tree.set_server("rules", if are_mapped { &rules } else { "" });
        tree.set_server("access_control", if are_mapped { "on" } else { "pending" });
        Self { tree, disks }
    }

    /// Runs `line` under `meter`, a script that leaves numbers in the file `cost`.
    fn cost(&self, meter: &str, line: &str, each_disk: Option<&str>) -> Vec<f64> {
        let output = Command::new("sh")
            .args([
                "-ec",
                meter,
                "sh",
                env!("CARGO_BIN_EXE_rnbdctl"),
                "--sysfs",
                ".",
            ])
            .args(line.split(' '))
            .current_dir(&self.tree.0)
            .output()
            .unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        assert!(output.status.success(), "{line}: {error}");
        match each_disk {
            Some(words) => assert_eq!(out.matches(words).count(), self.disks, "{line}"),
            None => assert_eq!(out, ""),
        }
        let cost = self.tree.get("cost");
        let numbers = cost.split_whitespace().filter_map(|word| word.parse().ok());
        let numbers: Vec<_> = numbers.collect();
        assert!(!numbers.is_empty(), "{cost}");
        numbers
    }
}

/// Prints the costs at two sizes, each of disks and sessions. Returns the greatest growth.
fn growth(meter: &str, sizes: [(usize, usize); 2]) -> f64 {
    let [few, many] = sizes.map(|(disks, sessions)| {
        let [fresh, settled] = [false, true].map(|mapped| Fleet::new(disks, sessions, mapped));
        let apply = "apply -c rnbd.toml";
        [
            ("first apply", fresh.cost(meter, apply, Some("map d"))),
            ("idle apply", settled.cost(meter, apply, None)),
            (
                "metrics",
                settled.cost(meter, "metrics", Some("rnbd_disk_open{device=\"d")),
            ),
        ]
    });
    let mut greatest = 0f64;
    for ((what, few), (_, many)) in few.iter().zip(&many) {
        for (few, many) in few.iter().zip(many) {
            println!("{sizes:?} {what}: {few} -> {many}, {:.2} times", many / few);
            greatest = greatest.max(many / few);
        }
    }
    greatest
}

#[test]
fn reads_and_writes_grow_in_proportion() {
    // The shell's counters include those of the children that it has waited for.
    let meter = r#""$@"; grep '^sysc' /proc/$$/io >cost"#;
    assert!(growth(meter, [(50, 5), (500, 50)]) <= GROWTH);

    // A measurement with GNU time, for the manual: CPU seconds and peak KiB at full size.
    if std::env::var_os("RNBDCTL_MEASURE").is_some() {
        let meter = r#"for run in 1 2 3; do env time -ao runs -f '%U %S %M' "$@" >out; done; cat out
            awk '{ print $1 + $2, $3 }' runs | sort -n | head -n 1 >cost; rm runs"#;
        growth(meter, [(1000, 100), (10_000, 1000)]);
    }
}
