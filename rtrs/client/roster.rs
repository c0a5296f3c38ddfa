// SPDX-License-Identifier: GPL-2.0

//! Which of a session's paths are up, and what must happen when that changes.

use crate::{
    connect::Plan,
    link::{Link, Route},
    lost::Lost,
    transport::{Table, Transport},
    Epoch, Events,
};
use base::linux::{
    prelude::*,
    sync::{atomic::Relaxed, new_condvar, new_mutex, Arc, CondVar, Mutex},
};
use core::num::NonZeroU32;
use rtrs::{
    proto::{connect::MAX_PATHS, io::Fence},
    Cause,
};

struct Inner {
    /// In the order in which their paths were added.
    up: KVec<Arc<Route>>,
    /// The present epoch, or the last if no path is up.
    epoch: Epoch,
    /// Takes turns with the published table, so that losing a path needs no memory.
    spare: Option<KBox<Table>>,
    /// Links that were lost with requests on them, and that the server may still be serving.
    unfenced: KVec<Lost>,
    events: Option<Arc<dyn Events>>,
}

impl Inner {
    fn lost(&mut self, fence: &Fence) -> Option<&mut Lost> {
        self.unfenced.iter_mut().find(|lost| lost.fence == *fence)
    }
}

/// Publishes the paths that are up to the session's [`Transport`].
#[pin_data]
pub(crate) struct Roster {
    pub(crate) transport: Arc<Transport>,
    #[pin]
    inner: Mutex<Inner>,
    #[pin]
    left: CondVar,
}

/// Whether a link could join.
pub(crate) enum Joined {
    Yes(Epoch),
    /// It was allowed to create the session on the server, and meanwhile another path came up.
    /// Had the server restarted in between, the two would not be in the same session.
    Doubtful,
}

impl Roster {
    pub(crate) fn new(transport: Arc<Transport>, events: Arc<dyn Events>) -> Result<Arc<Self>> {
        let table = || -> Result<_> {
            let (epoch, routes) = (None, KVec::with_capacity(MAX_PATHS, GFP_KERNEL)?);
            Ok(Some(KBox::new(Table { epoch, routes }, GFP_KERNEL)?))
        };
        let inner = Inner {
            up: KVec::with_capacity(MAX_PATHS, GFP_KERNEL)?,
            epoch: Epoch(NonZeroU32::MAX),
            spare: table()?,
            unfenced: KVec::with_capacity(2 * MAX_PATHS, GFP_KERNEL)?,
            events: Some(events.clone()),
        };
        transport.table.replace(table()?);
        transport
            .events
            .replace(Some(KBox::new(events, GFP_KERNEL)?));
        let roster = pin_init!(Self {
            transport,
            inner <- new_mutex!(inner),
            left <- new_condvar!(),
        });
        Arc::pin_init(roster, GFP_KERNEL)
    }

    pub(crate) fn any_up(&self) -> bool {
        !self.inner.lock().up.is_empty()
    }

    /// Lets `route` carry requests, once the server has shut every link that was lost before.
    pub(crate) fn join(&self, route: &Arc<Route>, plan: &Plan<'_>) -> Result<Joined, Cause> {
        if !route.can_fence {
            // The server would not have taken this link beside an earlier one of its path.
            (self.inner.lock().unfenced).retain(|lost| lost.fence.path != plan.request.path);
        }
        let mut inner = loop {
            let inner = self.inner.lock();
            if plan.request.may_create && !inner.up.is_empty() {
                return Ok(Joined::Doubtful);
            }
            // While a path is up, the owner of each lost link sees to its fence.
            match inner.unfenced.first().copied() {
                Some(lost) if inner.up.is_empty() => {
                    drop(inner);
                    self.fence_through(route, lost, plan, true)?;
                }
                Some(_) | None => break inner,
            }
        };
        let first = inner.up.is_empty();
        let place = inner.up.partition_point(|other| other.rank < route.rank);
        (inner.up.insert_within_capacity(place, route.clone())).map_err(|_| ENOSPC)?;
        if first {
            inner.epoch = Epoch(inner.epoch.0.checked_add(1).unwrap_or(NonZeroU32::MIN));
        }
        self.publish(&mut inner, first);
        Ok(Joined::Yes(inner.epoch))
    }

    /// Stops new requests from taking `route`. `fence` names it to the server.
    pub(crate) fn leave(&self, route: &Arc<Route>, fence: Fence) {
        let mut inner = self.inner.lock();
        inner.up.retain(|other| !Arc::ptr_eq(other, route));
        let last = inner.up.is_empty();
        self.publish(&mut inner, last);
        if !last {
            self.transport.announce_news();
        }
        self.left.notify_all();
        route.link.fenced.ring();
        if route.link.inflight.load(Relaxed) != 0 {
            inner.unfenced.retain(|old| old.fence.path != fence.path);
            // There is one entry per path, and a new epoch begins with none.
            let _ = inner.unfenced.push_within_capacity(Lost::new(fence));
        }
    }

    /// Sleeps until the server has shut `link`, which `fence` names, or `epoch` is over.
    pub(crate) fn fence(&self, link: &Link, fence: &Fence, plan: &Plan<'_>, epoch: Epoch) {
        loop {
            self.note_farewell(link, fence);
            let mut inner = self.inner.lock();
            let Some(lost) = inner.lost(fence).copied() else {
                return;
            };
            let Some(first) = inner.up.first().filter(|_| inner.epoch == epoch) else {
                return;
            };
            let healthy = inner.up.iter().find(|up| !up.link.health.has_failed());
            let route = healthy.unwrap_or(first).clone();
            drop(inner);
            if self.fence_through(&route, lost, plan, false).is_ok() {
                continue;
            }
            let mut inner = self.inner.lock();
            while inner.up.iter().any(|up| Arc::ptr_eq(up, &route)) {
                self.left.wait(&mut inner);
            }
        }
    }

    fn fence_through(
        &self,
        route: &Route,
        mut lost: Lost,
        plan: &Plan<'_>,
        own: bool,
    ) -> Result<(), Cause> {
        if lost.shut(route, plan, own)? {
            self.forget(&lost.fence);
        } else if let Some(entry) = self.inner.lock().lost(&lost.fence) {
            lost.wait.confirmed |= entry.wait.confirmed;
            *entry = lost;
        }
        Ok(())
    }

    /// Notes whether the server has heard of the close of `link`, which `fence` names.
    pub(crate) fn note_farewell(&self, link: &Link, fence: &Fence) {
        let heard = link.progress.lock().disconnected;
        if let Some(lost) = self.inner.lock().lost(fence) {
            lost.wait.confirmed |= heard;
        }
    }

    /// The link that `fence` names has left nothing to wait for.
    pub(crate) fn forget(&self, fence: &Fence) {
        (self.inner.lock().unfenced).retain(|lost| lost.fence != *fence);
    }

    /// Returns once the user has heard of every change that the transport shows.
    pub(crate) fn settle(&self) {
        drop(self.inner.lock());
    }

    /// Lets go of the user, once every path is gone.
    pub(crate) fn retire(&self) {
        let _events = self.inner.lock().events.take();
        self.transport.events.replace(None);
    }

    fn publish(&self, inner: &mut Inner, connectivity_changed: bool) {
        if let Some(mut table) = inner.spare.take() {
            table.epoch = (!inner.up.is_empty()).then_some(inner.epoch);
            for route in &inner.up {
                // Both have room for every path.
                let _ = table.routes.push_within_capacity(route.clone());
            }
            inner.spare = self.transport.table.replace(Some(table));
            inner.spare.iter_mut().for_each(|old| old.routes.clear());
        }
        if let Some(events) = inner.events.as_ref().filter(|_| connectivity_changed) {
            events.connectivity_changed();
        }
    }
}
