// SPDX-License-Identifier: GPL-2.0

//! Requests, from dispatch to their end.

use core::{
    marker::PhantomData,
    ops::Deref,
    ptr::{self, NonNull},
};

use base::payload::{Lender, Payload, Segment};
use kernel::{prelude::*, sync::atomic::Relaxed};

use super::{node::Node, queue_data::QueueData, Driver, Outcome};
use crate::{sys, Io, Operation};

/// What follows each `struct request`.
#[repr(C)]
pub(super) struct Private<N> {
    /// Set by [`Request::lend`].
    note: N,
    /// Set for a request that ends on another CPU.
    status: sys::blk_status_t,
    /// Set while the request has `RQF_DONTPREP`, which blk-mq clears when it is reused.
    mark: u32,
}

#[inline]
fn private<D: Driver>(request: *mut sys::request) -> *mut Private<D::Note> {
    const { assert!(align_of::<Private<D::Note>>() <= align_of::<sys::request>()) };
    request.wrapping_add(1).cast()
}

/// Ties a [`Verdict`] to its [`Request`]: the lifetime can neither shrink nor grow.
type Brand<'r> = PhantomData<fn(&'r ()) -> &'r ()>;

/// A view of a request.
///
/// # Invariants
///
/// The request is a [`Disk`](super::Disk)'s, and belongs to the driver while this value exists.
pub struct Command<'r> {
    raw: NonNull<sys::request>,
    brand: Brand<'r>,
}

impl Command<'_> {
    #[inline]
    fn flags(&self) -> sys::blk_opf_t {
        // SAFETY: By the type invariant.
        unsafe { (*self.raw.as_ptr()).cmd_flags }
    }

    #[inline]
    fn bytes(&self) -> u32 {
        // SAFETY: By the type invariant.
        unsafe { sys::blk_rq_bytes(self.raw.as_ptr()) }
    }

    /// Describes the request, unless its operation is none of [`Operation`].
    #[inline]
    pub fn io(&self) -> Option<Io> {
        let flags = self.flags();
        let operation = operation_of(flags)?;
        let raw = self.raw.as_ptr();
        // SAFETY: By the type invariant.
        let (sector, bio) = unsafe { (sys::blk_rq_pos(raw), (*raw).bio) };
        let sync = sys::RUST_REQ_SYNC | sys::RUST_REQ_FUA | sys::RUST_REQ_PREFLUSH;
        Some(Io {
            operation,
            sector: match operation {
                Operation::Flush => 0,
                _ => sector,
            },
            bytes: self.bytes(),
            // SAFETY: A request's bios live as long as it does.
            priority: NonNull::new(bio).map_or(0, |bio| unsafe { (*bio.as_ptr()).bi_ioprio }),
            sync: operation == Operation::Read || flags & sync != 0,
            fua: flags & sys::RUST_REQ_FUA != 0,
            preflush: flags & sys::RUST_REQ_PREFLUSH != 0,
            no_unmap: operation == Operation::WriteZeroes && flags & sys::RUST_REQ_NOUNMAP != 0,
        })
    }

    /// Whether its submitter has another way to go, and prefers an error to a wait.
    pub fn fails_fast(&self) -> bool {
        let (raw, flags) = (self.raw.as_ptr(), self.flags());
        if flags & sys::RUST_REQ_RAHEAD == 0 {
            return flags & sys::RUST_REQ_FAILFAST_MASK != 0;
        }
        // blk-mq marks all readahead so, yet md would count its failure against the disk. It is
        // meant only if the bio says so too, or the request is dm-multipath's clone.
        //
        // SAFETY: By the type invariant, and a request's bios live as long as it does.
        let (is_clone, bio) = unsafe { ((*raw).end_io.is_some(), NonNull::new((*raw).bio)) };
        // SAFETY: As above.
        let bio_flags = bio.map_or(0, |bio| unsafe { (*bio.as_ptr()).bi_opf });
        is_clone || bio_flags & sys::RUST_REQ_FAILFAST_MASK != 0
    }

    /// Returns when the request entered the block layer, on the clock of [`base::time::now_ns`].
    ///
    /// The block layer keeps that time for most requests, unless `queue/iostats` is off.
    #[inline]
    pub fn start_time_ns(&self) -> Option<u64> {
        let raw = self.raw.as_ptr();
        // SAFETY: By the type invariant.
        unsafe { ((*raw).rq_flags & sys::RUST_RQF_IO_STAT != 0).then(|| (*raw).start_time_ns) }
    }

    /// Returns the disk's [tenancy](super::Disk::tenancy).
    pub fn tenancy(&self) -> u32 {
        // SAFETY: By the type invariant, and a disk outlives its requests.
        let node = unsafe { Node::of((*(*self.raw.as_ptr()).q).disk) };
        node.tenancy.load(Relaxed)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Fate {
    Taken,
    Failed(sys::blk_status_t),
    Busy,
    Later,
}

/// Proof that a [`Request`] has been dealt with.
#[must_use]
pub struct Verdict<'r> {
    pub(super) fate: Fate,
    brand: Brand<'r>,
}

/// A request that [`Driver::queue`] must deal with before it returns.
pub struct Request<'r, D: Driver> {
    command: Command<'r>,
    started: bool,
    driver: PhantomData<D>,
}

impl<'r, D: Driver> Deref for Request<'r, D> {
    type Target = Command<'r>;

    #[inline]
    fn deref(&self) -> &Command<'r> {
        &self.command
    }
}

impl<'r, D: Driver> Request<'r, D> {
    /// Returns what the request was last [continued](Outcome::Continue) with.
    #[inline]
    pub fn mark(&self) -> Option<u32> {
        let raw = self.command.raw.as_ptr();
        // SAFETY: The request is ours, and the flag says that its mark is set.
        unsafe {
            ((*raw).rq_flags & sys::RUST_RQF_DONTPREP != 0).then(|| (*private::<D>(raw)).mark)
        }
    }

    /// # Safety
    ///
    /// `raw` must be a request of a `Disk<D>` that is being dispatched and has not been started.
    #[inline]
    pub(super) unsafe fn new(raw: NonNull<sys::request>) -> Self {
        Self {
            command: Command {
                raw,
                brand: PhantomData,
            },
            started: false,
            driver: PhantomData,
        }
    }

    #[inline]
    fn verdict(fate: Fate) -> Verdict<'r> {
        Verdict {
            fate,
            brand: PhantomData,
        }
    }

    /// Starts the request and gives it to `send` as a payload, which is empty unless it reads or
    /// writes and is lent `with_data`. If `send` hands the payload back, so does this with the request.
    ///
    /// Completing the payload calls [`Driver::completed`] with `note`.
    #[inline]
    pub fn lend<E>(
        mut self,
        note: D::Note,
        with_data: bool,
        send: impl FnOnce(Payload) -> Result<(), (E, Payload)>,
    ) -> Result<Verdict<'r>, (E, Self)> {
        let raw = self.command.raw;
        // SAFETY: The request is ours, and the tag set made room for `Private` after it.
        unsafe { (&raw mut (*private::<D>(raw.as_ptr())).note).write(note) };
        if !core::mem::replace(&mut self.started, true) {
            // SAFETY: The request is being dispatched, and was not started.
            unsafe { sys::blk_mq_start_request(raw.as_ptr()) };
        }
        let operation = operation_of(self.flags());
        let has_data = with_data && operation.is_some_and(Operation::has_data);
        let loan = Loan::<D> {
            raw,
            len: if has_data { self.bytes() as usize } else { 0 },
            writable: operation == Some(Operation::Read),
            driver: PhantomData,
        };
        match send(Payload::new(loan)) {
            Err((error, payload)) if payload.raw() == raw.cast() => {
                core::mem::forget(payload);
                Err((error, self))
            }
            // Somebody else's payload is dropped, and ours is still out.
            Ok(()) | Err(_) => Ok(Self::verdict(Fate::Taken)),
        }
    }

    /// Ends the request with `error`.
    pub fn fail(self, error: Error) -> Verdict<'r> {
        Self::verdict(Fate::Failed(status_of(error)))
    }

    /// Leaves the request in its queue, and puts the queue in the [`Backlog`](super::Backlog).
    pub fn busy(self) -> Verdict<'r> {
        Self::verdict(Fate::Busy)
    }

    /// Has the request offered again: in a few milliseconds, or once the disk is no longer
    /// [paused](super::Disk::set_paused).
    pub fn later(self) -> Verdict<'r> {
        Self::verdict(Fate::Later)
    }
}

fn status_of(error: Error) -> sys::blk_status_t {
    // SAFETY: The function only looks the errno up.
    match unsafe { sys::errno_to_blk_status(error.to_errno()) } {
        // To blk-mq these mean "not now", and to stacked drivers "try for ever".
        sys::RUST_BLK_STS_RESOURCE | sys::RUST_BLK_STS_DEV_RESOURCE => sys::RUST_BLK_STS_IOERR,
        // Only for I/O that asked not to wait, whose submitters would otherwise retry or misreport.
        _ if error == EAGAIN => sys::RUST_BLK_STS_IOERR,
        status => status,
    }
}

/// A started request of a `Disk<D>`, with its note set, on its way into a payload.
struct Loan<D> {
    raw: NonNull<sys::request>,
    len: usize,
    writable: bool,
    driver: PhantomData<D>,
}

// SAFETY: A started request may be used and ended on any CPU.
unsafe impl<D: Driver> Send for Loan<D> {}

// SAFETY: The bios of a read or write cover exactly its length, and do not change until it ends.
// Their pages are in the linear map, as there is no high memory and the queue does not offer
// peer-to-peer DMA. A read's pages are there to be written.
unsafe impl<D: Driver> Lender for Loan<D> {
    #[inline]
    fn into_raw(self) -> NonNull<()> {
        self.raw.cast()
    }

    #[inline]
    fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn is_writable(&self) -> bool {
        self.writable
    }

    unsafe fn segments(raw: NonNull<()>, f: &mut dyn FnMut(Segment)) {
        let request = raw.cast::<sys::request>().as_ptr();
        // SAFETY: The request is lent, so it is live.
        let (flags, mut bio) = unsafe { ((*request).cmd_flags, (*request).bio) };
        if !operation_of(flags).is_some_and(Operation::has_data) {
            return;
        }

        // The queue's limits hold only for runs of adjacent memory, not for single vectors.
        let mut run = Segment {
            address: ptr::null_mut(),
            len: 0,
        };
        while !bio.is_null() {
            // SAFETY: A request's bios live as long as it does.
            let (iter, vecs, next) = unsafe { ((*bio).bi_iter, (*bio).bi_io_vec, (*bio).bi_next) };
            let mut vec = vecs.wrapping_add(iter.bi_idx as usize);
            let (mut skip, mut left) = (base::series::offset_in_vector(&iter), iter.bi_size);
            while left > 0 {
                // SAFETY: The vectors from the iterator's position on cover its remaining size.
                let (start, len) = unsafe { (sys::bvec_virt(vec).cast::<u8>(), (*vec).bv_len) };
                let address = start.wrapping_add(skip as usize);
                let len = left.min(len - skip);
                if run.address.wrapping_add(run.len) != address {
                    if run.len > 0 {
                        f(run);
                    }
                    run = Segment { address, len: 0 };
                }
                run.len += len as usize;
                (vec, skip, left) = (vec.wrapping_add(1), 0, left - len);
            }
            bio = next;
        }
        if run.len > 0 {
            f(run);
        }
    }

    unsafe fn complete(raw: NonNull<()>, result: Result) {
        let command = Command {
            raw: raw.cast(),
            brand: PhantomData,
        };
        let request = command.raw.as_ptr();
        let private = private::<D>(request);
        // SAFETY: The request is a `Disk<D>`'s, whose removal waits for it, and `lend` set the
        // note. `data` is not used once the request has been given back.
        let (data, note) = unsafe { (QueueData::<D>::of((*request).q), (*private).note) };
        data.backlog.restart_one();
        let status = match data.driver.completed(&command, note, result) {
            Outcome::End(Ok(())) => sys::RUST_BLK_STS_OK,
            Outcome::End(Err(error)) => status_of(error),
            // SAFETY: The request is ours, and this is its last use.
            Outcome::Retry => return unsafe { requeue(request, || true) },
            // SAFETY: As above. The flag also keeps blk-mq from merging more into the request.
            Outcome::Continue(mark) => unsafe {
                (&raw mut (*private).mark).write(mark);
                (*request).rq_flags |= sys::RUST_RQF_DONTPREP;
                return requeue(request, || true);
            },
        };

        // SAFETY: The request is still ours.
        unsafe { (&raw mut (*private).status).write(status) };
        // SAFETY: The request is started and ours. On `true` it has gone to `end` on another CPU.
        if !unsafe { sys::blk_mq_complete_request_remote(request) } {
            // SAFETY: It is still ours, and this is its last use.
            unsafe { sys::blk_mq_end_request(request, status) };
        }
    }
}

/// # Safety
///
/// Only for blk-mq to call, as the `complete` operation of a `TagSet<D>`.
pub(super) unsafe extern "C" fn end<D: Driver>(request: *mut sys::request) {
    // SAFETY: Only `Loan::complete` sends a request here, after it has set the status.
    unsafe { sys::blk_mq_end_request(request, (*private::<D>(request)).status) };
}

/// Has blk-mq dispatch `request` again: now, if `is_due` says so once the request is in line, or
/// else when the queue's requeue list is next kicked.
///
/// # Safety
///
/// The request must have been dispatched to the caller, who gives it up.
#[cold]
pub(super) unsafe fn requeue(request: *mut sys::request, is_due: impl FnOnce() -> bool) {
    // The kick comes after the request has been let go. That may have ended by then, and with it
    // what kept the disk from being removed. `blk_queue_enter` is not exported, so this counts
    // itself as a user of the queue directly, as SCSI does.
    //
    // SAFETY: The request keeps its queue alive.
    let (queue, users) = unsafe { ((*request).q, &raw mut (*(*request).q).q_usage_counter) };
    // SAFETY: The request holds a count, or those that wait for this flush do, so it is not zero.
    unsafe { sys::percpu_ref_get(users) };
    // SAFETY: By the caller's promise.
    unsafe { sys::blk_mq_requeue_request(request, false) };
    // Pairs with the barrier in `Disk::set_paused`.
    // SAFETY: A barrier has no conditions.
    unsafe { sys::smp_mb() };
    if is_due() {
        // SAFETY: The count keeps the queue alive.
        unsafe { sys::blk_mq_kick_requeue_list(queue) };
    }
    // SAFETY: This is the count that was taken above.
    unsafe { sys::percpu_ref_put(users) };
}

#[inline]
fn operation_of(flags: sys::blk_opf_t) -> Option<Operation> {
    Some(match flags & sys::RUST_REQ_OP_MASK {
        sys::req_op_REQ_OP_READ => Operation::Read,
        sys::req_op_REQ_OP_WRITE => Operation::Write,
        sys::req_op_REQ_OP_FLUSH => Operation::Flush,
        sys::req_op_REQ_OP_DISCARD => Operation::Discard,
        sys::req_op_REQ_OP_SECURE_ERASE => Operation::SecureErase,
        sys::req_op_REQ_OP_WRITE_ZEROES => Operation::WriteZeroes,
        _ => return None,
    })
}
