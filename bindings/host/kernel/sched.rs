// SPDX-License-Identifier: GPL-2.0

//! Tasks on one thread and a virtual clock, in an order that a seed decides.
//!
//! A task runs until it sleeps or comes to a [`point`], as every lock and atomic is. Tasks belong
//! to a [`Host`], whose power can be cut: they then never run again, and nothing of theirs is
//! dropped. A process makes one [`run`], since that leaves the drivers' statics used.

mod power;
mod random;

pub use power::{boot, cut_power, is_up, running, stall};
pub use random::{below, one_in, pick, spread};

use core::{
    cell::{Cell, RefCell},
    ptr,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};
use corosensei::{stack::DefaultStack, Coroutine, CoroutineResult, Yielder};
use std::{collections::BTreeSet, rc::Rc};

/// A microsecond. Times and spans are in nanoseconds.
pub const US: u64 = 1000;
/// A millisecond.
pub const MS: u64 = 1000 * US;
/// A second.
pub const SECOND: u64 = 1000 * MS;

/// What a switch of tasks costs, so that time passes while tasks are busy.
const SWITCH: u64 = 100;
const MAX_SWITCHES: u64 = 10_000_000;
const STACK: usize = 512 << 10;

/// One boot of a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host {
    /// The same in every boot.
    pub machine: u8,
    /// Counts from 1.
    pub boot: u32,
}

impl Host {
    /// Where the first task runs, and what belongs to no machine.
    pub const OUTSIDE: Self = Self {
        machine: 0,
        boot: 1,
    };
}

/// What tasks wait for and are woken by. A wait may also end for no reason.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(&'static str, usize);

impl Key {
    /// Names number `n` of a `kind` of things.
    pub fn new(kind: &'static str, n: usize) -> Self {
        Self(kind, n)
    }

    /// Names `object`, for as long as it stays in place.
    pub fn of<T>(kind: &'static str, object: &T) -> Self {
        Self(kind, ptr::from_ref(object).addr())
    }
}

/// Names a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TaskId(usize);

struct Task {
    name: String,
    host: Host,
    cpu: u32,
    body: Option<Coroutine<(), (), ()>>,
    yielder: *const Yielder<(), ()>,
    asleep: Option<(Option<Key>, Option<u64>)>,
    /// [`DEPTH`] while the task is not running.
    depth: u32,
    /// Counts the switches at which the task was outside an atomic section.
    rests: u64,
    stalled_until: u64,
    signal_at: Option<u64>,
    ended: bool,
}

struct Scheduler {
    tasks: Vec<Task>,
    live: BTreeSet<usize>,
    /// Those that have been switched out in an atomic section.
    atomic: BTreeSet<usize>,
    ready: Vec<usize>,
    /// A key's number and a task. The order of keys must not matter: some are addresses.
    waiting: BTreeSet<(usize, usize)>,
    /// A deadline and a task.
    timers: BTreeSet<(u64, usize)>,
    stacks: Vec<DefaultStack>,
    up: Vec<Host>,
    boots: u32,
    switches: u64,
    cpus: u32,
    /// The most points between two switches.
    slice: u64,
}

// Unlike `thread_local!`, these cost no call, and are never dropped. Dropping a task would unwind
// its stack, and so run the drivers' code.
#[thread_local]
static SCHEDULER: RefCell<Scheduler> = RefCell::new(Scheduler {
    tasks: Vec::new(),
    live: BTreeSet::new(),
    atomic: BTreeSet::new(),
    ready: Vec::new(),
    waiting: BTreeSet::new(),
    timers: BTreeSet::new(),
    stacks: Vec::new(),
    up: Vec::new(),
    boots: 0,
    switches: 0,
    cpus: 0,
    slice: 0,
});
#[thread_local]
static NOW: Cell<u64> = Cell::new(0);
#[thread_local]
static CURRENT: Cell<Option<usize>> = Cell::new(None);
#[thread_local]
static POINTS_LEFT: Cell<u64> = Cell::new(0);
/// How many [`Atomically`] the present task has.
#[thread_local]
static DEPTH: Cell<u32> = Cell::new(0);

fn scheduler<R>(f: impl FnOnce(&mut Scheduler) -> R) -> R {
    f(&mut SCHEDULER.borrow_mut())
}

fn current() -> usize {
    CURRENT.get().expect("this is only for the tasks of a run")
}

fn with_task<R>(f: impl FnOnce(&mut Task) -> R) -> R {
    scheduler(|s| f(&mut s.tasks[current()]))
}

impl Scheduler {
    fn rouse(&mut self, id: usize) {
        let Some((key, deadline)) = self.tasks[id].asleep.take() else {
            return;
        };
        if let Some(Key(_, number)) = key {
            self.waiting.remove(&(number, id));
        }
        if let Some(deadline) = deadline {
            self.timers.remove(&(deadline, id));
        }
        self.ready.push(id);
    }

    fn wake(&mut self, key: Key) {
        let mut from = 0;
        while let Some(&(_, id)) = self
            .waiting
            .range((key.1, from)..=(key.1, usize::MAX))
            .next()
        {
            from = id + 1;
            if matches!(self.tasks[id].asleep, Some((Some(own), _)) if own == key) {
                self.rouse(id);
            }
        }
    }

    fn end(&mut self, id: usize) {
        self.tasks[id].ended = true;
        self.live.remove(&id);
        self.atomic.remove(&id);
        self.wake(Key::new("a task", id));
    }

    fn next(&mut self) -> usize {
        self.switches += 1;
        assert!(self.switches < MAX_SWITCHES, "tasks run without end");
        NOW.set(now() + SWITCH);
        while let Some(&(deadline, id)) = self.timers.first() {
            if deadline > now() && !self.ready.is_empty() {
                break;
            }
            NOW.set(now().max(deadline));
            self.rouse(id);
        }
        assert!(!self.ready.is_empty(), "every task sleeps for ever");
        POINTS_LEFT.set(below(self.slice));
        self.ready
            .swap_remove(below(self.ready.len() as u64) as usize)
    }
}

/// Runs `main` as the first task, until it returns.
pub fn run(seed: u64, main: impl FnOnce() + 'static) {
    static USED: AtomicBool = AtomicBool::new(false);
    assert!(!USED.swap(true, SeqCst), "a process makes one run");
    random::seed(seed);
    scheduler(|s| {
        (s.cpus, s.slice) = (pick(&[1, 2, 2, 3]), pick(&[3, 10, 40, 200]));
        s.up.push(Host::OUTSIDE);
    });
    let TaskId(main) = spawn(Host::OUTSIDE, "script", main);
    loop {
        let (id, mut body) = scheduler(|s| {
            let id = s.next();
            DEPTH.set(s.tasks[id].depth);
            (id, s.tasks[id].body.take().expect("a task that is ready"))
        });
        CURRENT.set(Some(id));
        let result = body.resume(());
        CURRENT.set(None);
        POINTS_LEFT.set(0);
        scheduler(|s| match result {
            CoroutineResult::Yield(()) => s.tasks[id].body = Some(body),
            CoroutineResult::Return(()) => {
                s.stacks.push(body.into_stack());
                s.end(id);
            }
        });
        if id == main && matches!(result, CoroutineResult::Return(())) {
            return;
        }
    }
}

/// The run has got somewhere, so its tasks do not count as running without end.
pub fn progress() {
    scheduler(|s| s.switches = 0);
}

/// Starts a task on `host`. If that is down, the task has ended already.
pub fn spawn(host: Host, name: &str, f: impl FnOnce() + 'static) -> TaskId {
    scheduler(|s| {
        let stack = s.stacks.pop();
        let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK).expect("a stack"));
        let body = Coroutine::with_stack(stack, |yielder: &Yielder<(), ()>, ()| {
            with_task(|task| task.yielder = yielder);
            f();
        });
        let (id, ended) = (s.tasks.len(), !s.up.contains(&host));
        s.tasks.push(Task {
            name: name.into(),
            host,
            cpu: below(s.cpus.into()) as u32,
            body: Some(body),
            yielder: ptr::null(),
            asleep: None,
            depth: 0,
            rests: 0,
            stalled_until: 0,
            signal_at: None,
            ended,
        });
        if !ended {
            s.live.insert(id);
            s.ready.push(id);
        }
        TaskId(id)
    })
}

/// Sleeps until `task` has returned, or has lost its power.
pub fn join(TaskId(task): TaskId) {
    might_sleep();
    while !scheduler(|s| s.tasks[task].ended) {
        wait(Key::new("a task", task), None);
    }
}

/// Runs `f` on `host`, and waits for it. `None` if the power is cut first.
pub fn on<R: 'static>(host: Host, name: &str, f: impl FnOnce() -> R + 'static) -> Option<R> {
    let result = Rc::new(Cell::new(None));
    let place = result.clone();
    join(spawn(host, name, move || place.set(Some(f()))));
    result.take()
}

fn suspend(asleep: Option<(Option<Key>, Option<u64>)>) {
    let id = current();
    let yielder = scheduler(|s| {
        match asleep {
            None => s.ready.push(id),
            Some((key, deadline)) => {
                s.waiting.extend(key.map(|key| (key.1, id)));
                s.timers.extend(deadline.map(|deadline| (deadline, id)));
            }
        }
        let task = &mut s.tasks[id];
        match (task.depth, DEPTH.get()) {
            (0, 1..) => drop(s.atomic.insert(id)),
            (1.., 0) => drop(s.atomic.remove(&id)),
            _ => (),
        }
        (task.asleep, task.depth) = (asleep, DEPTH.get());
        task.rests += u64::from(task.depth == 0);
        task.yielder
    });
    // SAFETY: It is the running coroutine's own, which lives until that returns.
    unsafe { &*yielder }.suspend(());
    let until = with_task(|task| task.stalled_until);
    if until > now() && DEPTH.get() == 0 {
        suspend(Some((None, Some(until))));
    }
}

/// Other tasks may run here. It panics outside a task, so what follows is on the run's thread.
#[inline]
pub fn point() {
    match POINTS_LEFT.get() {
        0 => preempt(),
        left => POINTS_LEFT.set(left - 1),
    }
}

/// Lets others run, now and then for as long as a packet or a disk takes.
pub fn preempt() {
    suspend(one_in(16).then(|| (None, Some(now() + spread(200 * US)))));
}

/// Runs `f`, which must not sleep, as if it had no [`point`].
pub fn undisturbed<R>(f: impl FnOnce() -> R) -> R {
    let left = POINTS_LEFT.replace(u64::MAX);
    let result = f();
    POINTS_LEFT.set(left);
    result
}

/// Panics under a spinlock, under RCU and in an interrupt.
#[track_caller]
#[inline]
pub fn might_sleep() {
    assert!(DEPTH.get() == 0, "sleeps in an atomic section");
}

/// Waits for `key` in any context, as a CPU that spins does.
pub fn spin(key: Key) {
    suspend(Some((Some(key), None)));
}

/// Sleeps until `key` is woken, or until `deadline`.
pub fn wait(key: Key, deadline: Option<u64>) {
    might_sleep();
    suspend(Some((Some(key), deadline)));
}

/// Wakes all that wait for `key`. The caller runs on.
pub fn wake(key: Key) {
    scheduler(|s| s.wake(key));
}

/// Sleeps for `span`.
pub fn sleep(span: u64) {
    might_sleep();
    suspend(Some((None, Some(now() + span))));
}

/// Has a fatal signal come for the present task after `span`.
pub fn signal_after(span: u64) {
    with_task(|task| task.signal_at = Some(now() + span));
}

/// When that signal comes.
pub fn signal_at() -> Option<u64> {
    with_task(|task| task.signal_at)
}

/// Like [`wait`], but a signal ends it too. Returns whether one is pending.
pub fn wait_killable(key: Key, deadline: Option<u64>) -> bool {
    let signal = signal_at();
    wait(key, deadline.into_iter().chain(signal).min());
    signal.is_some_and(|at| at <= now())
}

/// While this lives, the task must not sleep, and holds up a grace period.
pub struct Atomically(core::marker::PhantomData<*const ()>);

impl Atomically {
    /// Begins the section.
    #[inline]
    pub fn begin() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(core::marker::PhantomData)
    }
}

impl Drop for Atomically {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}

/// Sleeps until every task that is in an atomic section has left it.
pub fn grace_period() {
    might_sleep();
    point();
    let mut readers: Vec<_> = scheduler(|s| {
        let inside = s.atomic.iter().filter(|id| **id != current());
        inside.map(|id| (*id, s.tasks[*id].rests)).collect()
    });
    while !readers.is_empty() {
        sleep(20 * US);
        scheduler(|s| {
            readers.retain(|(id, rests)| !s.tasks[*id].ended && s.tasks[*id].rests == *rests)
        });
    }
}

/// Says of each task of a machine what it waits for.
pub fn list_tasks() -> Vec<String> {
    scheduler(|s| {
        let all = s.live.iter().map(|id| &s.tasks[*id]);
        let lines = all.filter(|task| task.host != Host::OUTSIDE).map(|task| {
            let what = match task.asleep {
                Some((Some(Key(kind, _)), _)) => kind,
                Some((None, _)) => "time to pass",
                None => "a CPU",
            };
            format!("{}/{} waits for {what}", task.host.machine, task.name)
        });
        lines.collect()
    })
}

pub(crate) fn describe_task() -> String {
    with_task(|task| format!("{}/{}", task.host.machine, task.name))
}

/// The host of the present task.
pub fn host() -> Host {
    with_task(|task| task.host)
}

/// The CPU of the present task.
pub fn cpu() -> u32 {
    with_task(|task| task.cpu)
}

/// How many CPUs each machine has.
pub fn cpus() -> u32 {
    scheduler(|s| s.cpus)
}

/// The time since the run began.
#[inline]
pub fn now() -> u64 {
    NOW.get()
}
