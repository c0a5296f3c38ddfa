// SPDX-License-Identifier: GPL-2.0

//! Submits bios to one device, without ever making their caller wait for it.

use core::ptr;

use base::prelude::*;
use kernel::types::Opaque;

use crate::{device::BlockDevice, sys};

/// Where [`run`] runs. It may wait for a device, and so must not hold up kblockd.
static QUEUE: Atomic<*mut sys::workqueue_struct> = Atomic::new(ptr::null_mut());

/// # Safety
///
/// Must be called once, and succeed before anything else here is used.
pub(crate) unsafe fn init() -> Result {
    // SAFETY: The name is a C string.
    let queue = unsafe { sys::alloc_reclaim_queue(c"rdma_rust_bio".as_char_ptr()) };
    QUEUE.store(queue, Relaxed);
    (!queue.is_null()).then_some(()).ok_or(ENOMEM)
}

/// # Safety
///
/// Must be called once, after [`init`] has succeeded and when no [`Submitter`] is left.
pub(crate) unsafe fn exit() {
    // SAFETY: By this function's requirements, the queue exists and nobody uses it.
    unsafe { sys::destroy_workqueue(QUEUE.load(Relaxed)) };
}

/// Bios that are ready to be submitted, linked by `bi_next`. Both are null if there is none.
struct Deferred {
    first: *mut sys::bio,
    last: *mut sys::bio,
}

/// A device, and the bios that wait for it to take them.
///
/// Each I/O holds a reference, so `T` is dropped only when all have ended. That may be in any
/// context, and in code that the exit of its module must wait for: see [`Pool`](crate::bio::Pool).
///
/// # Invariants
///
/// While `busy`, `work` is queued or running, and holds a reference. It changes under `deferred`.
#[pin_data]
#[repr(C)]
pub struct Submitter<T> {
    work: Opaque<sys::work_struct>,
    busy: Atomic<bool>,
    #[pin]
    deferred: SpinLockIrq<Deferred>,
    pub(crate) device: Arc<BlockDevice>,
    pub(crate) owner: usize,
    data: T,
}

// SAFETY: Any task may submit a bio, and queue a work item.
unsafe impl<T: Send> Send for Submitter<T> {}
// SAFETY: The list is behind its lock, and the work is queued under that.
unsafe impl<T: Sync> Sync for Submitter<T> {}

impl<T: Send + Sync + 'static> Submitter<T> {
    /// [`Pool::oldest_ms`](crate::bio::Pool::oldest_ms) finds its I/O by `owner`, which must not
    /// be zero. Sleeps.
    pub fn new(device: Arc<BlockDevice>, owner: usize, data: T) -> Result<Arc<Self>> {
        if owner == 0 {
            return Err(EINVAL);
        }
        let (first, last) = (ptr::null_mut(), ptr::null_mut());
        let this = pin_init!(Self {
            work: Opaque::zeroed(),
            busy: Atomic::new(false),
            deferred <- base::shared_spinlock_irq!(Deferred { first, last }, "block::Submitter"),
            device,
            owner,
            data,
        });
        let this: Arc<Self> = Arc::pin_init(this, GFP_KERNEL)?;
        // SAFETY: The work is ours, and in its final place.
        unsafe { sys::bio_work_init(this.work.get(), Some(run::<T>)) };
        Ok(this)
    }

    /// What it was made with.
    #[inline]
    pub fn data(&self) -> &T {
        &self.data
    }

    /// Whether a bio may be tried at once, with `REQ_NOWAIT`. It must not overtake those that wait.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        !self.busy.load(Relaxed) && self.device.takes_nowait()
    }

    /// Has `bio` submitted from a work item. Any context.
    ///
    /// # Safety
    ///
    /// `bio` must be complete, the caller's, and stay valid until its end.
    pub(crate) unsafe fn defer(this: Arc<Self>, bio: *mut sys::bio) {
        let mut deferred = this.deferred.lock();
        match core::mem::replace(&mut deferred.last, bio) {
            last if last.is_null() => deferred.first = bio,
            // SAFETY: A bio in the list is the list's.
            last => unsafe { (*last).bi_next = bio },
        }
        if !this.busy.xchg(true, Relaxed) {
            // INVARIANT: `run` takes this reference over.
            let work = Arc::into_raw(this.clone()).cast_mut().cast();
            // SAFETY: The work is the first field, and initialised. It is not pending, since it
            // was not busy. The queue outlives every submitter.
            unsafe { sys::bio_work_queue(QUEUE.load(Relaxed), work) };
        }
    }

    /// Takes all that wait. With none, it is no longer busy.
    fn take(&self) -> *mut sys::bio {
        let mut deferred = self.deferred.lock();
        self.busy.store(!deferred.first.is_null(), Relaxed);
        deferred.last = ptr::null_mut();
        core::mem::replace(&mut deferred.first, ptr::null_mut())
    }
}

/// # Safety
///
/// `work` must be that of a `Submitter<T>`, queued by [`Submitter::defer`].
unsafe extern "C" fn run<T: Send + Sync + 'static>(work: *mut sys::work_struct) {
    // SAFETY: The work is the first field, and `defer` has left a reference for it.
    let this = unsafe { Arc::<Submitter<T>>::from_raw(work.cast()) };
    loop {
        let mut next = this.take();
        if next.is_null() {
            return;
        }
        plugged(|| {
            while !next.is_null() {
                let bio = next;
                // SAFETY: It has left the list, so it is ours.
                next = unsafe { ptr::replace(&raw mut (*bio).bi_next, ptr::null_mut()) };
                // SAFETY: By the promise to `defer`.
                unsafe { sys::submit_bio(bio) };
            }
        });
    }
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
