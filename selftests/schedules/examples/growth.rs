// SPDX-License-Identifier: GPL-2.0

//! Measures how the drivers' time and memory grow with sessions, disks and rules.
//!
//! `cargo run --profile soak -p rnbd-schedules --example growth` prints a table. The figures
//! include the simulated kernel, so only their ratios say something about a real one.

#![deny(unsafe_code)]

use base::sysfs;
use block::storage::{Model, Storage};
use kernel::sched::{self, Host};
use std::{env, fs, process::Command, time::Instant};

const SIZES: [(&str, usize); 3] = [("sessions", 100), ("disks", 1000), ("rules", 400)];
const FIGURES: [&str; 4] = ["set-up, ms", "10 s idle, ms", "unload, ms", "memory, MiB"];
const ROUNDS: usize = 5;

fn resident_mib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon:"));
    let kib = line.and_then(|line| line.split_whitespace().nth(1));
    kib.unwrap().parse::<f64>().unwrap() / 1024.0
}

fn milliseconds(f: impl FnOnce()) -> f64 {
    let start = Instant::now();
    f();
    start.elapsed().as_secs_f64() * 1e3
}

fn on<R: 'static>(host: Host, f: impl FnOnce() -> R + 'static) -> R {
    sched::on(host, "shell", f).unwrap()
}

fn put(host: Host, file: &'static str, text: String) {
    sched::progress();
    on(host, move || sysfs::write(file, &text)).expect(file);
}

fn install(server: Host, number: usize) {
    let model = Model {
        name: format!("disk{number}"),
        attributes: Vec::new(),
        sectors: 8,
        block_size: 512,
        write_cache: false,
        fua: true,
        tags: 4,
    };
    Storage::install(server.machine, model, Box::new(|_, _| ()));
}

/// Prints the [`FIGURES`] for `count` things of a `kind`.
fn measure(kind: &str, count: usize) {
    const ALLOW: &str = "/sys/class/rnbd-server/ctl/allow";

    let [server, client] = [1, 2].map(sched::boot);
    // Otherwise the set-up would include many rounds of what is done when idle.
    block::fs::set_sync_time(sched::US);
    rtrs_server::params::sess_queue_depth.set(32);
    rtrs_server::params::max_sessions.set(4096);
    rtrs_server::params::max_paths.set(4096);
    rtrs_server::params::max_memory_mb.set(1 << 20);
    let served = on(server, || [rtrs_server::load(), rnbd_server::load()]);
    let mapping = on(client, || [rtrs_client::load(), rnbd_client::load()]);
    let map = |session: usize, disk: usize| {
        let line = format!("sessname=s{session} path=ip:10.1.0.1 device_path=/dev/disk{disk}");
        put(client, "/sys/class/rnbd-client/ctl/map_device", line);
    };
    (0..=count).for_each(|number| install(server, number));
    put(server, ALLOW, "ip:10.2.0.1 * rw".into());
    map(count, count);

    let before = resident_mib();
    let set_up = milliseconds(|| {
        for n in 0..count {
            let [high, low] = [n / 250, n % 250];
            match kind {
                "sessions" => map(n, n),
                "disks" => map(count, n),
                _ => put(
                    server,
                    ALLOW,
                    format!("ip:10.9.{high}.{low} /dev/disk{count} rw"),
                ),
            }
        }
    });
    let memory = resident_mib() - before;
    let idle = milliseconds(|| sched::sleep(10 * sched::SECOND));
    let unload = milliseconds(|| {
        for (host, modules) in [(client, mapping), (server, served)] {
            on(host, || modules.into_iter().rev().for_each(drop));
        }
    });
    println!("{set_up} {idle} {unload} {memory}");
}

/// The least of each figure, since a busy machine only adds to them. A process makes one run.
fn figures(kind: &str, count: usize) -> [f64; 4] {
    let mut least = [f64::MAX; 4];
    for _ in 0..ROUNDS {
        let mut command = Command::new(env::current_exe().unwrap());
        let output = command.args([kind, &count.to_string()]).output().unwrap();
        let [said, error] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
        assert!(output.status.success(), "{count} {kind}: {error}");
        for (least, word) in least.iter_mut().zip(said.split_whitespace()) {
            *least = least.min(word.parse().unwrap());
        }
    }
    least
}

fn main() {
    if let Ok([_, kind, count]) = <[String; 3]>::try_from(Vec::from_iter(env::args())) {
        return sched::run(0, move || measure(&kind, count.parse().expect("a count")));
    }
    println!(
        "| kind | figure | few | ten times as many | growth |\n{}|",
        "| --- ".repeat(5)
    );
    for (kind, count) in SIZES {
        let [few, many] = [count, 10 * count].map(|count| figures(kind, count));
        for ((name, few), many) in FIGURES.iter().zip(few).zip(many) {
            println!(
                "| {count} {kind} | {name} | {few:.2} | {many:.2} | {:.1} |",
                many / few
            );
        }
    }
}
