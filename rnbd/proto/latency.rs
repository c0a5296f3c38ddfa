// SPDX-License-Identifier: GPL-2.0

//! The buckets of the latency histogram.

/// How many buckets there are.
pub const BUCKETS: usize = 24;

/// The bucket for a request that took `nanoseconds`.
#[inline]
pub fn bucket(nanoseconds: u64) -> usize {
    let bits = u64::BITS - (nanoseconds / 1000).leading_zeros();
    (bits as usize).min(BUCKETS - 1)
}

/// The microseconds that the requests in `bucket` stayed below. The last has no bound.
pub fn bound(bucket: usize) -> Option<u64> {
    (bucket < BUCKETS - 1).then(|| 1 << bucket)
}
