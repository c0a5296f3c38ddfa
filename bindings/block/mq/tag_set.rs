// SPDX-License-Identifier: GPL-2.0

//! Tag sets, and the dispatch of requests to a driver.

use core::{marker::PhantomData, ptr::NonNull};

use kernel::{error::to_result, prelude::*, sync::atomic::Relaxed, types::Opaque};

use super::{
    queue_data::QueueData,
    request::{self, Fate, Private, Request},
    Driver, HwQueue,
};
use crate::sys;

/// The requests of one disk. Dropping it sleeps.
///
/// Disks do not share a set: one whose I/O waits could take all the tags, and adding or removing a
/// disk can freeze another queue of its set, which waits for that I/O too. To keep a set small,
/// its hardware queues share their tags instead.
///
/// # Invariants
///
/// `raw` is an allocated tag set with `Self::OPERATIONS`.
pub(super) struct TagSet<D: Driver> {
    raw: Pin<KBox<Opaque<sys::blk_mq_tag_set>>>,
    driver: PhantomData<fn(D)>,
}

impl<D: Driver> TagSet<D> {
    const OPERATIONS: &'static sys::blk_mq_ops = &sys::blk_mq_ops {
        queue_rq: Some(Self::queue_rq),
        queue_rqs: Some(Self::queue_rqs),
        commit_rqs: Some(Self::commit_rqs),
        poll: Some(Self::poll),
        timeout: Some(Self::timeout),
        complete: Some(request::end::<D>),
        map_queues: Some(map_queues),
        ..pin_init::zeroed()
    };

    /// Allocates the tags and their requests.
    pub(super) fn new(depth: usize, cpu_queues: usize, poll_queues: usize) -> Result<Self> {
        let queues = cpu_queues.checked_add(poll_queues).ok_or(EINVAL)?;
        let set = sys::blk_mq_tag_set {
            ops: Self::OPERATIONS,
            // Sharing must not bring a scheduler to a disk that would have none without it.
            flags: match queues {
                1 => 0,
                _ => sys::BLK_MQ_F_TAG_HCTX_SHARED | sys::BLK_MQ_F_NO_SCHED_BY_DEFAULT,
            },
            nr_maps: match poll_queues {
                0 => 1,
                _ => sys::hctx_type_HCTX_MAX_TYPES,
            },
            nr_hw_queues: queues.try_into()?,
            queue_depth: depth.try_into()?,
            cmd_size: size_of::<Private<D::Note>>().try_into()?,
            numa_node: sys::NUMA_NO_NODE,
            // For `map_queues`.
            driver_data: core::ptr::without_provenance_mut(cpu_queues),
            ..Default::default()
        };
        let raw = KBox::pin(Opaque::new(set), GFP_KERNEL)?;
        // SAFETY: The set is filled in, and pinned.
        to_result(unsafe { sys::blk_mq_alloc_tag_set(raw.get()) })?;
        // INVARIANT: It has just been allocated.
        Ok(Self {
            raw,
            driver: PhantomData,
        })
    }

    pub(super) fn as_raw(&self) -> *mut sys::blk_mq_tag_set {
        self.raw.get()
    }

    /// Offers a request to the driver. Unless it was taken, it is still the caller's.
    ///
    /// # Safety
    ///
    /// blk-mq must be dispatching `request`, not yet started, on `hctx` of a `Disk<D>`.
    #[inline]
    unsafe fn dispatch(
        hctx: *mut sys::blk_mq_hw_ctx,
        request: NonNull<sys::request>,
        more: bool,
    ) -> Fate {
        // SAFETY: Dispatch is an RCU read section, which a disk's removal waits for.
        let (data, number) = unsafe { (QueueData::<D>::of((*hctx).queue), (*hctx).queue_num) };
        // SAFETY: By this function's requirements.
        let offered = unsafe { Request::new(request) };
        let fate = data.driver.queue(offered, data.hw_queue(number), more).fate;
        match fate {
            Fate::Busy => {
                if let Some(waiter) = data.waiters.get(number as usize) {
                    // SAFETY: The waiter is this queue's, and the disk retires it before that goes.
                    unsafe { data.backlog.join(waiter, hctx) };
                }
            }
            // In its queue it would hold up those behind it, which may want to fail fast.
            Fate::Later if data.paused.load(Relaxed) => {
                data.driver.commit(data.hw_queue(number));
                // SAFETY: The request was not lent, so it is ours to give back.
                unsafe { request::requeue(request.as_ptr(), || !data.paused.load(Relaxed)) };
                return Fate::Taken;
            }
            Fate::Taken | Fate::Failed(_) | Fate::Later => {}
        }
        fate
    }

    /// # Safety
    ///
    /// Only for blk-mq to call, through [`Self::OPERATIONS`].
    unsafe extern "C" fn queue_rq(
        hctx: *mut sys::blk_mq_hw_ctx,
        item: *const sys::blk_mq_queue_data,
    ) -> sys::blk_status_t {
        // SAFETY: blk-mq passes a valid item with a request to start.
        match unsafe { Self::dispatch(hctx, NonNull::new_unchecked((*item).rq), !(*item).last) } {
            Fate::Taken => sys::RUST_BLK_STS_OK,
            Fate::Failed(status) => status,
            Fate::Busy | Fate::Later => sys::RUST_BLK_STS_RESOURCE,
        }
    }

    /// Starts requests until one is declined. blk-mq offers the rest to `queue_rq`.
    ///
    /// # Safety
    ///
    /// Only for blk-mq to call, through [`Self::OPERATIONS`].
    unsafe extern "C" fn queue_rqs(list: *mut sys::rq_list) {
        // SAFETY: blk-mq lends the list, whose requests have tags and belong to one of our disks.
        while let Some(request) = NonNull::new(unsafe { sys::rq_list_pop(list) }) {
            // SAFETY: The popped request is ours, and those in the list are live.
            let (hctx, more) = unsafe {
                let (hctx, next) = ((*request.as_ptr()).mq_hctx, (*list).head);
                (hctx, !next.is_null() && (*next).mq_hctx == hctx)
            };
            // SAFETY: The request is being dispatched on its own hardware queue.
            let fate = unsafe { Self::dispatch(hctx, request, more) };
            if let Fate::Taken = fate {
                continue;
            }
            // SAFETY: This is still dispatch on `hctx`.
            unsafe { Self::commit_rqs(hctx) };
            match fate {
                // SAFETY: The request was not lent, so it is ours to end.
                Fate::Failed(status) => unsafe {
                    sys::blk_mq_end_request(request.as_ptr(), status)
                },
                // SAFETY: The request was not lent, so it is ours to give back.
                _ => unsafe { request::requeue(request.as_ptr(), || true) },
            }
            return;
        }
    }

    /// # Safety
    ///
    /// Only to be called during dispatch on `hctx` of a `Disk<D>`.
    unsafe extern "C" fn commit_rqs(hctx: *mut sys::blk_mq_hw_ctx) {
        // SAFETY: Dispatch is an RCU read section, which a disk's removal waits for.
        let (data, number) = unsafe { (QueueData::<D>::of((*hctx).queue), (*hctx).queue_num) };
        data.driver.commit(data.hw_queue(number));
    }

    /// # Safety
    ///
    /// The caller must have entered the queue of `hctx`, which is a `Disk<D>`'s.
    unsafe extern "C" fn poll(hctx: *mut sys::blk_mq_hw_ctx, _: *mut sys::io_comp_batch) -> c_int {
        // SAFETY: A poller has entered the queue, which a disk's removal waits for.
        let (data, number) = unsafe { (QueueData::<D>::of((*hctx).queue), (*hctx).queue_num) };
        match data.hw_queue(number) {
            HwQueue::Poll(queue) => data.driver.poll(queue).try_into().unwrap_or(c_int::MAX),
            HwQueue::Cpu(_) => 0,
        }
    }

    /// Requests never time out, but one on a poll queue must end even if its task stops polling.
    ///
    /// # Safety
    ///
    /// Only for blk-mq to call, through [`Self::OPERATIONS`].
    unsafe extern "C" fn timeout(request: *mut sys::request) -> sys::blk_eh_timer_return {
        // SAFETY: The caller has entered the queue, as a poller does, and holds the request.
        unsafe { Self::poll((*request).mq_hctx, core::ptr::null_mut()) };
        // SAFETY: The caller holds the request, even if it has just ended.
        match unsafe { sys::blk_mq_rq_state(request) } {
            sys::mq_rq_state_MQ_RQ_IN_FLIGHT => sys::blk_eh_timer_return_BLK_EH_RESET_TIMER,
            _ => sys::blk_eh_timer_return_BLK_EH_DONE,
        }
    }
}

impl<D: Driver> Drop for TagSet<D> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. Its disk keeps it until the queue is gone.
        unsafe { sys::blk_mq_free_tag_set(self.as_raw()) };
    }
}

/// # Safety
///
/// Only for blk-mq to call, for a [`TagSet`].
unsafe extern "C" fn map_queues(set: *mut sys::blk_mq_tag_set) {
    // SAFETY: blk-mq lends the set, whose `driver_data` is the number of CPU queues.
    let (cpu_queues, all) = unsafe { ((*set).driver_data.addr() as u32, (*set).nr_hw_queues) };
    // blk-mq may have lowered the total. Reads use the default map, since theirs is made empty.
    let cpu_queues = cpu_queues.min(all);
    for (kind, first, count) in [
        (sys::hctx_type_HCTX_TYPE_DEFAULT, 0, cpu_queues),
        (sys::hctx_type_HCTX_TYPE_READ, 0, 0),
        (sys::hctx_type_HCTX_TYPE_POLL, cpu_queues, all - cpu_queues),
    ] {
        // SAFETY: blk-mq lends the set, and `kind` is less than the number of its maps.
        let map = unsafe { &mut (*set).map[kind as usize] };
        (map.queue_offset, map.nr_queues) = (first, count);
        if count > 0 {
            // SAFETY: There are poll queues only if `nr_maps` gave their map a table.
            unsafe { sys::blk_mq_map_queues(map) };
        }
    }
}
