// SPDX-License-Identifier: GPL-2.0

//! Makes sure that the server is done with a lost link before its requests are sent again.

use crate::{
    connect::{Attempt, Plan},
    link::Route,
    params,
};
use base::{text::Escaped, time::now_ms};
use rtrs::{
    proto::{
        connect::{Features, Request},
        failover::{Answer, Verdict, Wait},
        io::Fence,
        Millis,
    },
    Cause,
};

/// The limit for each step of a probe.
const PROBE_TIMEOUT: u32 = 5000;
/// A wait is worth a line in the log once it has taken this long.
const LONG_WAIT: Millis = 3000;

/// A link that was lost with requests on it, and that the server may still be serving.
#[derive(Clone, Copy)]
pub(crate) struct Lost {
    pub(crate) fence: Fence,
    pub(crate) wait: Wait,
    /// When to log the wait, unless that is done.
    log_at: Option<Millis>,
}

impl Lost {
    pub(crate) fn new(fence: Fence) -> Self {
        let now = now_ms();
        Self {
            fence,
            wait: Wait::new(now),
            log_at: Some(now.saturating_add(LONG_WAIT)),
        }
    }

    /// Asks the server through `route`, which may be the caller's `own`, and sleeps.
    ///
    /// Returns false if it must be asked again. An error means that `route` has failed too.
    pub(crate) fn shut(
        &mut self,
        route: &Route,
        plan: &Plan<'_>,
        own: bool,
    ) -> Result<bool, Cause> {
        if route.can_fence {
            route.fence(&self.fence, own.then_some(plan.timeout.into()))?;
            return Ok(true);
        }
        let (_turn, link) = (route.fence.lock(), &route.link);
        let bell = if own { &link.health.bell } else { &link.fenced };
        let probe = Plan {
            address: route.address,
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
        let answer = Attempt::probe(&probe, link, bell).unwrap_or(Answer::Unknown);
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
