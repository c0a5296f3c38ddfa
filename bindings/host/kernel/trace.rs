// SPDX-License-Identifier: GPL-2.0

//! The kernel's log, the trace of a run, and counts of what has happened in it.

use crate::sched;
use core::{
    cell::{Cell, RefCell},
    fmt::Arguments,
};
use std::collections::BTreeMap;

/// How often each notable thing has happened.
pub type Tally = BTreeMap<&'static str, u64>;

thread_local! {
    static ON: Cell<bool> = const { Cell::new(false) };
    static READER: Cell<fn(&str, &str)> = const { Cell::new(|_, _| ()) };
    static TALLY: RefCell<Tally> = const { RefCell::new(Tally::new()) };
}

/// Prints the trace from now on. That does not change the course of a run.
pub fn switch_on() {
    ON.set(true);
}

/// Runs `f` if the trace is on, without a switch of tasks.
pub fn if_on(f: impl FnOnce()) {
    if ON.get() {
        sched::undisturbed(f);
    }
}

/// Adds a line to the trace, with the time and the present task.
pub fn line(text: Arguments<'_>) {
    if_on(|| {
        let (micros, task) = (sched::now() / sched::US, sched::describe_task());
        let (seconds, micros) = (micros / 1_000_000, micros % 1_000_000);
        println!("{seconds:4}.{micros:06} {task:<16} {text}");
    });
}

/// Has `reader` see the module and the text of each line of the kernel's log.
pub fn read_log(reader: fn(&str, &str)) {
    READER.set(reader);
}

#[doc(hidden)]
pub fn log(module: &str, text: Arguments<'_>) {
    let text = sched::undisturbed(|| text.to_string());
    let module = module.split("::").next().unwrap_or(module);
    line(format_args!("{module}: {}", text.trim_end()));
    READER.get()(module, &text);
}

/// Counts one more of `what`, and notes it in the trace.
pub fn count(what: &'static str) {
    line(format_args!("({what})"));
    count_silently(what);
}

/// The same, for what happens too often to be worth a line.
pub fn count_silently(what: &'static str) {
    TALLY.with_borrow_mut(|tally| *tally.entry(what).or_default() += 1);
}

/// Returns the counts so far.
pub fn tally() -> Tally {
    TALLY.with_borrow(Tally::clone)
}

/// Adds a formatted line to the trace. Its arguments are evaluated only if that is on.
#[macro_export]
macro_rules! note {
    ($($text:tt)+) => { $crate::trace::if_on(|| $crate::trace::line(format_args!($($text)+))) };
}

#[macro_export]
macro_rules! printk {
    ($($text:tt)+) => { $crate::trace::log(module_path!(), format_args!($($text)+)) };
}

#[macro_export]
macro_rules! pr_crit {
    ($($text:tt)+) => { $crate::printk!($($text)+) };
}

#[macro_export]
macro_rules! pr_err {
    ($($text:tt)+) => { $crate::printk!($($text)+) };
}

#[macro_export]
macro_rules! pr_warn {
    ($($text:tt)+) => { $crate::printk!($($text)+) };
}

#[macro_export]
macro_rules! pr_info {
    ($($text:tt)+) => { $crate::printk!($($text)+) };
}
