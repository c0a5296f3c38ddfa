// SPDX-License-Identifier: GPL-2.0

//! The fuzz targets' checks, on the same mutations of each sample in every run.

use fastrand::Rng;
use rnbd_fuzz::Parser;
use std::panic::catch_unwind;

const INPUTS: usize = 5000;

fn mutate(rng: &mut Rng, input: &mut Vec<u8>) {
    const EDGES: &[u8] = b"\x00\x01\x7f\x80\xff ./:=09";

    let at = rng.usize(..=input.len());
    let end = input.len().min(at + rng.usize(1..=8));
    match rng.u8(..6) {
        0 => input.truncate(at),
        1 => drop(input.drain(at..end)),
        2 => input.extend_from_within(at..),
        3 => input.insert(at, EDGES[rng.usize(..EDGES.len())]),
        4 => input[at..end].fill(EDGES[rng.usize(..EDGES.len())]),
        _ => (input.get_mut(at).into_iter()).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
}

fn exercise(parsers: &[Parser]) {
    for Parser {
        name,
        check,
        sample,
    } in parsers
    {
        let (mut rng, sample, mut accepted) = (Rng::with_seed(1), sample(), 0);
        assert!(check(&sample).is_some(), "{name} refuses its sample");
        for _ in 0..INPUTS {
            let mut input = sample.clone();
            (0..rng.u8(1..=4)).for_each(|_| mutate(&mut rng, &mut input));
            match catch_unwind(|| check(&input)) {
                Ok(verdict) => accepted += usize::from(verdict.is_some()),
                Err(_) => panic!("{name} fails on b\"{}\"", input.escape_ascii()),
            }
        }
        let both_ways = (INPUTS / 100..INPUTS - INPUTS / 100).contains(&accepted);
        assert!(both_ways, "{name} accepts {accepted} of {INPUTS}");
    }
}

#[test]
fn rtrs_wire() {
    exercise(rnbd_fuzz::rtrs_wire::PARSERS);
}

#[test]
fn rnbd_wire() {
    exercise(rnbd_fuzz::rnbd_wire::PARSERS);
}

#[test]
fn rpcrdma_wire() {
    exercise(rnbd_fuzz::rpcrdma_wire::PARSERS);
}

#[test]
fn sysfs() {
    exercise(rnbd_fuzz::sysfs::PARSERS);
}

#[test]
fn claims_file() {
    exercise(rnbd_fuzz::claims_file::PARSERS);
}
