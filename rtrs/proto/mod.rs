// SPDX-License-Identifier: GPL-2.0

//! RTRS wire formats and protocol decisions.
//!
//! Nothing here does I/O, allocates, locks or reads a clock. The kernel build and cargo compile
//! the same files.

pub mod address;
pub mod connect;
pub mod failover;
pub mod gate;
pub mod heartbeat;
pub mod host;
pub mod imm;
pub mod info;
pub mod io;
pub mod mailbox;
pub mod path;
pub mod policy;
pub mod proof;

/// A point in time, or a span, in milliseconds.
pub type Millis = u64;

/// Names a session or a path.
pub type Uuid = [u8; 16];

/// A peer broke the protocol. The text says how, for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

/// Whether attempt number `a` was made after `b`.
pub const fn is_later(a: u16, b: u16) -> bool {
    a.wrapping_sub(b) as i16 > 0
}

fn ensure(holds: bool, otherwise: &'static str) -> Result<(), Violation> {
    holds.then_some(()).ok_or(Violation(otherwise))
}

/// Copies a `T` off the front of `bytes`, and returns the rest too.
fn take<'a, T: zerocopy::FromBytes>(
    bytes: &'a [u8],
    if_short: &'static str,
) -> Result<(T, &'a [u8]), Violation> {
    T::read_from_prefix(bytes).map_err(|_| Violation(if_short))
}
