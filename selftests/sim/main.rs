// SPDX-License-Identifier: GPL-2.0

//! Runs a range of schedules on every CPU, or prints each step of a single one.

use rnbd_sim::{Failure, Simulator, Tally};
use std::{env, process::ExitCode, thread};

fn sweep(first: u64, count: u64) -> Result<Tally, Failure> {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let share = |thread| -> Result<Tally, Failure> {
        let mut simulator = Simulator {
            trace: count == 1,
            ..Simulator::default()
        };
        for n in (0..count).skip(thread).step_by(threads) {
            simulator.run(first.wrapping_add(n))?;
        }
        Ok(simulator.tally)
    };
    thread::scope(|scope| {
        let shares: Vec<_> = (0..threads)
            .map(|thread| scope.spawn(move || share(thread)))
            .collect();
        let mut total = Tally::new();
        for share in shares {
            for (what, times) in share.join().expect("a run catches its panics")? {
                *total.entry(what).or_default() += times;
            }
        }
        Ok(total)
    })
}

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = env::args().skip(1).map(|word| word.parse()).collect();
    let Ok(&[first, count @ 1..=u64::MAX]) = numbers.as_deref() else {
        eprintln!("usage: rnbd-sim FIRST_SEED SCHEDULES");
        return ExitCode::from(2);
    };
    match sweep(first, count) {
        Ok(tally) => {
            for (what, times) in tally {
                println!("{times:>12} {what}");
            }
            println!("{count} schedules passed, from seed {first} on");
            ExitCode::SUCCESS
        }
        Err(failure) => {
            let seed = failure.seed;
            eprintln!("{failure}\nTo see its steps: cargo run -p rnbd-sim {seed} 1");
            ExitCode::FAILURE
        }
    }
}
