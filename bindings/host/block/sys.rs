// SPDX-License-Identifier: GPL-2.0

//! The part of the block layer that `bindings/block/bio.rs` calls, over [`crate::storage`].

#![allow(non_camel_case_types, non_upper_case_globals)]

use crate::{
    storage::{Storage, Transfer},
    Operation,
};
use core::{ffi::c_void, ptr};
use kernel::sched::{self, Atomically};

pub(crate) type block_device = Storage;
pub(crate) type bio_vec = (*mut u8, usize);
pub(crate) type blk_plug = ();
pub(crate) type workqueue_struct = ();
pub(crate) type work_struct = Option<Work>;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Work(unsafe extern "C" fn(*mut work_struct));

pub(crate) const req_op_REQ_OP_READ: u32 = 0;
pub(crate) const req_op_REQ_OP_WRITE: u32 = 1;
pub(crate) const req_op_REQ_OP_DISCARD: u32 = 3;
pub(crate) const req_op_REQ_OP_SECURE_ERASE: u32 = 5;
pub(crate) const req_op_REQ_OP_WRITE_ZEROES: u32 = 9;
pub(crate) const RUST_REQ_OP_MASK: u32 = 0xff;
pub(crate) const RUST_REQ_SYNC: u32 = 1 << 8;
pub(crate) const RUST_REQ_FUA: u32 = 1 << 9;
pub(crate) const RUST_REQ_PREFLUSH: u32 = 1 << 10;
pub(crate) const RUST_REQ_NOUNMAP: u32 = 1 << 11;
pub(crate) const RUST_REQ_IDLE: u32 = 1 << 12;
pub(crate) const RUST_REQ_NOWAIT: u32 = 1 << 13;
pub(crate) const RUST_IOPRIO_CLASS_SHIFT: u16 = 13;
pub(crate) const RUST_IOPRIO_CLASS_IDLE: u16 = 3;
pub(crate) const RUST_BLK_STS_OK: i32 = 0;
pub(crate) const RUST_BLK_STS_AGAIN: i32 = -11;
pub(crate) const RUST_BLK_STS_NOTSUPP: i32 = -95;

pub(crate) struct bvec_iter {
    pub(crate) bi_sector: u64,
    pub(crate) bi_size: u32,
}

pub(crate) struct bio {
    storage: &'static Storage,
    flags: u32,
    vecs: *mut bio_vec,
    count: usize,
    pub(crate) bi_next: *mut bio,
    pub(crate) bi_iter: bvec_iter,
    pub(crate) bi_ioprio: u16,
    pub(crate) bi_status: i32,
    pub(crate) bi_private: *mut c_void,
    pub(crate) bi_end_io: Option<unsafe extern "C" fn(*mut bio)>,
}

pub(crate) unsafe fn bio_init(
    bio: *mut bio,
    to: *mut block_device,
    vecs: *mut bio_vec,
    _: u16,
    flags: u32,
) {
    let new = bio {
        // SAFETY: Storage is never freed.
        storage: unsafe { &*to },
        flags,
        vecs,
        count: 0,
        bi_next: ptr::null_mut(),
        bi_iter: bvec_iter {
            bi_sector: 0,
            bi_size: 0,
        },
        bi_ioprio: 0,
        bi_status: RUST_BLK_STS_OK,
        bi_private: ptr::null_mut(),
        bi_end_io: None,
    };
    // SAFETY: The caller has the bio to itself.
    unsafe { bio.write(new) };
}

pub(crate) unsafe fn bio_add_virt_nofail(bio: *mut bio, data: *mut c_void, len: u32) {
    // SAFETY: The caller has the bio to itself.
    let bio = unsafe { &mut *bio };
    // SAFETY: And it has room for another segment.
    unsafe { bio.vecs.add(bio.count).write((data.cast(), len as usize)) };
    bio.count += 1;
    bio.bi_iter.bi_size += len;
}

pub(crate) unsafe fn bio_uninit(_: *mut bio) {}

pub(crate) unsafe fn submit_bio(raw: *mut bio) {
    // SAFETY: The bio is the block layer's until its end.
    let bio = unsafe { &*raw };
    let (storage, end) = (bio.storage, bio.bi_end_io.expect("a way to end"));
    let segment = |n| {
        // SAFETY: `bio_add_virt_nofail` has filled that many.
        let (start, len) = unsafe { *bio.vecs.add(n) };
        ptr::slice_from_raw_parts_mut(start, len)
    };
    let transfer = Transfer {
        operation: match bio.flags & RUST_REQ_OP_MASK {
            req_op_REQ_OP_READ => Operation::Read,
            req_op_REQ_OP_WRITE => Operation::Write,
            req_op_REQ_OP_DISCARD => Operation::Discard,
            req_op_REQ_OP_SECURE_ERASE => Operation::SecureErase,
            req_op_REQ_OP_WRITE_ZEROES => Operation::WriteZeroes,
            other => panic!("no bio may have operation {other}"),
        },
        sector: bio.bi_iter.bi_sector as usize,
        bytes: bio.bi_iter.bi_size as usize,
        data: (0..bio.count).map(segment).collect(),
        fua: bio.flags & RUST_REQ_FUA != 0,
        preflush: bio.flags & RUST_REQ_PREFLUSH != 0,
    };
    if bio.flags & RUST_REQ_NOWAIT != 0 && storage.is_full() {
        // SAFETY: The bio is the block layer's until this call.
        return unsafe {
            (*raw).bi_status = RUST_BLK_STS_AGAIN;
            end(raw);
        };
    }
    let tag = storage.take_tag();
    sched::spawn(sched::host(), "bio", move || {
        // SAFETY: A bio's memory stays until its end.
        let result = unsafe { storage.execute(tag, &transfer) };
        let _interrupt = Atomically::begin();
        // SAFETY: The bio is the block layer's until this call.
        unsafe {
            (*raw).bi_status = result.map_or_else(|error| error.to_errno(), |()| RUST_BLK_STS_OK);
            end(raw);
        }
    });
    sched::point();
}

pub(crate) unsafe fn blk_status_to_errno(status: i32) -> i32 {
    status
}

pub(crate) unsafe fn bio_work_init(
    work: *mut work_struct,
    f: Option<unsafe extern "C" fn(*mut work_struct)>,
) {
    // SAFETY: The caller has the work item to itself.
    unsafe { work.write(f.map(Work)) };
}

pub(crate) unsafe fn bio_work_queue(_: *mut workqueue_struct, work: *mut work_struct) {
    // SAFETY: The item stays until its function runs.
    let run = move || unsafe { (*work).expect("a function").0(work) };
    sched::spawn(sched::host(), "submit", run);
}

pub(crate) unsafe fn alloc_reclaim_queue(_: *const u8) -> *mut workqueue_struct {
    ptr::dangling_mut()
}

pub(crate) unsafe fn destroy_workqueue(_: *mut workqueue_struct) {}

pub(crate) unsafe fn blk_start_plug(_: *mut blk_plug) {
    sched::might_sleep();
}

pub(crate) unsafe fn blk_finish_plug(_: *mut blk_plug) {}
