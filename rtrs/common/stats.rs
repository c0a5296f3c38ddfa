// SPDX-License-Identifier: GPL-2.0

//! Traffic counters, and the input that resets them.

use crate::proto::io::Direction;
use base::{cpu::PerCpu, prelude::*};
use core::fmt;

/// Reads, their bytes, writes and their bytes. It displays as those four numbers.
pub struct Traffic(PerCpu<[[Atomic<u64>; 2]; 2]>);

impl Traffic {
    /// Starts at zero.
    pub fn new() -> Result<Self> {
        PerCpu::new(|| [(); 2].map(|()| [(); 2].map(|()| Atomic::new(0)))).map(Self)
    }

    /// Counts a request.
    #[inline(always)]
    pub fn count(&self, direction: Direction, len: usize) {
        let [reads, writes] = self.0.local();
        let [requests, bytes] = match direction {
            Direction::Read => reads,
            Direction::Write => writes,
        };
        requests.add(1, Relaxed);
        bytes.add(len as u64, Relaxed);
    }

    /// Goes back to zero.
    pub fn reset(&self) {
        let counters = self.0.iter().flat_map(|cpu| cpu.as_flattened());
        counters.for_each(|counter| counter.store(0, Relaxed));
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sums = [0u64; 4];
        for cpu in self.0.iter() {
            for (sum, counter) in sums.iter_mut().zip(cpu.as_flattened()) {
                *sum = sum.wrapping_add(counter.load(Relaxed));
            }
        }
        let [reads, read_bytes, writes, written_bytes] = sums;
        write!(f, "{reads} {read_bytes} {writes} {written_bytes}")
    }
}

/// Checks the input of a sysfs `file` that takes only `1`.
pub fn expect_one(file: &str, input: &[u8]) -> Result {
    if input.trim_ascii() != b"1" {
        base::err_limited!("{} takes only 1\n", file);
        return Err(EINVAL);
    }
    Ok(())
}
