// SPDX-License-Identifier: GPL-2.0

//! The C functions that the shared files call.

#![allow(non_camel_case_types)]

use core::{cell::Cell, ffi::c_void, ptr};
use kernel::{page::PAGE_SIZE, sched};

#[derive(Default)]
pub(crate) struct sysinfo {
    pub(crate) totalram: usize,
    pub(crate) mem_unit: u32,
}

pub(crate) unsafe fn si_meminfo(info: &mut sysinfo) {
    (info.totalram, info.mem_unit) = (1 << 20, PAGE_SIZE as u32);
}

/// Pages come from untouched memory and are never used again, so only those that a run writes cost
/// anything. Most of a mailbox or a chunk stays zero.
pub(crate) unsafe fn alloc_zeroed_pages_exact(len: usize) -> *mut c_void {
    const SUPPLY: usize = 64 << 20;
    thread_local!(static FRESH: Cell<&'static mut [u8]> = Cell::default());

    if kernel::alloc::attempt_pages(len).is_err() {
        return ptr::null_mut();
    }
    let mut fresh = FRESH.take();
    if fresh.len() < len + PAGE_SIZE {
        fresh = vec![0; SUPPLY.max(len + PAGE_SIZE)].leak();
    }
    let gap = fresh.as_ptr().align_offset(PAGE_SIZE);
    let (pages, rest) = fresh[gap..].split_at_mut(len);
    FRESH.set(rest);
    pages.as_mut_ptr().cast()
}

pub(crate) unsafe fn free_pages_exact(_: *mut c_void, _: usize) {}

pub(crate) use memmove as memcpy;

pub(crate) unsafe fn memmove(to: *mut c_void, from: *const c_void, len: usize) {
    sched::point();
    // SAFETY: As in C. No task runs while the slices are used.
    let bytes =
        |start: *const c_void| unsafe { core::slice::from_raw_parts(start.cast::<u8>(), len) };
    // A new bounce buffer gets a copy of zeros, which would touch all its pages.
    if len > PAGE_SIZE && bytes(to) == bytes(from) {
        return;
    }
    // SAFETY: As in C.
    unsafe { ptr::copy(from.cast::<u8>(), to.cast(), len) };
}

pub(crate) unsafe fn num_online_cpus() -> u32 {
    sched::cpus()
}

pub(crate) unsafe fn get_random_u32() -> u32 {
    sched::below(1 << 32) as u32
}

pub(crate) unsafe fn get_random_bytes(to: *mut c_void, len: usize) {
    for n in 0..len {
        // SAFETY: As in C.
        unsafe { to.cast::<u8>().add(n).write(sched::below(256) as u8) };
    }
}

pub(crate) unsafe fn wait_for_random_bytes() -> i32 {
    sched::might_sleep();
    0
}

pub(crate) use ktime_get as ktime_get_real;

pub(crate) unsafe fn ktime_get() -> i64 {
    sched::now() as i64
}

pub(crate) unsafe fn coarse_ms() -> u64 {
    1 + sched::now() / (4 * sched::MS) * 4
}

pub(crate) unsafe fn synchronize_rcu_expedited() {
    sched::grace_period();
}

pub(crate) use synchronize_rcu_expedited as synchronize_rcu;
