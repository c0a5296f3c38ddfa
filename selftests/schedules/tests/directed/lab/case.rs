// SPDX-License-Identifier: GPL-2.0

//! Runs a case. A process makes one run, so a test starts its program again for each.

use super::{log, server};
use base::{module::Loaded, sysfs};
use kernel::{
    sched::{self, Host, SECOND},
    sync::live_objects,
    trace,
};
use std::{cell::RefCell, env, fmt::Debug, panic, process, thread};

/// Tells the new process its variant and its seed.
const RUN: &str = "DIRECTED_RUN";
const SEEDS: u64 = 2;
const PASSED: &str = "the case has passed";

thread_local! {
    static CLIENT: RefCell<Vec<Loaded>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn load_client() {
    let modules = [rtrs_client::load().unwrap(), rnbd_client::load().unwrap()];
    CLIENT.with_borrow_mut(|loaded| loaded.extend(modules));
}

/// Whether `rmmod` would be refused.
pub(crate) fn is_client_in_use() -> bool {
    CLIENT.with_borrow(|loaded| loaded.iter().any(Loaded::is_in_use))
}

pub(crate) fn unload_client() {
    CLIENT.take().into_iter().rev().for_each(drop);
}

/// Runs `f` with the client loaded. In the end, both ends must unload and leave nothing.
pub(crate) fn case(f: fn()) {
    cases(&[()], move |()| f());
}

/// The same, for each of `variants`.
pub(crate) fn cases<T: Copy + Debug + 'static>(variants: &[T], f: impl FnOnce(T) + 'static) {
    if let Ok(run) = env::var(RUN) {
        let (variant, seed) = run.split_once(' ').unwrap();
        let variant = variants[variant.parse::<usize>().unwrap()];
        return play(seed.parse().unwrap(), move || f(variant));
    }
    let first = env::var("DIRECTED_SEED").map_or(0, |seed| seed.parse().expect("a seed"));
    let test = thread::current().name().expect("a test's name").to_owned();
    for (number, variant) in variants.iter().enumerate() {
        for seed in first..first + SEEDS {
            let output = process::Command::new(env::current_exe().unwrap())
                .args(["--exact", &test, "--nocapture"])
                .env(RUN, format!("{number} {seed}"))
                .output()
                .expect("a process");
            let [said, error] =
                [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
            let passed = output.status.success() && said.contains(PASSED);
            assert!(passed, "{said}{variant:?}, seed {seed}: {error}");
        }
    }
}

fn play(seed: u64, f: impl FnOnce() + 'static) {
    // A panic cannot unwind through the handlers that the bindings give to C.
    panic::set_hook(Box::new(|panic| {
        eprintln!("at {} ms: {panic}", sched::now() / sched::MS);
        process::exit(1);
    }));
    if env::var_os("DIRECTED_TRACE").is_some() {
        trace::switch_on();
    }
    trace::read_log(log::add);
    sched::run(seed, || {
        sched::spawn(Host::OUTSIDE, "watchdog", || {
            sched::sleep(1000 * SECOND);
            panic!("hang: {:#?}", sched::list_tasks());
        });
        sched::boot(server::MACHINE);
        sched::on(sched::boot(2), "case", || {
            rtrs_server::params::sess_queue_depth.set(32);
            load_client();
            f();
            unload_client();
            server::unload();
            expect_nothing_left();
            server::on(expect_nothing_left);
        });
    });
    println!("{PASSED}");
}

fn expect_nothing_left() {
    sched::sleep(SECOND);
    assert_eq!(sysfs::find("/sys"), [""; 0], "leak");
    assert_eq!(live_objects(sched::host()), [""; 0], "leak");
}
