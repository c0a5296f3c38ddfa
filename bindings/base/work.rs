// SPDX-License-Identifier: GPL-2.0

//! Work that needs a thread only while it runs.
//!
//! The `kernel` crate can use Linux's own workqueues, but cannot make one. So it has no way to wait
//! for all that a module has started.

use core::ptr::{self, NonNull};

use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
    time::{delay::fsleep, Delta},
    types::Opaque,
};

use crate::{
    sync::{bell::jiffies, Bell},
    sys,
};

/// What a service wants once it has run.
pub enum Next {
    /// To run again when its bell rings, or after that many milliseconds.
    Wait(Option<u64>),
    /// To be dropped.
    Done,
}

/// Runs closures, which may sleep, side by side. Dropping it sleeps until all have been dropped.
///
/// None of them may drop its own queue, which would wait for ever.
///
/// # Invariants
///
/// `raw` is a live workqueue. `services` counts those that may queue work on it.
pub struct WorkQueue {
    raw: NonNull<sys::workqueue_struct>,
    services: Arc<Atomic<usize>>,
}

// SAFETY: A workqueue belongs to no task.
unsafe impl Send for WorkQueue {}
// SAFETY: A workqueue has its own locks.
unsafe impl Sync for WorkQueue {}

#[repr(C)]
struct Task<F> {
    work: Opaque<sys::work_struct>,
    f: Option<F>,
}

/// # Invariants
///
/// `entry` is on the bell's wait queue. The service is counted in `services`, so `queue` is live.
#[repr(C)]
struct Service<F> {
    work: Opaque<sys::delayed_work>,
    entry: Opaque<sys::wait_queue_entry>,
    queue: *mut sys::workqueue_struct,
    services: Arc<Atomic<usize>>,
    bell: Arc<Bell>,
    f: F,
}

impl WorkQueue {
    /// Makes a queue, which has no thread of its own, and runs at most so `many` at once. Sleeps.
    pub fn new(name: &'static CStr, many: u16) -> Result<Self> {
        let services = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        // SAFETY: The name is a C string.
        let raw = unsafe { sys::alloc_unbound_queue(name.as_char_ptr(), many.into()) };
        // INVARIANT: It was just allocated.
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        Ok(Self { raw, services })
    }

    /// Makes a queue that goes on when there is no memory for another thread. Sleeps.
    ///
    /// Its work may then run one piece at a time, so none should sleep.
    pub fn for_reclaim(name: &'static CStr) -> Result<Self> {
        let services = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        // SAFETY: The name is a C string.
        let raw = unsafe { sys::alloc_rescued_queue(name.as_char_ptr()) };
        // INVARIANT: It was just allocated.
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        Ok(Self { raw, services })
    }

    /// Runs `f(argument)` once. Without memory for that, it gives the argument back. Sleeps.
    pub fn spawn<T, F>(&self, argument: T, f: F) -> Result<(), T>
    where
        T: Send + 'static,
        F: FnOnce(T) + Send + 'static,
    {
        let (work, none) = (Opaque::zeroed(), None);
        let Ok(mut task) = KBox::new(Task { work, f: none }, GFP_KERNEL) else {
            return Err(argument);
        };
        task.f = Some(move || f(argument));
        self.queue_task(task);
        Ok(())
    }

    fn queue_task<F: FnOnce() + Send + 'static>(&self, task: KBox<Task<F>>) {
        let work = KBox::into_raw(task).cast();
        // SAFETY: The work is the first field of a box that only `run_task` uses from here on.
        unsafe { sys::task_init(work, Some(run_task::<F>)) };
        // SAFETY: The queue is live, and its destruction waits for the work.
        unsafe { sys::task_queue(self.raw.as_ptr(), work) };
    }

    /// Runs `f` now, and again as its result asks, one run at a time. Sleeps.
    ///
    /// A run takes the rings of `bell` that came before it, and may itself wait for the bell.
    pub fn serve<F>(&self, bell: Arc<Bell>, f: F) -> Result
    where
        F: FnMut() -> Next + Send + 'static,
    {
        let (queue, waiters) = (self.raw.as_ptr(), bell.queue());
        let service = Service {
            work: Opaque::zeroed(),
            entry: Opaque::zeroed(),
            queue,
            services: self.services.clone(),
            bell: bell.clone(),
            f,
        };
        let service = KBox::into_raw(KBox::new(service, GFP_KERNEL)?);
        self.services.add(1, Relaxed);
        // SAFETY: The box is live, and nobody else knows it yet.
        let (work, entry) = unsafe { ((*service).work.get(), (*service).entry.get()) };
        // SAFETY: Both are in their final place. The service may run and end as soon as the entry
        // is on the bell's queue, which `bell` keeps, so it is not touched after that.
        unsafe {
            sys::service_init(work, Some(run_service::<F>));
            sys::wait_entry_init(entry, Some(wake_service::<F>));
            sys::add_wait_queue(waiters, entry);
        }
        // A ring that is still there from before would keep this one from waking anybody.
        bell.take();
        bell.ring();
        Ok(())
    }
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        while self.services.load(Acquire) != 0 {
            fsleep(Delta::from_millis(1));
        }
        // SAFETY: The queue is ours, and nothing can queue more. This waits for what still runs.
        unsafe { sys::destroy_workqueue(self.raw.as_ptr()) };
    }
}

/// # Safety
///
/// `work` must be that of a leaked `KBox<Task<F>>`, which this takes over.
unsafe extern "C" fn run_task<F: FnOnce()>(work: *mut sys::work_struct) {
    // SAFETY: By this function's requirements. A work item may be freed once it runs.
    let mut task = unsafe { KBox::<Task<F>>::from_raw(work.cast()) };
    if let Some(f) = task.f.take() {
        f();
    }
}

/// # Safety
///
/// Only a wake-up may call this, for the `entry` of a `Service<F>`.
unsafe extern "C" fn wake_service<F>(
    entry: *mut sys::wait_queue_entry,
    _: c_uint,
    _: c_int,
    _: *mut c_void,
) -> c_int {
    // SAFETY: By this function's requirements.
    let service = unsafe { kernel::container_of!(Opaque::cast_from(entry), Service<F>, entry) };
    // SAFETY: The wake-up holds the wait queue's lock, which keeps the service from ending. By its
    // invariant the workqueue is live. The call is allowed in any context.
    unsafe { sys::service_hasten((*service).queue, (*service).work.get()) };
    0
}

/// # Safety
///
/// Only a workqueue may call this, for the `work` of a leaked `KBox<Service<F>>`.
unsafe extern "C" fn run_service<F: FnMut() -> Next>(work: *mut sys::work_struct) {
    // A `work_struct` is the first field of a `delayed_work`, and that of the service.
    let service = work.cast::<Service<F>>();
    // SAFETY: The service is live. A work item never runs beside itself, and only it uses `f`.
    let (bell, f) = unsafe { (&(*service).bell, &mut *ptr::addr_of_mut!((*service).f)) };
    bell.take();
    match f() {
        Next::Wait(None) => (),
        // SAFETY: By the invariant the queue is live. Work that a ring has queued stays as it is.
        Next::Wait(timeout) => unsafe {
            sys::service_queue((*service).queue, work.cast(), jiffies(timeout));
        },
        Next::Done => {
            // SAFETY: By the invariant the entry is on that queue. Afterwards no ring reaches it.
            unsafe { sys::remove_wait_queue(bell.queue(), (*service).entry.get()) };
            // SAFETY: The work is live. Nothing else can queue it now, and it is running here.
            unsafe { sys::cancel_delayed_work(work.cast()) };
            // SAFETY: It is a leaked box that nothing refers to any more.
            let service = unsafe { KBox::from_raw(service) };
            let services = service.services.clone();
            drop(service);
            services.fetch_sub(1, Release);
        }
    }
}
