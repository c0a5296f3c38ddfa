// SPDX-License-Identifier: GPL-2.0

//! CPU numbers and per-CPU data.

use kernel::{cpu::CpuId, prelude::*};

use crate::sys;

/// Returns the running CPU, which is below [`ids`]. Any context.
///
/// A task that can be preempted may be elsewhere by the time it uses the answer.
#[inline]
pub fn current() -> usize {
    CpuId::current().as_u32() as usize
}

/// Returns one more than the highest CPU number.
#[inline]
pub fn ids() -> usize {
    kernel::cpu::nr_cpu_ids() as usize
}

/// Returns how many CPUs are online.
pub fn online() -> usize {
    // SAFETY: It has no requirements.
    unsafe { sys::num_online_cpus() as usize }
}

#[cfg_attr(any(CONFIG_PPC64, CONFIG_S390), repr(align(256)))]
#[cfg_attr(not(any(CONFIG_PPC64, CONFIG_S390)), repr(align(64)))]
struct CacheLine<T>(T);

/// One `T` for each CPU number, each in cache lines of its own.
///
/// Any CPU may reach any value, so `T` is usually made of atomics.
///
/// # Invariants
///
/// The vector has [`ids`] elements.
pub struct PerCpu<T>(KVec<CacheLine<T>>);

impl<T> PerCpu<T> {
    /// Calls `make` for each CPU number, in order. Sleeps.
    pub fn new(mut make: impl FnMut() -> T) -> Result<Self> {
        let mut values = KVec::with_capacity(ids(), GFP_KERNEL)?;
        for _ in 0..ids() {
            values.push(CacheLine(make()), GFP_KERNEL)?;
        }
        // INVARIANT: `ids()` does not change after boot.
        Ok(Self(values))
    }

    /// Returns the value of the [`current()`] CPU.
    #[inline]
    pub fn local(&self) -> &T {
        // SAFETY: `current()` is below `ids()`, which is the length by the type invariant.
        unsafe { &self.0.get_unchecked(current()).0 }
    }

    /// Returns the value of `cpu`.
    #[inline]
    pub fn get(&self, cpu: usize) -> Option<&T> {
        self.0.get(cpu).map(|line| &line.0)
    }

    /// Returns the values by CPU number.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &T> + Clone {
        self.0.iter().map(|line| &line.0)
    }
}
