// SPDX-License-Identifier: GPL-2.0

//! The C functions that the shared files call.

#![allow(non_camel_case_types)]

use core::{alloc::Layout, ffi::c_void, ptr};
use kernel::{page::PAGE_SIZE, sched};

#[derive(Default)]
pub(crate) struct sysinfo {
    pub(crate) totalram: usize,
    pub(crate) mem_unit: u32,
}

pub(crate) unsafe fn si_meminfo(info: &mut sysinfo) {
    (info.totalram, info.mem_unit) = (1 << 20, PAGE_SIZE as u32);
}

fn pages(len: usize) -> Layout {
    Layout::from_size_align(len, PAGE_SIZE).expect("a length that fits")
}

pub(crate) unsafe fn alloc_zeroed_pages_exact(len: usize) -> *mut c_void {
    match kernel::alloc::attempt() {
        // SAFETY: `Pages` asks for no empty allocation.
        Ok(()) => unsafe { std::alloc::alloc_zeroed(pages(len)) }.cast(),
        Err(_) => ptr::null_mut(),
    }
}

pub(crate) unsafe fn free_pages_exact(start: *mut c_void, len: usize) {
    // SAFETY: The caller gives back what `alloc_zeroed_pages_exact` gave it.
    unsafe { std::alloc::dealloc(start.cast(), pages(len)) };
}

pub(crate) use memmove as memcpy;

pub(crate) unsafe fn memmove(to: *mut c_void, from: *const c_void, len: usize) {
    sched::point();
    // SAFETY: As in C.
    unsafe { ptr::copy(from.cast::<u8>(), to.cast(), len) };
}

pub(crate) use num_online_cpus as num_possible_cpus;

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

pub(crate) use ktime_get as ktime_get_real;

pub(crate) unsafe fn ktime_get() -> i64 {
    sched::now() as i64
}

pub(crate) unsafe fn synchronize_rcu_expedited() {
    sched::grace_period();
}
