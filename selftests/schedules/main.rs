// SPDX-License-Identifier: GPL-2.0

//! Runs the drivers through seeded schedules of faults, each in a process of its own.

#![deny(unsafe_code)]

mod admin;
mod device;
mod faults;
mod hosts;
mod machines;
mod mapping;
mod neighbour;
mod power;
mod script;
mod turn;
mod world;

use kernel::{sched, trace};
use std::{
    collections::BTreeMap,
    env, panic,
    process::{self, Command, ExitCode, Output},
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        Mutex,
    },
    thread,
};

const USAGE: &str =
    "usage: rnbd-schedules FIRST_SEED SCHEDULES [FAILURES]\n       rnbd-schedules --trace SEED";

/// Runs one schedule in this process, and prints how often each notable thing has happened.
fn play(seed: u64) {
    // A panic cannot unwind through the handlers that the bindings give to C.
    panic::set_hook(Box::new(move |panic| {
        let seconds = sched::now() as f64 / sched::SECOND as f64;
        let text = panic.to_string().replace('\n', " ");
        eprintln!("seed {seed}, at {seconds:.6} s: {text}");
        process::exit(1);
    }));
    sched::run(seed, script::play);
    for (what, times) in trace::tally() {
        println!("{times} {what}");
    }
}

fn play_apart(seed: u64) -> Output {
    let program = env::current_exe().expect("the program's path");
    let output = Command::new(program)
        .args(["--one", &seed.to_string()])
        .output();
    output.expect("a process")
}

/// Runs schedules on every CPU, until `most_failures` have failed.
fn sweep(first: u64, count: u64, most_failures: usize) -> ExitCode {
    let next = AtomicU64::new(0);
    let tally = Mutex::new(BTreeMap::<String, u64>::new());
    let failures = Mutex::new(BTreeMap::new());
    let work = || loop {
        let n = next.fetch_add(1, Relaxed);
        if n >= count || failures.lock().unwrap().len() >= most_failures {
            return;
        }
        let seed = first.wrapping_add(n);
        let output = play_apart(seed);
        if !output.status.success() {
            failures.lock().unwrap().insert(seed, output);
            continue;
        }
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            let (times, what) = line.split_once(' ').expect("a line of a tally");
            let times: u64 = times.parse().expect("a count");
            *tally.lock().unwrap().entry(what.into()).or_default() += times;
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failures = failures.into_inner().unwrap();
    for (seed, output) in &failures {
        match &output.stderr[..] {
            [] => eprintln!("seed {seed}: {}", output.status),
            text => eprint!("{}", String::from_utf8_lossy(text)),
        }
    }
    if let Some(seed) = failures.keys().next() {
        eprintln!("To see its steps: cargo run -p rnbd-schedules -- --trace {seed}");
        return ExitCode::FAILURE;
    }
    for (what, times) in tally.into_inner().unwrap() {
        println!("{times:>12} {what}");
    }
    println!("{count} schedules passed, from seed {first} on");
    ExitCode::SUCCESS
}

fn main() -> ExitCode {
    let words: Vec<String> = env::args().skip(1).collect();
    let (first, second, failures) = match &words[..] {
        [first, second] => (first, second, Some(1)),
        [first, second, third] => (first, second, third.parse().ok()),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match (first.as_str(), first.parse(), second.parse(), failures) {
        ("--one", _, Ok(seed), _) => play(seed),
        ("--trace", _, Ok(seed), _) => {
            trace::switch_on();
            play(seed);
        }
        (_, Ok(first), Ok(count @ 1..), Some(most @ 1..)) => return sweep(first, count, most),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
