// SPDX-License-Identifier: GPL-2.0

//! The links that are up, as the I/O path finds them, and the choice among them.

use crate::{
    link::Link,
    request::{Epoch, Refusal, Submission},
};
use base::{cpu::PerCpu, payload::Payload, prelude::*};
use rtrs::proto::policy::Policy;

pub(crate) struct Table {
    pub(crate) epoch: Option<Epoch>,
    pub(crate) links: KVec<Arc<Link>>,
}

#[pin_data]
pub(crate) struct PathSelector {
    /// The links that may have requests: those that are up, and those that are lost but not empty.
    #[pin]
    pub(crate) loaded: Mutex<KVec<Arc<Link>>>,
    pub(crate) table: Rcu<Table>,
    pub(crate) policy: Atomic<u32>,
    /// How many paths the session has, up or not.
    pub(crate) paths: Atomic<usize>,
    turns: PerCpu<Atomic<usize>>,
}

impl PathSelector {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let selector = try_pin_init!(Self {
            loaded <- new_mutex!(KVec::new()),
            table: Rcu::new(),
            policy: Atomic::new(Policy::default() as u32),
            paths: Atomic::new(0),
            turns: PerCpu::new(|| Atomic::new(0))?,
        });
        Arc::pin_init(selector, GFP_KERNEL)
    }

    /// Hands a request to the path that the policy picks.
    #[inline(always)]
    pub(crate) fn dispatch(
        &self,
        epoch: Epoch,
        request: &Submission<'_>,
        payload: Payload,
        more: bool,
    ) -> Result<(), (Refusal, Payload)> {
        // A path that goes down leaves the table, and waits for readers, before it collects its
        // requests. So a request that has found a path is never lost there.
        self.table.read(|table| {
            let links = match table {
                Some(table) if table.epoch == Some(epoch) => &table.links[..],
                Some(_) | None => &[],
            };
            let turn = || self.turns.local().fetch_add(1, Relaxed);
            let Some(link) = self.policy().choose(links, turn) else {
                return Err((Refusal::NoPath, payload));
            };
            link.start(request, payload, more)?;
            if !more && links.len() > 1 {
                links.iter().for_each(|link| link.commit(request.cid));
            }
            Ok(())
        })
    }

    #[inline]
    pub(crate) fn policy(&self) -> Policy {
        Policy::from_number(self.policy.load(Relaxed)).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn each_link(&self, mut f: impl FnMut(&Link)) {
        self.table.read(|table| {
            (table.iter().flat_map(|table| &table.links)).for_each(|link| f(link));
        });
    }

    #[cold]
    pub(crate) fn wake_owners(&self) {
        self.each_link(|link| link.health.bell.ring());
    }

    #[inline]
    pub(crate) fn sum(&self, f: impl Fn(&Link) -> usize) -> usize {
        let mut sum = 0;
        self.each_link(|link| sum += f(link));
        sum
    }
}
