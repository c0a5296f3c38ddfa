// SPDX-License-Identifier: GPL-2.0

//! Bios that are allocated in advance.

use core::{
    cell::UnsafeCell,
    mem::{ManuallyDrop, MaybeUninit},
    ptr,
};

use base::pages::Pages;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
    time::{delay::fsleep, Delta},
    types::Opaque,
};

use crate::{device::BlockDevice, sys, Io, Operation};

/// Where [`flush`] runs. It may wait for a device, and so must not hold up kblockd.
static FLUSHES: Atomic<*mut sys::workqueue_struct> = Atomic::new(ptr::null_mut());

/// # Safety
///
/// Must be called once, and succeed before anything else here is used.
pub(crate) unsafe fn init() -> Result {
    // SAFETY: The name is a C string.
    let queue = unsafe { sys::alloc_reclaim_queue(c"rdma_rust_flush".as_char_ptr()) };
    FLUSHES.store(queue, Relaxed);
    (!queue.is_null()).then_some(()).ok_or(ENOMEM)
}

/// # Safety
///
/// Must be called once, after [`init`] has succeeded and when no [`Pool`] is left.
pub(crate) unsafe fn exit() {
    // SAFETY: By this function's requirements, the queue exists and nobody uses it.
    unsafe { sys::destroy_workqueue(FLUSHES.load(Relaxed)) };
}

/// Takes the outcome of a bio.
pub trait Completion: Send + 'static {
    /// Runs once, in any context, hard IRQ too. The bio's slot is free again by then.
    fn done(self, result: Result);
}

/// What a bio in flight keeps alive.
struct Held<C> {
    device: Arc<BlockDevice>,
    pages: Option<Arc<Pages>>,
    completion: C,
    /// Whether a flush must follow, should the device have a write cache when the bio ends.
    flush_if_cached: bool,
}

/// # Invariants
///
/// Whoever changed `device` from null has sole access to `bio`, `vec` and `held`, until it sets it
/// back. `held` is initialised while the bio is in flight, and while `flush` is pending.
struct Slot<C> {
    /// Only compared, never dereferenced.
    device: Atomic<*mut BlockDevice>,
    /// Counts the uses that have ended.
    turn: Atomic<u32>,
    bio: Opaque<sys::bio>,
    vec: Opaque<sys::bio_vec>,
    held: UnsafeCell<MaybeUninit<Held<C>>>,
    /// Runs [`flush`]. A bio may end where no other can be submitted.
    flush: Opaque<sys::work_struct>,
}

impl<C> Slot<C> {
    /// Frees the slot.
    ///
    /// # Safety
    ///
    /// The caller must have claimed it, and must not touch it again: its pool may go at once.
    #[inline]
    unsafe fn release(this: *const Self) {
        // SAFETY: A pool outlives the claims on its slots.
        let (turn, device) = unsafe { (&(*this).turn, &(*this).device) };
        turn.store(turn.load(Relaxed).wrapping_add(1), Release);
        device.store(ptr::null_mut(), Release);
    }

    /// Waits for the end of the present use, if `matches` its device.
    fn wait(&self, matches: impl Fn(*const BlockDevice) -> bool) {
        let turn = self.turn.load(Acquire);
        // Polling keeps wake-ups, and any state that CPUs share, out of the I/O path.
        while matches(self.device.load(Acquire)) && self.turn.load(Acquire) == turn {
            fsleep(Delta::from_millis(1));
        }
    }
}

/// A fixed number of bios, each with one segment. Dropping it waits for those in flight.
///
/// It does not wait for [`Completion::done`] to return, so the exit of the module that has that
/// code must call [`base::thread::wait_for_preempted`].
pub struct Pool<C: Completion> {
    slots: KVVec<Slot<C>>,
}

// SAFETY: A slot's contents have one owner at a time, and everything in `Held` is `Send`.
unsafe impl<C: Completion> Send for Pool<C> {}
// SAFETY: As for `Send`.
unsafe impl<C: Completion> Sync for Pool<C> {}

impl<C: Completion> Pool<C> {
    /// Allocates `len` slots.
    pub fn new(len: usize) -> Result<Self> {
        let mut slots = KVVec::with_capacity(len, GFP_KERNEL)?;
        for _ in 0..len {
            slots.push_within_capacity(Slot {
                device: Atomic::new(ptr::null_mut()),
                turn: Atomic::new(0),
                bio: Opaque::uninit(),
                vec: Opaque::uninit(),
                held: UnsafeCell::new(MaybeUninit::uninit()),
                flush: Opaque::zeroed(),
            })?;
        }
        for slot in &slots {
            // SAFETY: The work is ours, and in its final place on the heap.
            unsafe { sys::bio_work_init(slot.flush.get(), Some(flush::<C>)) };
        }
        Ok(Self { slots })
    }

    /// Takes slot `index` for an I/O to `device`, unless it is taken or does not exist.
    ///
    /// Never sleeps. From here on [`Self::wait_for`] counts the I/O.
    #[inline]
    pub fn claim(&self, index: usize, device: &Arc<BlockDevice>) -> Option<Claim<'_, C>> {
        let slot = self.slots.get(index)?;
        let address = Arc::as_ptr(device).cast_mut();
        slot.device
            .cmpxchg(ptr::null_mut(), address, Acquire)
            .ok()?;
        Some(Claim {
            slot,
            device: ManuallyDrop::new(device.clone()),
        })
    }

    /// Sleeps until every I/O to `device` that was claimed before this call has ended.
    pub fn wait_for(&self, device: &BlockDevice) {
        for slot in &self.slots {
            slot.wait(|claimed| ptr::eq(claimed, device));
        }
    }
}

impl<C: Completion> Drop for Pool<C> {
    fn drop(&mut self) {
        for slot in &self.slots {
            while !slot.device.load(Acquire).is_null() {
                slot.wait(|claimed| !claimed.is_null());
            }
            // It may still be running after its bio has ended.
            //
            // SAFETY: `new` initialised the work, and this function may sleep.
            unsafe { sys::flush_work(slot.flush.get()) };
        }
    }
}

/// A slot that is taken but not yet submitted. Dropping it frees the slot.
pub struct Claim<'a, C: Completion> {
    slot: &'a Slot<C>,
    device: ManuallyDrop<Arc<BlockDevice>>,
}

impl<C: Completion> Claim<'_, C> {
    /// Starts `io`. A read or write uses `io.bytes` bytes of `data`, from its offset. May sleep.
    ///
    /// What the block layer would warn about or trust ends at once: with `EROFS` if it would
    /// change a device that is read-only or not open for writing, with `ENODEV` if the medium has
    /// changed, and otherwise with `EINVAL`.
    ///
    /// With `write_through`, a change is durable when it ends, even if the device gains a write
    /// cache meanwhile.
    #[inline]
    pub fn submit(
        self,
        io: &Io,
        write_through: bool,
        data: Option<(Arc<Pages>, usize)>,
        completion: C,
    ) {
        let (mut flags, address) = match self.check(io, data.as_ref()) {
            Ok(checked) => checked,
            Err(error) => {
                drop(self);
                return completion.done(Err(error));
            }
        };

        // The block layer drops FUA while there is no cache, and only a write can have it.
        let mut flush_if_cached = write_through && io.operation != Operation::Read && io.bytes != 0;
        if flush_if_cached && io.operation == Operation::Write && self.device.has_write_cache() {
            flags |= sys::RUST_REQ_FUA;
            flush_if_cached = false;
        }

        let mut this = ManuallyDrop::new(self);
        let slot = this.slot;
        // SAFETY: `this` is not used or dropped after this.
        let device = unsafe { ManuallyDrop::take(&mut this.device) };
        let (bio, bdev) = (slot.bio.get(), device.as_raw());
        let held = Held {
            device,
            pages: data.map(|(pages, _)| pages),
            completion,
            flush_if_cached,
        };
        // SAFETY: The claim gives sole access.
        unsafe { (*slot.held.get()).write(held) };

        let vecs = u16::from(!address.is_null());
        // SAFETY: The claim gives sole access to both structures, and `held` keeps `bdev` open.
        unsafe { sys::bio_init(bio, bdev, slot.vec.get(), vecs, flags) };
        if address.is_null() {
            // SAFETY: The bio is ours. It has a length only if its operation takes no data.
            unsafe { (*bio).bi_iter.bi_size = io.bytes };
        } else {
            // SAFETY: The bio has room for one segment. `check` found the range inside the pages,
            // which are contiguous, in the linear map, and kept by `held`.
            unsafe { sys::bio_add_virt_nofail(bio, address.cast(), io.bytes) };
        }
        // I/O schedulers index tables by the class.
        let known = io.priority >> sys::RUST_IOPRIO_CLASS_SHIFT <= sys::RUST_IOPRIO_CLASS_IDLE;
        // SAFETY: The bio is ours.
        unsafe {
            (*bio).bi_iter.bi_sector = if io.bytes == 0 { 0 } else { io.sector };
            (*bio).bi_ioprio = if known { io.priority } else { 0 };
            (*bio).bi_private = ptr::from_ref(slot).cast_mut().cast();
            (*bio).bi_end_io = Some(end_io::<C>);
        }
        // SAFETY: The bio is complete. The slot stays claimed until `end_io`, its storage is on
        // the heap and never moves, and the pool is not freed before that.
        unsafe { sys::submit_bio(bio) };
    }

    /// Returns the bio's flags, and the address of its data or null.
    #[inline]
    fn check(&self, io: &Io, data: Option<&(Arc<Pages>, usize)>) -> Result<(u32, *mut u8)> {
        let bit = |on: bool, flag: u32| u32::from(on) * flag;
        let operation = match io.operation {
            Operation::Read => sys::req_op_REQ_OP_READ,
            Operation::Write => {
                sys::req_op_REQ_OP_WRITE
                    | bit(io.fua && io.bytes != 0, sys::RUST_REQ_FUA)
                    | bit(io.preflush, sys::RUST_REQ_PREFLUSH)
            }
            // This is the only form in which a bio can ask for a flush.
            Operation::Flush => sys::req_op_REQ_OP_WRITE | sys::RUST_REQ_PREFLUSH,
            Operation::Discard => sys::req_op_REQ_OP_DISCARD,
            Operation::SecureErase => sys::req_op_REQ_OP_SECURE_ERASE,
            Operation::WriteZeroes => {
                sys::req_op_REQ_OP_WRITE_ZEROES | bit(io.no_unmap, sys::RUST_REQ_NOUNMAP)
            }
        };
        let flags = operation | bit(io.sync, sys::RUST_REQ_SYNC);

        if self.device.has_changed() {
            return Err(ENODEV);
        }
        if io.bytes == 0 && flags & sys::RUST_REQ_PREFLUSH != 0 {
            return Ok((flags, ptr::null_mut()));
        }
        let mask = u64::from(self.device.logical_block_size().wrapping_sub(1));
        let misaligned = (io.sector << 9 | u64::from(io.bytes)) & mask != 0;
        if io.bytes == 0 || io.operation == Operation::Flush || misaligned {
            return Err(EINVAL);
        }
        let writable = || self.device.is_writable() && !self.device.is_read_only();
        if io.operation != Operation::Read && !writable() {
            return Err(EROFS);
        }
        if !io.operation.has_data() {
            return Ok((flags, ptr::null_mut()));
        }
        let (pages, offset) = data.ok_or(EINVAL)?;
        let end = offset.checked_add(io.bytes as usize).ok_or(EINVAL)?;
        if end > pages.len() || offset % 512 != 0 {
            return Err(EINVAL);
        }
        Ok((flags, pages.as_ptr().wrapping_add(*offset)))
    }
}

impl<C: Completion> Drop for Claim<'_, C> {
    fn drop(&mut self) {
        // SAFETY: This is the field's last use.
        unsafe { ManuallyDrop::drop(&mut self.device) };
        // SAFETY: This is the claim, and it ends here.
        unsafe { Slot::release(self.slot) };
    }
}

/// # Safety
///
/// `bio` must have been submitted by [`Claim::submit`] or [`flush`] for this `C`, and have just
/// ended.
unsafe extern "C" fn end_io<C: Completion>(bio: *mut sys::bio) {
    // SAFETY: The block layer has handed the bio back.
    let (slot, status) = unsafe { ((*bio).bi_private.cast::<Slot<C>>(), (*bio).bi_status) };
    // SAFETY: The bio was initialised by `bio_init`, and is not used again as it is.
    unsafe { sys::bio_uninit(bio) };
    // SAFETY: The claim has passed to this call, and `submit` initialised `held`.
    let held = unsafe { (*(*slot).held.get()).assume_init_mut() };
    if core::mem::take(&mut held.flush_if_cached)
        && status == sys::RUST_BLK_STS_OK
        && held.device.has_write_cache()
    {
        // SAFETY: The work is initialised, and not pending since only the slot's owner queues it.
        // The claim passes to it, and the pool waits for both. The queue outlives all pools.
        unsafe { sys::bio_work_queue(FLUSHES.load(Relaxed), (*slot).flush.get()) };
        return;
    }
    // SAFETY: As above, and it is not used again until the next `submit`.
    let held = unsafe { (*(*slot).held.get()).assume_init_read() };
    drop((held.device, held.pages));
    // SAFETY: The claim is ours, and this is the last use of the slot.
    unsafe { Slot::release(slot) };

    held.completion.done(match status {
        sys::RUST_BLK_STS_OK => Ok(()),
        // SAFETY: The function only looks the status up.
        _ => to_result(unsafe { sys::blk_status_to_errno(status) }).and(Err(EIO)),
    });
}

/// Submits the slot's bio again, as a flush.
///
/// # Safety
///
/// `work` must be that of a `Slot<C>`, queued by [`end_io`].
unsafe extern "C" fn flush<C: Completion>(work: *mut sys::work_struct) {
    // SAFETY: By this function's requirements.
    let slot = unsafe { kernel::container_of!(Opaque::cast_from(work), Slot<C>, flush) };
    // SAFETY: The claim has passed to this call, with `held` initialised.
    let (bio, held) = unsafe { ((*slot).bio.get(), (*(*slot).held.get()).assume_init_ref()) };
    let flags = sys::req_op_REQ_OP_WRITE | sys::RUST_REQ_PREFLUSH;
    // SAFETY: The claim gives sole access to the bio, and `held` keeps the device open.
    unsafe { sys::bio_init(bio, held.device.as_raw(), ptr::null_mut(), 0, flags) };
    // SAFETY: The bio is ours.
    unsafe {
        (*bio).bi_private = slot.cast_mut().cast();
        (*bio).bi_end_io = Some(end_io::<C>);
    }
    // SAFETY: The bio is complete, and the slot stays claimed until `end_io`.
    unsafe { sys::submit_bio(bio) };
}

/// Runs `f`, and lets the block layer batch the bios that it submits. Process context only.
#[inline]
pub fn plugged(f: impl FnOnce()) {
    let plug = Opaque::<sys::blk_plug>::uninit();
    // SAFETY: The call initialises the plug, which stays in place until it is finished below.
    unsafe { sys::blk_start_plug(plug.get()) };
    f();
    // SAFETY: This task started the plug.
    unsafe { sys::blk_finish_plug(plug.get()) };
}
