// SPDX-License-Identifier: GPL-2.0

//! A wake-up that is remembered, and a condition for many to wait on.

use kernel::{
    prelude::*,
    sched::{self, Key, MS},
    sync::atomic::{Atomic, Full},
};

pub struct Bell {
    rung: Atomic<bool>,
}

impl Bell {
    pub fn new() -> impl PinInit<Self> {
        let rung = Atomic::new(false);
        Self { rung }
    }

    pub fn ring(&self) {
        self.rung.store(true, Full);
        sched::wake(Key::of("a bell", self));
        sched::point();
    }

    pub fn wait(&self, timeout_ms: Option<u64>) -> bool {
        let sleep = |key, deadline| {
            sched::wait(key, deadline);
            false
        };
        self.take(timeout_ms, sleep) == Ok(true)
    }

    pub fn wait_killable(&self, timeout_ms: Option<u64>) -> Result<bool> {
        self.take(timeout_ms, sched::wait_killable)
    }

    fn take(&self, timeout_ms: Option<u64>, sleep: fn(Key, Option<u64>) -> bool) -> Result<bool> {
        sched::might_sleep();
        let deadline = timeout_ms.map(|ms| sched::now().saturating_add(ms.saturating_mul(MS)));
        let mut signalled = false;
        while !self.rung.xchg(false, Full) {
            if signalled {
                return Err(EINTR);
            }
            if deadline.is_some_and(|deadline| deadline <= sched::now()) {
                return Ok(false);
            }
            signalled = sleep(Key::of("a bell", self), deadline);
        }
        Ok(true)
    }
}

pub struct Condition {
    changes: Atomic<u32>,
}

impl Condition {
    pub fn new() -> impl PinInit<Self> {
        let changes = Atomic::new(0);
        Self { changes }
    }

    pub fn notify_all(&self) {
        self.changes.add(1, Full);
        sched::wake(Key::of("a condition", self));
    }

    pub fn wait_for<R>(
        &self,
        timeout_ms: Option<u64>,
        mut ready: impl FnMut() -> Option<R>,
    ) -> Result<R> {
        sched::might_sleep();
        let deadline = timeout_ms.map(|ms| sched::now().saturating_add(ms.saturating_mul(MS)));
        loop {
            let seen = self.changes.load(Full);
            if let Some(result) = ready() {
                return Ok(result);
            }
            if deadline.is_some_and(|deadline| deadline <= sched::now()) {
                return Err(ETIMEDOUT);
            }
            let key = Key::of("a condition", self);
            if self.changes.load(Full) == seen && sched::wait_killable(key, deadline) {
                return Err(EINTR);
            }
        }
    }
}
