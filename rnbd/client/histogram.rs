// SPDX-License-Identifier: GPL-2.0

//! A disk's latency histogram.

use crate::proto::{
    io::Operation,
    latency::{self, BUCKETS},
};
use base::{cpu::PerCpu, prelude::*, sysfs::Page};

/// Reads, writes and everything else.
type Row = [Atomic<usize>; 3];

/// The last row has the sums of the times, in nanoseconds.
pub(crate) struct Histogram(PerCpu<[Row; BUCKETS + 1]>);

impl Histogram {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(PerCpu::new(|| {
            [[0; 3]; BUCKETS + 1].map(|row| row.map(Atomic::new))
        })?))
    }

    #[inline]
    pub(crate) fn record(&self, operation: Operation, nanoseconds: u64) {
        let [rows @ .., sums] = self.0.local();
        let column = match operation {
            Operation::Read => 0,
            Operation::Write => 1,
            _ => 2,
        };
        if let Some(row) = rows.get(latency::bucket(nanoseconds)) {
            row[column].add(1, Relaxed);
            sums[column].add(nanoseconds as usize, Relaxed);
        }
    }

    pub(crate) fn reset(&self) {
        for count in self.0.iter().flatten().flatten() {
            count.store(0, Relaxed);
        }
    }

    /// Adds a row up over all CPUs, in that `unit`.
    fn total(&self, row: usize, unit: usize) -> [usize; 3] {
        let mut sums = [0usize; 3];
        for row in self.0.iter().filter_map(|rows| rows.get(row)) {
            for (sum, count) in sums.iter_mut().zip(row) {
                *sum = sum.wrapping_add(count.load(Relaxed) / unit);
            }
        }
        sums
    }

    pub(crate) fn show_sum(&self, page: &mut Page<'_>) -> Result {
        let [reads, writes, others] = self.total(BUCKETS, 1000);
        writeln!(page, "{reads} {writes} {others}")
    }

    pub(crate) fn show(&self, page: &mut Page<'_>) -> Result {
        writeln!(page, "below_us read write other")?;
        for bucket in 0..BUCKETS {
            let [reads, writes, others] = self.total(bucket, 1);
            match latency::bound(bucket) {
                Some(bound) => writeln!(page, "{bound} {reads} {writes} {others}")?,
                None => writeln!(page, "inf {reads} {writes} {others}")?,
            }
        }
        Ok(())
    }
}
