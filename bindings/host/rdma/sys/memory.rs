// SPDX-License-Identifier: GPL-2.0

//! DMA mappings and regions. A DMA address is the CPU's or a bounce buffer's, and only a mapped
//! one may be used.

use super::{dma_data_direction::*, *};
use core::ffi::{c_int, c_void};
use kernel::{error::code::ENOMEM, sched};
use std::collections::BTreeMap;

const PAGE: u64 = 4096;

struct Region {
    pd: *mut ib_pd,
    most_pages: usize,
    /// It takes any list, and counts entries in place of pages.
    takes_gaps: bool,
    /// What the next registration opens.
    pieces: Vec<(u64, u32)>,
    open: Option<Opening>,
    /// The key that it was last open under.
    last_key: Option<u32>,
}

struct Opening {
    key: u32,
    start: u64,
    access: u32,
    pieces: Vec<(u64, u32)>,
}

#[derive(Default)]
struct Memory {
    mapped: BTreeMap<u64, (u64, dma_data_direction)>,
    /// By the upper 24 bits of their keys.
    regions: Vec<Option<Region>>,
}

state!(fn memory() -> Memory);

impl Memory {
    fn region(&mut self, key: u32) -> &mut Region {
        let region = self.regions.get_mut(key as usize >> 8);
        (region.and_then(Option::as_mut)).expect("a key names no region")
    }
}

/// Panics unless an adapter may move these bytes that way.
pub(super) fn check_mapped((address, len): (u64, u32), way: dma_data_direction) {
    let mapping = memory(|m| Some(*m.mapped.range(..=address).next_back()?.1));
    let allows = |(end, mapped_for)| {
        address + u64::from(len) <= end && [way, DMA_BIDIRECTIONAL].contains(&mapped_for)
    };
    assert!(
        len == 0 || mapping.is_some_and(allows),
        "an adapter uses memory that is not mapped for that"
    );
}

/// Carries out a registration.
pub(super) fn open_region(pd: *mut ib_pd, key: u32, start: u64, access: u32) {
    memory(|m| {
        let region = m.region(key);
        assert!(region.pd == pd, "registers a region of another domain");
        assert!(region.open.is_none(), "registers a region that is valid");
        region.open = Some(Opening {
            key,
            start,
            access,
            pieces: region.pieces.clone(),
        });
    });
}

/// Carries out an invalidation.
pub(super) fn close_region(pd: *mut ib_pd, key: u32) {
    memory(|m| {
        let region = m.region(key);
        let was_valid = region.open.take().is_some_and(|open| open.key == key);
        assert!(region.pd == pd && was_valid, "invalidates a bad key");
        region.last_key = Some(key);
    });
}

/// Whether `key` is the last one of a region that is closed.
pub(super) fn has_just_closed(key: u32) -> bool {
    memory(|m| m.region(key).open.is_none() && m.region(key).last_key == Some(key))
}

/// How many bytes are mapped for adapters, on all machines.
pub fn mapped_bytes() -> u64 {
    memory(|m| m.mapped.iter().map(|(start, (end, _))| end - start).sum())
}

/// Finds where a peer's write of `len` bytes goes.
pub(super) fn translate(pd: *mut ib_pd, key: u32, address: u64, len: usize) -> Vec<(u64, u32)> {
    memory(|m| {
        let region = m.region(key);
        let open = region.open.as_ref().filter(|open| {
            let writable = open.access & ib_access_flags_IB_ACCESS_REMOTE_WRITE != 0;
            region.pd == pd && open.key == key && writable && address >= open.start
        });
        let open = open.expect("an RDMA write has a bad key");
        let (mut skip, mut left, mut places) = (address - open.start, len as u64, Vec::new());
        for &(start, size) in &open.pieces {
            let skipped = skip.min(size.into());
            let part = left.min(u64::from(size) - skipped);
            places.extend((part != 0).then_some((start + skipped, part as u32)));
            (skip, left) = (skip - skipped, left - part);
        }
        assert!(left == 0, "an RDMA write goes past its region");
        places
    })
}

pub(crate) unsafe fn ib_device_try_get(_: *mut ib_device) -> bool {
    true
}

pub(crate) unsafe fn ib_device_put(_: *mut ib_device) {}

pub(crate) unsafe fn __ib_alloc_pd(_: *mut ib_device, _: u32, _: *const u8) -> *mut ib_pd {
    let local_dma_lkey = sched::below(1 << 32) as u32;
    kernel::alloc::attempt().map_or(ENOMEM.to_ptr(), |()| leak(ib_pd { local_dma_lkey }))
}

pub(crate) unsafe fn ib_dealloc_pd(_: *mut ib_pd) {
    sched::might_sleep();
}

pub(crate) unsafe fn ib_alloc_mr(pd: *mut ib_pd, kind: u32, pages: u32) -> *mut ib_mr {
    let (profile, takes_gaps) = (
        adapter::own().profile,
        kind == ib_mr_type_IB_MR_TYPE_SG_GAPS,
    );
    assert!(pages <= profile.region_pages && (profile.takes_gaps || !takes_gaps));
    if kernel::alloc::attempt().is_err() {
        return ENOMEM.to_ptr();
    }
    memory(|m| {
        let rkey = (m.regions.len() as u32) << 8;
        m.regions.push(Some(Region {
            pd,
            most_pages: pages as usize,
            takes_gaps,
            pieces: Vec::new(),
            open: None,
            last_key: None,
        }));
        leak(ib_mr { rkey, iova: 0 })
    })
}

pub(crate) unsafe fn ib_dereg_mr_user(mr: *mut ib_mr, _: *mut c_void) {
    // SAFETY: It is never freed.
    let key = unsafe { (*mr).rkey };
    memory(|m| m.regions[key as usize >> 8].take()).expect("a region is freed once");
}

pub(crate) unsafe fn ib_update_fast_reg_key(mr: *mut ib_mr, variant: u8) {
    // SAFETY: It is never freed, and the caller has it to itself.
    unsafe { (*mr).rkey = (*mr).rkey & !0xff | u32::from(variant) };
}

pub(crate) unsafe fn ib_map_mr_sg(
    mr: *mut ib_mr,
    list: *mut scatterlist,
    count: c_int,
    _: *mut u32,
    _: u32,
) -> c_int {
    // SAFETY: The caller has the region to itself, and a list of that length.
    let (mr, list) = unsafe { (&mut *mr, core::slice::from_raw_parts(list, count as usize)) };
    let end = |entry: &scatterlist| entry.dma_address + u64::from(entry.length);
    let pages =
        |entry: &scatterlist| (end(entry).div_ceil(PAGE) - entry.dma_address / PAGE) as usize;
    let joins = |pair: &[scatterlist]| end(&pair[0]) % PAGE == 0 && pair[1].dma_address % PAGE == 0;
    memory(|m| {
        let region = m.region(mr.rkey);
        assert!(region.open.is_none(), "changes a region that is valid");
        let fits = match region.takes_gaps {
            true => list.len() <= region.most_pages,
            false => {
                list.windows(2).all(joins)
                    && list.iter().map(pages).sum::<usize>() <= region.most_pages
            }
        };
        if !fits {
            return 0;
        }
        region.pieces = list.iter().map(dma_range).collect();
        mr.iova = list[0].dma_address % PAGE;
        count
    })
}

pub(crate) unsafe fn ib_dma_map_single(
    _: *mut ib_device,
    start: *mut c_void,
    len: usize,
    way: dma_data_direction,
) -> u64 {
    let start = start as u64;
    let old = memory(|m| m.mapped.insert(start, (start + len as u64, way)));
    assert!(old.is_none(), "memory is mapped twice");
    start
}

pub(crate) unsafe fn ib_dma_mapping_error(_: *mut ib_device, _: u64) -> c_int {
    0
}

pub(crate) unsafe fn ib_dma_unmap_single(
    _: *mut ib_device,
    start: u64,
    len: usize,
    way: dma_data_direction,
) {
    let old = memory(|m| m.mapped.remove(&start));
    assert!(old == Some((start + len as u64, way)), "a bad unmap");
}

pub(crate) unsafe fn ib_dma_map_sg(
    device: *mut ib_device,
    list: *mut scatterlist,
    count: c_int,
    way: dma_data_direction,
) -> c_int {
    // SAFETY: The caller has a list of that length.
    for entry in unsafe { core::slice::from_raw_parts_mut(list, count as usize) } {
        entry.dma_address = match adapter::own().bounces {
            // SAFETY: And each entry is memory that it may lend.
            true => unsafe { bounce::take(entry.address, entry.length) },
            false => entry.address,
        };
        // SAFETY: So is its bounce buffer.
        unsafe { ib_dma_map_single(device, entry.dma_address as _, entry.length as _, way) };
    }
    count
}

pub(crate) unsafe fn ib_dma_unmap_sg(
    device: *mut ib_device,
    list: *mut scatterlist,
    count: c_int,
    way: dma_data_direction,
) {
    // SAFETY: The caller has a list of that length.
    for entry in unsafe { core::slice::from_raw_parts(list, count as usize) } {
        // SAFETY: And it has mapped each entry.
        unsafe { ib_dma_unmap_single(device, entry.dma_address, entry.length as _, way) };
        if entry.dma_address != entry.address {
            // SAFETY: The memory is still lent, and writable unless it was only to be read.
            unsafe { bounce::give_back(entry.dma_address, way != DMA_TO_DEVICE) };
        }
    }
}

pub(crate) use ib_dma_sync_single_for_cpu as ib_dma_sync_single_for_device;

/// The parameter `bounce` of the bindings is what makes a missing sync show.
pub(crate) unsafe fn ib_dma_sync_single_for_cpu(
    _: *mut ib_device,
    start: u64,
    len: usize,
    way: dma_data_direction,
) {
    check_mapped((start, len as u32), way);
}

pub(crate) unsafe fn sg_set_buf(entry: *mut scatterlist, start: *const c_void, len: u32) {
    // SAFETY: The caller has the entry to itself.
    unsafe { ((*entry).address, (*entry).length) = (start as u64, len) };
}

pub(crate) unsafe fn sg_set_page(
    entry: *mut scatterlist,
    page: *mut kernel::bindings::page,
    len: u32,
    offset: u32,
) {
    // SAFETY: The caller has the entry to itself. A page is named by its address.
    unsafe { sg_set_buf(entry, (page as usize + offset as usize) as _, len) };
}

pub(crate) unsafe fn sg_mark_end(_: *mut scatterlist) {}

pub(crate) fn dma_range(entry: &scatterlist) -> (u64, u32) {
    (entry.dma_address, entry.length)
}

pub(crate) fn set_dma_range(entry: &mut scatterlist, address: u64, length: u32) {
    (entry.dma_address, entry.length) = (address, length);
}
