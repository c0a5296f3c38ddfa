// SPDX-License-Identifier: GPL-2.0

//! Bios that are allocated in advance.

use core::{
    cell::UnsafeCell,
    mem::{ManuallyDrop, MaybeUninit},
};

use base::{
    scatter::{Scatter, MAX_PIECES},
    time::coarse_ms,
};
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

pub use crate::submitter::{plugged, Submitter};
use crate::{device::BlockDevice, sys, Io, Operation};

/// Takes the outcome of a bio.
pub trait Completion: Send + 'static {
    /// What its [`Submitter`] is made with.
    type Target: Send + Sync + 'static;

    /// Runs once, in any context, hard IRQ too. The bio's slot is free again by then.
    fn done(self, result: Result);
}

/// What a bio is built from. The block layer changes the bio, which may have to be built again.
struct Shape {
    flags: u32,
    sector: u64,
    bytes: u32,
    priority: u16,
    /// With an offset at which it has `bytes`.
    data: Option<(Arc<Scatter>, usize)>,
}

impl Shape {
    /// This is the only form in which a bio can ask for a flush.
    const FLUSH: Self = Self {
        flags: sys::req_op_REQ_OP_WRITE | sys::RUST_REQ_PREFLUSH,
        sector: 0,
        bytes: 0,
        priority: 0,
        data: None,
    };
}

/// What a bio in flight keeps alive.
struct Held<C: Completion> {
    submitter: Arc<Submitter<C::Target>>,
    shape: Shape,
    completion: C,
    /// The bio has `REQ_NOWAIT`.
    tentative: bool,
    /// Whether a flush must follow, should the device have a write cache when the bio ends.
    flush_if_cached: bool,
}

/// # Invariants
///
/// Whoever changed `owner` from zero has sole access to `bio`, `vecs` and `held`, until it sets it
/// back. `held` is initialised while the bio is deferred or in flight.
struct Slot<C: Completion> {
    /// That of the [`Submitter`].
    owner: Atomic<usize>,
    /// When it was claimed, by [`coarse_ms`], or zero.
    since: Atomic<u64>,
    held: UnsafeCell<MaybeUninit<Held<C>>>,
    bio: Opaque<sys::bio>,
    vecs: Opaque<[sys::bio_vec; MAX_PIECES]>,
}

impl<C: Completion> Slot<C> {
    /// Frees the slot.
    ///
    /// # Safety
    ///
    /// The caller must have claimed it, and must not touch it again: its pool may go at once.
    #[inline]
    unsafe fn release(this: *const Self) {
        // SAFETY: A pool outlives the claims on its slots.
        let (since, owner) = unsafe { (&(*this).since, &(*this).owner) };
        since.store(0, Relaxed);
        owner.store(0, Release);
    }

    /// Builds the bio that `held` describes, and submits or defers it.
    ///
    /// # Safety
    ///
    /// The caller must have the claim, with `held` initialised and the bio not in use. It passes
    /// both on. If the bio is tentative, this must be process context.
    #[inline(always)]
    unsafe fn start(this: *const Self) {
        // SAFETY: By the caller's promise.
        let (bio, vecs, held) = unsafe {
            let held = (*(*this).held.get()).assume_init_ref();
            ((*this).bio.get(), (*this).vecs.get().cast(), held)
        };
        let (shape, bdev) = (&held.shape, held.submitter.device.as_raw());
        let flags = shape.flags | (u32::from(held.tentative) * sys::RUST_REQ_NOWAIT);
        let count = u16::from(shape.data.is_some()) * MAX_PIECES as u16;
        // SAFETY: The claim gives sole access to both structures, and `held` keeps `bdev` open.
        unsafe { sys::bio_init(bio, bdev, vecs, count, flags) };
        if let Some((data, offset)) = &shape.data {
            // It cannot fail, since the range has been checked.
            let _ = data.each_part(*offset..offset + shape.bytes as usize, |piece, _, part| {
                let address = piece.as_ptr().wrapping_add(part.start);
                // SAFETY: The bio has room for every piece. The part is inside its piece, which is
                // contiguous, in the linear map, and kept by `held`.
                unsafe { sys::bio_add_virt_nofail(bio, address.cast(), part.len() as u32) };
                Ok(())
            });
        } else {
            // SAFETY: The bio is ours. It has a length only if its operation takes no data.
            unsafe { (*bio).bi_iter.bi_size = shape.bytes };
        }
        // SAFETY: The bio is ours.
        unsafe {
            (*bio).bi_iter.bi_sector = shape.sector;
            (*bio).bi_ioprio = shape.priority;
            (*bio).bi_private = this.cast_mut().cast();
            (*bio).bi_end_io = Some(end_io::<C>);
        }
        if held.tentative {
            // SAFETY: The bio is complete. The slot stays claimed until `end_io`, its storage is
            // on the heap and never moves, and the pool is not freed before that.
            unsafe { sys::submit_bio(bio) };
        } else {
            // SAFETY: As above.
            unsafe { Submitter::defer(held.submitter.clone(), bio) };
        }
    }
}

/// A fixed number of bios. Dropping it waits for those in flight.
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
                owner: Atomic::new(0),
                since: Atomic::new(0),
                held: UnsafeCell::new(MaybeUninit::uninit()),
                bio: Opaque::uninit(),
                vecs: Opaque::uninit(),
            })?;
        }
        Ok(Self { slots })
    }

    /// Takes slot `index` for an I/O through `submitter`, unless it is taken or does not exist.
    ///
    /// Never sleeps.
    #[inline]
    pub fn claim(
        &self,
        index: usize,
        submitter: &Arc<Submitter<C::Target>>,
    ) -> Option<Claim<'_, C>> {
        let slot = self.slots.get(index)?;
        slot.owner.cmpxchg(0, submitter.owner, Acquire).ok()?;
        slot.since.store(coarse_ms(), Release);
        Some(Claim {
            slot,
            submitter: ManuallyDrop::new(submitter.clone()),
        })
    }

    /// The age of the oldest I/O through a [`Submitter`] of that `owner`, or zero.
    pub fn oldest_ms(&self, owner: usize) -> u64 {
        let own = (self.slots.iter()).filter(|slot| slot.owner.load(Acquire) == owner);
        let times = own.map(|slot| slot.since.load(Acquire));
        let oldest = times.filter(|since| *since != 0).min();
        oldest.map_or(0, |since| coarse_ms().saturating_sub(since))
    }
}

impl<C: Completion> Drop for Pool<C> {
    fn drop(&mut self) {
        for slot in &self.slots {
            // Polling keeps wake-ups, and any state that CPUs share, out of the I/O path.
            while slot.owner.load(Acquire) != 0 {
                fsleep(Delta::from_millis(1));
            }
        }
    }
}

/// A slot that is taken but not yet submitted. Dropping it frees the slot.
pub struct Claim<'a, C: Completion> {
    slot: &'a Slot<C>,
    submitter: ManuallyDrop<Arc<Submitter<C::Target>>>,
}

impl<C: Completion> Claim<'_, C> {
    /// Starts `io`. A read or write uses `io.bytes` bytes of `data`, from its offset.
    ///
    /// It is for process context, but does not wait for the device, however stuck that is.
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
        data: Option<(Arc<Scatter>, usize)>,
        completion: C,
    ) {
        let mut shape = match self.check(io, data) {
            Ok(shape) => shape,
            Err(error) => {
                drop(self);
                return completion.done(Err(error));
            }
        };

        // The block layer drops FUA while there is no cache, and only a write can have it.
        let (device, writes) = (&self.submitter.device, io.operation == Operation::Write);
        let mut flush_if_cached = write_through && io.operation != Operation::Read && io.bytes != 0;
        if flush_if_cached && writes && device.has_write_cache() {
            shape.flags |= sys::RUST_REQ_FUA;
            flush_if_cached = false;
        }
        // Writeback throttling sleeps in spite of `REQ_NOWAIT`, but not for these.
        let unthrottled = io.operation == Operation::Read || (writes && io.sync && !io.preflush);
        let tentative = unthrottled && self.submitter.is_ready();

        let mut this = ManuallyDrop::new(self);
        let held = Held {
            // SAFETY: `this` is not dropped, and the field is not used after this.
            submitter: unsafe { ManuallyDrop::take(&mut this.submitter) },
            shape,
            completion,
            tentative,
            flush_if_cached,
        };
        // SAFETY: The claim gives sole access.
        unsafe { (*this.slot.held.get()).write(held) };
        // SAFETY: The claim is ours and ends here, and this is process context.
        unsafe { Slot::start(this.slot) };
    }

    #[inline]
    fn check(&self, io: &Io, data: Option<(Arc<Scatter>, usize)>) -> Result<Shape> {
        let bit = |on: bool, flag: u32| u32::from(on) * flag;
        let operation = match io.operation {
            Operation::Read => sys::req_op_REQ_OP_READ,
            Operation::Write => {
                sys::req_op_REQ_OP_WRITE
                    | bit(io.fua && io.bytes != 0, sys::RUST_REQ_FUA)
                    | bit(io.preflush, sys::RUST_REQ_PREFLUSH)
                    | bit(io.sync, sys::RUST_REQ_IDLE)
            }
            Operation::Flush => Shape::FLUSH.flags,
            Operation::Discard => sys::req_op_REQ_OP_DISCARD,
            Operation::SecureErase => sys::req_op_REQ_OP_SECURE_ERASE,
            Operation::WriteZeroes => {
                sys::req_op_REQ_OP_WRITE_ZEROES | bit(io.no_unmap, sys::RUST_REQ_NOUNMAP)
            }
        };
        // I/O schedulers index tables by the class.
        let known = io.priority >> sys::RUST_IOPRIO_CLASS_SHIFT <= sys::RUST_IOPRIO_CLASS_IDLE;
        let mut shape = Shape {
            flags: operation | bit(io.sync, sys::RUST_REQ_SYNC),
            sector: if io.bytes == 0 { 0 } else { io.sector },
            bytes: io.bytes,
            priority: if known { io.priority } else { 0 },
            data: None,
        };

        let device = &self.submitter.device;
        if device.has_changed() {
            return Err(ENODEV);
        }
        if io.bytes == 0 && shape.flags & sys::RUST_REQ_PREFLUSH != 0 {
            return Ok(shape);
        }
        let mask = u64::from(device.logical_block_size().wrapping_sub(1));
        let misaligned = (io.sector << 9 | u64::from(io.bytes)) & mask != 0;
        if io.bytes == 0 || io.operation == Operation::Flush || misaligned {
            return Err(EINVAL);
        }
        let writable = || device.is_writable() && !device.is_read_only();
        if io.operation != Operation::Read && !writable() {
            return Err(EROFS);
        }
        if io.operation.has_data() {
            let fits = |(data, offset): &(Arc<Scatter>, usize)| {
                offset.saturating_add(io.bytes as usize) <= data.size() && offset % 512 == 0
            };
            shape.data = Some(data.filter(fits).ok_or(EINVAL)?);
        }
        Ok(shape)
    }
}

impl<C: Completion> Drop for Claim<'_, C> {
    fn drop(&mut self) {
        // SAFETY: This is the field's last use.
        unsafe { ManuallyDrop::drop(&mut self.submitter) };
        // SAFETY: This is the claim, and it ends here.
        unsafe { Slot::release(self.slot) };
    }
}

/// # Safety
///
/// `bio` must have been started by [`Slot::start`] for this `C`, and have just ended.
unsafe extern "C" fn end_io<C: Completion>(bio: *mut sys::bio) {
    // SAFETY: The block layer has handed the bio back.
    let (slot, status) = unsafe { ((*bio).bi_private.cast::<Slot<C>>(), (*bio).bi_status) };
    // SAFETY: The bio was initialised by `bio_init`, and is not used again as it is.
    unsafe { sys::bio_uninit(bio) };
    // SAFETY: The claim has passed to this call, with `held` initialised.
    let held = unsafe { (*(*slot).held.get()).assume_init_mut() };
    // A table reload can take `REQ_NOWAIT` away between the look and the submission.
    let refused = core::mem::take(&mut held.tentative)
        && matches!(status, sys::RUST_BLK_STS_AGAIN | sys::RUST_BLK_STS_NOTSUPP);
    let flushes = !refused
        && core::mem::take(&mut held.flush_if_cached)
        && status == sys::RUST_BLK_STS_OK
        && held.submitter.device.has_write_cache();
    if flushes {
        held.shape = Shape::FLUSH;
    }
    if refused || flushes {
        // SAFETY: The claim is ours, the bio has ended, and the next one is not tentative.
        return unsafe { restart(slot) };
    }
    // SAFETY: As above, and it is not used again until the next `submit`.
    let held = unsafe { (*(*slot).held.get()).assume_init_read() };
    let status = match status {
        sys::RUST_BLK_STS_OK => status,
        _ if is_withdrawn(&held.shape, &held.submitter.device) => sys::RUST_BLK_STS_NOTSUPP,
        _ => status,
    };
    drop((held.submitter, held.shape));
    // SAFETY: The claim is ours, and this is the last use of the slot.
    unsafe { Slot::release(slot) };

    held.completion.done(match status {
        sys::RUST_BLK_STS_OK => Ok(()),
        // SAFETY: The function only looks the status up.
        _ => to_result(unsafe { sys::blk_status_to_errno(status) }).and(Err(EIO)),
    });
}

/// A SCSI disk learns only from a failure that it cannot write zeroes, and then says so in its
/// limits. Whoever asked must hear that, to write them as data instead.
#[cold]
fn is_withdrawn(shape: &Shape, device: &BlockDevice) -> bool {
    shape.flags & sys::RUST_REQ_OP_MASK == sys::req_op_REQ_OP_WRITE_ZEROES
        && device.limits().max_write_zeroes_sectors == 0
}

/// # Safety
///
/// As for [`Slot::start`].
#[cold]
unsafe fn restart<C: Completion>(slot: *const Slot<C>) {
    // SAFETY: By the caller's promise.
    unsafe { Slot::start(slot) };
}
