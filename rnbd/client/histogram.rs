// SPDX-License-Identifier: GPL-2.0

//! A disk's latency histogram.

use crate::proto::{
    io::Operation,
    latency::{self, BUCKETS},
};
use base::{cpu::PerCpu, prelude::*, sysfs::Page};

/// Reads, writes and everything else.
type Row = [Atomic<usize>; 3];

pub(crate) struct Histogram(PerCpu<[Row; BUCKETS]>);

impl Histogram {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(PerCpu::new(|| {
            [[0; 3]; BUCKETS].map(|row| row.map(Atomic::new))
        })?))
    }

    #[inline]
    pub(crate) fn record(&self, operation: Operation, nanoseconds: u64) {
        if let Some([reads, writes, others]) = self.0.local().get(latency::bucket(nanoseconds)) {
            let count = match operation {
                Operation::Read => reads,
                Operation::Write => writes,
                _ => others,
            };
            count.add(1, Relaxed);
        }
    }

    pub(crate) fn reset(&self) {
        for count in self.0.iter().flatten().flatten() {
            count.store(0, Relaxed);
        }
    }

    pub(crate) fn show(&self, page: &mut Page<'_>) -> Result {
        writeln!(page, "below_us read write other")?;
        for bucket in 0..BUCKETS {
            let mut sums = [0usize; 3];
            for row in self.0.iter().filter_map(|rows| rows.get(bucket)) {
                for (sum, count) in sums.iter_mut().zip(row) {
                    *sum = sum.wrapping_add(count.load(Relaxed));
                }
            }
            let [reads, writes, others] = sums;
            match latency::bound(bucket) {
                Some(bound) => writeln!(page, "{bound} {reads} {writes} {others}")?,
                None => writeln!(page, "inf {reads} {writes} {others}")?,
            }
        }
        Ok(())
    }
}
