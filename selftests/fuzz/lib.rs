// SPDX-License-Identifier: GPL-2.0

//! Feeds arbitrary bytes to every parser of the wire, sysfs and the claims file.
//!
//! A parser must not panic, and what it accepts must keep the promises that the drivers rely on.

#![deny(unsafe_code, missing_docs)]

pub mod claims_file;
pub mod rnbd_wire;
pub mod rpcrdma_wire;
pub mod rtrs_wire;
pub mod sysfs;

/// Each fuzz target's name and parsers.
pub const TARGETS: [(&str, &[Parser]); 5] = [
    ("rtrs_wire", rtrs_wire::PARSERS),
    ("rnbd_wire", rnbd_wire::PARSERS),
    ("rpcrdma_wire", rpcrdma_wire::PARSERS),
    ("sysfs", sysfs::PARSERS),
    ("claims_file", claims_file::PARSERS),
];

/// One parser under test.
pub struct Parser {
    /// Names its file in the first corpus.
    pub name: &'static str,
    /// Parses, and panics on a broken promise. `None` means that the input was refused.
    pub check: fn(&[u8]) -> Option<()>,
    /// An input that is accepted, for mutation to start from.
    pub sample: fn() -> Vec<u8>,
}

/// Gives the rest of `input` to the parser that its first byte picks.
pub fn feed(parsers: &[Parser], input: &[u8]) {
    if let Some((&pick, rest)) = input.split_first() {
        (parsers[usize::from(pick) % parsers.len()].check)(rest);
    }
}

/// Takes an argument for a parser off the front of its input.
fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = input.split_first_chunk()?;
    *input = rest;
    Some(*first)
}

fn take_u32(input: &mut &[u8]) -> Option<u32> {
    take(input).map(u32::from_le_bytes)
}
