// SPDX-License-Identifier: GPL-2.0

//! Makes sure that the server is done with a lost link before its requests are sent again.

use crate::{connect::Plan, link::Link, params};
use base::prelude::*;
use rtrs::{
    proto::{
        connect::{Features, Request, MAX_PATHS},
        failover::{Answer, Verdict, Wait},
        io::Fence,
        Millis, Uuid,
    },
    Cause,
};

/// The limit for each step of a probe.
const PROBE_TIMEOUT: u32 = 5000;
/// A wait is worth a line in the log once it has taken this long.
const LONG_WAIT: Millis = 3000;

/// A session's links that were lost with requests on them, and that the server may still be
/// serving. Each is known by its [`Fence`].
#[pin_data]
pub(crate) struct LostLinks {
    #[pin]
    list: Mutex<KVec<Lost>>,
}

impl LostLinks {
    pub(crate) fn new() -> Result<Pin<KBox<Self>>> {
        let list = KVec::with_capacity(2 * MAX_PATHS, GFP_KERNEL)?;
        KBox::pin_init(pin_init!(Self { list <- new_mutex!(list) }), GFP_KERNEL)
    }

    /// Needs no memory.
    pub(crate) fn add(&self, fence: Fence) {
        let (now, mut list) = (now_ms(), self.list.lock());
        list.retain(|old| old.fence.path != fence.path);
        // There is one entry per path, and a new epoch begins with none.
        let _ = list.push_within_capacity(Lost {
            fence,
            wait: Wait::new(now),
            log_at: Some(now.saturating_add(LONG_WAIT)),
        });
    }

    pub(crate) fn first(&self) -> Option<Fence> {
        self.list.lock().first().map(|lost| lost.fence)
    }

    pub(crate) fn contains(&self, fence: &Fence) -> bool {
        self.with(fence, |_| ()).is_some()
    }

    /// The link has left nothing to wait for.
    pub(crate) fn forget(&self, fence: &Fence) {
        self.list.lock().retain(|lost| lost.fence != *fence);
    }

    /// Nor has any other of that `path`.
    pub(crate) fn forget_path(&self, path: &Uuid) {
        self.list.lock().retain(|lost| lost.fence.path != *path);
    }

    /// Notes whether the server has heard of the close of `link`, which `fence` names.
    pub(crate) fn note_farewell(&self, link: &Link, fence: &Fence) {
        let heard = link.health.is_disconnected();
        self.with(fence, |lost| lost.wait.confirmed |= heard);
    }

    /// Asks the server about a link, through another that may be the caller's `own`, and sleeps.
    /// The link is forgotten if the server is done with it.
    ///
    /// An error means that `through` has failed too.
    pub(crate) fn shut(
        &self,
        fence: &Fence,
        through: &Link,
        plan: &Plan<'_>,
        own: bool,
    ) -> Result<(), Cause> {
        let Some(mut lost) = self.with(fence, |lost| *lost) else {
            return Ok(());
        };
        if through.can_fence() {
            through.fence(fence, own.then_some(plan.timeout.into()))?;
        } else if !through.state.fencer.sponsor(|bell| {
            lost.probe(through, plan, if own { &through.health.bell } else { bell })
        })? {
            self.with(fence, |entry| {
                lost.wait.confirmed |= entry.wait.confirmed;
                *entry = lost;
            });
            return Ok(());
        }
        self.forget(fence);
        Ok(())
    }

    fn with<R>(&self, fence: &Fence, f: impl FnOnce(&mut Lost) -> R) -> Option<R> {
        let mut list = self.list.lock();
        list.iter_mut().find(|lost| lost.fence == *fence).map(f)
    }
}

#[derive(Clone, Copy)]
struct Lost {
    fence: Fence,
    wait: Wait,
    /// When to log the wait, unless that is done.
    log_at: Option<Millis>,
}

impl Lost {
    /// Learns from how a server that takes no fence refuses the lost link's path, between the
    /// addresses of `link`. Returns false, after a pause, if it must be asked again.
    fn probe(&mut self, link: &Link, plan: &Plan<'_>, bell: &Arc<Bell>) -> Result<bool, Cause> {
        let probe = Plan {
            address: link.address,
            request: Request {
                connections: 1,
                attempt: self.fence.attempt.wrapping_add(1),
                path: self.fence.path,
                may_create: false,
                features: Features::default(),
                ..plan.request
            },
            timeout: PROBE_TIMEOUT,
            ..*plan
        };
        let answer = probe.probe(&link.health, bell).unwrap_or(Answer::Unknown);
        link.health.check()?;

        let (name, now) = (Escaped(plan.name), now_ms());
        match (self.wait).judge(answer, now, params::failover_delay_ms.get()) {
            Verdict::Proven => Ok(true),
            Verdict::Overdue => {
                base::warn_limited!(
                    "{}: failover_delay_ms is over, and the server may still have a lost path\n",
                    name
                );
                Ok(true)
            }
            Verdict::Ask(pause) => {
                if self.log_at.take_if(|at| now >= *at).is_some() {
                    base::info_limited!("{}: waiting for the server to drop a lost path\n", name);
                }
                let until = now.saturating_add(pause);
                while bell.wait(Some(until.saturating_sub(now_ms()))) {
                    link.health.check()?;
                }
                Ok(false)
            }
        }
    }
}
