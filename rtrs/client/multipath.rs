// SPDX-License-Identifier: GPL-2.0

//! Which of a session's paths are up, and what must happen when that changes.

use crate::{
    connect::Plan,
    events::Events,
    link::Link,
    lost::LostLinks,
    request::Epoch,
    selector::{PathSelector, Table},
};
use base::prelude::*;
use core::num::NonZeroU32;
use rtrs::{
    proto::{connect::MAX_PATHS, io::Fence},
    Cause,
};

struct Inner {
    /// In the order in which their paths were added.
    up: KVec<Arc<Link>>,
    /// The present epoch, or the last if no path is up.
    epoch: Epoch,
    /// Takes turns with the published table, so that losing a path needs no memory.
    spare: Option<KBox<Table>>,
    events: Option<Arc<dyn Events>>,
}

impl Inner {
    fn count_chunks(&self) {
        let each = self
            .up
            .iter()
            .map(|link| (link.state.chunks.load(Relaxed), link));
        if let Some((fewest, link)) = each.min_by_key(|(chunks, _)| *chunks) {
            link.state.permits.set_chunks(fewest);
        }
    }
}

/// Publishes the paths that are up to the session's [`PathSelector`].
#[pin_data]
pub(crate) struct Multipath {
    pub(crate) selector: Arc<PathSelector>,
    /// Links are added to it only under `inner`, so a new epoch can begin with none.
    pub(crate) lost: Pin<KBox<LostLinks>>,
    #[pin]
    inner: Mutex<Inner>,
    #[pin]
    left: Condition,
}

impl Multipath {
    pub(crate) fn new(events: Arc<dyn Events>) -> Result<Arc<Self>> {
        let table = || -> Result<_> {
            let (epoch, links) = (None, KVec::with_capacity(MAX_PATHS, GFP_KERNEL)?);
            Ok(Some(KBox::new(Table { epoch, links }, GFP_KERNEL)?))
        };
        let inner = Inner {
            up: KVec::with_capacity(MAX_PATHS, GFP_KERNEL)?,
            epoch: Epoch(NonZeroU32::MAX),
            spare: table()?,
            events: Some(events),
        };
        let (selector, lost) = (PathSelector::new()?, LostLinks::new()?);
        selector.table.replace(table()?);
        let this = pin_init!(Self {
            selector,
            lost,
            inner <- new_mutex!(inner),
            left <- Condition::new(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn any_up(&self) -> bool {
        !self.inner.lock().up.is_empty()
    }

    /// Lets `link` carry requests, once the server has shut every link that was lost before.
    ///
    /// Returns no epoch if the link was allowed to create the session on the server, and meanwhile
    /// another path came up. Had the server restarted in between, the two would not be in the same
    /// session.
    pub(crate) fn join(&self, link: &Arc<Link>, plan: &Plan<'_>) -> Result<Option<Epoch>, Cause> {
        if !link.can_fence() {
            // The server would not have taken this link beside an earlier one of its path.
            self.lost.forget_path(&plan.request.path);
        }
        let mut inner = loop {
            let inner = self.inner.lock();
            if plan.request.may_create && !inner.up.is_empty() {
                return Ok(None);
            }
            // While a path is up, the owner of each lost link sees to its fence.
            match self.lost.first() {
                Some(fence) if inner.up.is_empty() => {
                    drop(inner);
                    self.lost.shut(&fence, link, plan, true)?;
                }
                Some(_) | None => break inner,
            }
        };
        let first = inner.up.is_empty();
        let place = inner.up.partition_point(|other| other.rank < link.rank);
        (inner.up.insert_within_capacity(place, link.clone())).map_err(|_| ENOSPC)?;
        if first {
            inner.epoch = Epoch(inner.epoch.0.checked_add(1).unwrap_or(NonZeroU32::MIN));
        }
        self.publish(&mut inner, first);
        Ok(Some(inner.epoch))
    }

    /// Stops new requests from taking `link`. `fence` names it to the server.
    pub(crate) fn leave(&self, link: &Arc<Link>, fence: Fence) {
        let mut inner = self.inner.lock();
        inner.up.retain(|other| !Arc::ptr_eq(other, link));
        let last = inner.up.is_empty();
        self.publish(&mut inner, last);
        if let Some(events) = inner.events.as_ref().filter(|_| !last) {
            events.noticed();
        }
        self.left.notify_all();
        link.state.fencer.abort();
        if link.state.inflight.load(Relaxed) != 0 {
            self.lost.add(fence);
        }
    }

    /// Sleeps until the server has shut `link`, which `fence` names, or `epoch` is over.
    pub(crate) fn fence(&self, link: &Link, fence: &Fence, plan: &Plan<'_>, epoch: Epoch) {
        loop {
            self.lost.note_farewell(link, fence);
            let inner = self.inner.lock();
            if !self.lost.contains(fence) {
                return;
            }
            let Some(first) = inner.up.first().filter(|_| inner.epoch == epoch) else {
                return;
            };
            let healthy = inner.up.iter().find(|up| !up.health.has_failed());
            let through = healthy.unwrap_or(first).clone();
            drop(inner);
            if self.lost.shut(fence, &through, plan, false).is_ok() {
                continue;
            }
            let has_left = || {
                !self
                    .inner
                    .lock()
                    .up
                    .iter()
                    .any(|up| Arc::ptr_eq(up, &through))
            };
            // No signal reaches an owner.
            let _ = self.left.wait_for(None, || has_left().then_some(()));
        }
    }

    /// A link has gained or lost chunks.
    pub(crate) fn count_chunks(&self) {
        self.inner.lock().count_chunks();
    }

    /// Returns once the user has heard of every change that the transport shows.
    pub(crate) fn settle(&self) {
        drop(self.inner.lock());
    }

    /// Lets go of the user, once every path is gone.
    pub(crate) fn retire(&self) {
        let _events = self.inner.lock().events.take();
    }

    fn publish(&self, inner: &mut Inner, connectivity_changed: bool) {
        inner.count_chunks();
        if let Some(mut table) = inner.spare.take() {
            table.epoch = (!inner.up.is_empty()).then_some(inner.epoch);
            for link in &inner.up {
                // Both have room for every path.
                let _ = table.links.push_within_capacity(link.clone());
            }
            inner.spare = self.selector.table.replace(Some(table));
            inner.spare.iter_mut().for_each(|old| old.links.clear());
        }
        if let Some(events) = inner.events.as_ref().filter(|_| connectivity_changed) {
            events.connectivity_changed();
        }
    }
}
