// SPDX-License-Identifier: GPL-2.0

//! Breaks the protocol towards the modules of a lab guest, and checks what they do about it.
//!
//! `selftests/guest/bad-peer` and `selftests/guest/hosts` set up the addresses, devices and rules
//! that this expects. The wire formats are written out afresh, so that a mistake in the drivers'
//! codecs is not repeated here.

#![forbid(unsafe_code)]

/// Ends a case unless `$holds`.
macro_rules! ensure {
    ($holds:expr, $($why:tt)+) => {
        if !$holds {
            return Err(format!($($why)+).into());
        }
    };
}

mod as_client;
mod as_false_host;
mod as_false_server;
mod as_server;
mod client;
mod disk;
mod overlap;
mod path;
mod proof;
mod server;
mod wire;

use disk::Witness;
use std::{
    env,
    fmt::Debug,
    process::{self, ExitCode},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// How long anything may take. It is below the modules' default timeouts, so that they cannot pass
/// for a refusal.
const PATIENCE: Duration = Duration::from_secs(20);

type Group = fn(&mut Runner);

const GROUPS: [(&str, Group); 18] = [
    ("connect", as_client::connect),
    ("handshake", as_client::handshake),
    ("signals", as_client::signals),
    ("chunks", as_client::chunks),
    ("mail", as_client::mail),
    ("rnbd", as_client::rnbd),
    ("overlap", overlap::opens),
    ("silence", as_client::silence),
    ("accept", as_server::accept),
    ("info", as_server::info),
    ("open", as_server::open),
    ("replies", as_server::replies),
    ("claims", as_false_host::claims),
    ("intruders", as_false_host::intruders),
    ("lobby", as_false_host::lobby),
    ("missing-claim", as_false_host::silence),
    ("verdicts", as_false_server::verdicts),
    ("missing-verdict", as_false_server::silence),
];

/// Runs cases, and after each checks that the good client's I/O goes on.
struct Runner {
    witness: Witness,
    passed: usize,
    failed: usize,
}

impl Runner {
    fn case(&mut self, name: &str, run: impl FnOnce() -> Result) {
        let start = Instant::now();
        match run().and_then(|()| self.witness.goes_on()) {
            Ok(()) => {
                self.passed += 1;
                println!("{name}: {} ms", start.elapsed().as_millis());
            }
            Err(error) => {
                self.failed += 1;
                eprintln!("FAILED: {name}: {error}");
            }
        }
    }
}

fn expect<T: PartialEq + Debug>(what: &str, got: T, wanted: T) -> Result {
    ensure!(got == wanted, "{what}: got {got:?}, wanted {wanted:?}");
    Ok(())
}

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) -> Result {
    let start = Instant::now();
    while !holds() {
        ensure!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(3));
    }
    Ok(())
}

/// A number that no other call in this boot gets.
fn unique() -> u64 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    (u64::from(process::id()) << 16) + u64::from(NEXT.fetch_add(1, Relaxed))
}

fn main() -> Result<ExitCode> {
    ensure!(
        env::var_os("LAB_GUEST").is_some(),
        "this runs only in the lab's guests"
    );
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [disk, group] = &arguments[..] else {
        return Err("usage: bad-peer DISK GROUP, where DISK is a good client's".into());
    };
    let (_, run) = (GROUPS.iter().find(|(name, _)| name == group)).ok_or("no such group")?;
    let mut runner = Runner {
        witness: Witness::start(disk)?,
        passed: 0,
        failed: 0,
    };
    run(&mut runner);
    let rounds = runner.witness.stop()?;
    println!("{} passed beside {rounds} verified writes", runner.passed);
    Ok(ExitCode::from(u8::from(runner.failed != 0)))
}
