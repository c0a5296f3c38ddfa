// SPDX-License-Identifier: GPL-2.0

//! Kernel threads.

use core::ptr;

use kernel::{
    error::from_err_ptr,
    fmt,
    prelude::*,
    str::CString,
    sync::{aref::ARef, Completion},
    task::Task,
};

use crate::sys;

/// A kernel thread. Dropping it waits until the thread has ended.
///
/// Nothing tells the thread to end: its owner must do so first. The thread must not drop its own
/// `Thread`, which would wait for ever.
///
/// # Invariants
///
/// `task` is a kernel thread that completes `returned` when its closure has returned.
pub struct Thread {
    task: ARef<Task>,
    returned: Pin<KBox<Completion>>,
}

struct Start {
    f: KBox<dyn FnMut() + Send>,
    returned: *const Completion,
}

impl Thread {
    /// Runs `f` in a new thread. If this succeeds, `f` runs, however soon the result is dropped.
    ///
    /// Sleeps. A fatal signal gives `EINTR`.
    pub fn spawn<F>(name: fmt::Arguments<'_>, f: F) -> Result<Self>
    where
        F: FnOnce() + Send + 'static,
    {
        let mut f = Some(f);
        let once = move || f.take().map_or((), |f| f());
        Self::start(name, KBox::new(once, GFP_KERNEL)?)
    }

    // Like `is_ours`, it must take the address that `run` has in this module.
    #[inline(never)]
    fn start(name: fmt::Arguments<'_>, f: KBox<dyn FnMut() + Send>) -> Result<Self> {
        let name = CString::try_from_fmt(name)?;
        let returned = KBox::pin_init(Completion::new(), GFP_KERNEL)?;
        let start = Start {
            f,
            returned: ptr::from_ref(&*returned),
        };
        let start = KBox::into_raw(KBox::new(start, GFP_KERNEL)?);

        // SAFETY: The format takes one string, which is copied. `run` gets what it expects.
        let task = from_err_ptr(unsafe {
            sys::kthread_create_on_node(
                Some(run),
                start.cast(),
                sys::NUMA_NO_NODE,
                c"%s".as_char_ptr(),
                name.as_char_ptr(),
            )
        })
        // SAFETY: `run` will never be called, so the box is still ours.
        .inspect_err(|_| drop(unsafe { KBox::from_raw(start) }))?;

        // SAFETY: `Task` is a transparent `task_struct`, and the thread cannot end unwoken.
        let task = ARef::from(unsafe { &*task.cast::<Task>() });
        task.wake_up();
        // INVARIANT: `run` completes `returned`.
        Ok(Self { task, returned })
    }
}

/// # Safety
///
/// `start` must be a leaked `KBox<Start>`, whose completion outlives this thread.
#[inline(never)]
unsafe extern "C" fn run(start: *mut c_void) -> c_int {
    // SAFETY: By this function's requirements.
    let Start { mut f, returned } =
        KBox::into_inner(unsafe { KBox::<Start>::from_raw(start.cast()) });
    f();
    drop(f);
    // SAFETY: By this function's requirements.
    unsafe { &*returned }.complete_all();
    0
}

/// Whether the current task is a [`Thread`].
pub(crate) fn is_ours() -> bool {
    // SAFETY: It only compares the address.
    unsafe { sys::current_runs(Some(run)) }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // `kthread_stop` alone would skip a closure that has not begun, and interrupt the waits
        // of one that has. It is still needed to see the thread leave the module's text.
        self.returned.wait_for_completion();
        // SAFETY: By the type invariant this is a kernel thread, and we hold a reference to it.
        unsafe { sys::kthread_stop(self.task.as_ptr()) };
    }
}

/// A task that waits where no signal wakes it, so that another must end the wait for it.
pub struct Caller(ARef<Task>);

impl Caller {
    /// The present task.
    pub fn current() -> Self {
        Self(ARef::from(&**current!()))
    }

    /// Whether it has had a fatal signal.
    pub fn is_killed(&self) -> bool {
        // SAFETY: We hold a reference to the task, and the call only reads its flags.
        unsafe { sys::task_is_killed(self.0.as_ptr()) }
    }
}

/// Runs `f` so that none of its allocations starts I/O, which could wait for the caller.
pub fn without_io<R>(f: impl FnOnce() -> R) -> R {
    // SAFETY: It only sets a flag of the current task.
    let saved = unsafe { sys::memalloc_noio_save() };
    let result = f();
    // SAFETY: `saved` is from the matching call in this task.
    unsafe { sys::memalloc_noio_restore(saved) };
    result
}

/// Sleeps until each task that is running or preempted now has gone to sleep of its own accord.
///
/// A module's exit calls this to let tasks leave callbacks whose last act was to allow that exit.
pub fn wait_for_preempted() {
    // SAFETY: It has no requirement but that the caller may sleep.
    unsafe { sys::wait_for_rcu_tasks() };
}
