// SPDX-License-Identifier: GPL-2.0

//! The server's half of the fence: which links of a session may still start requests.
//!
//! A client resends a lost link's requests over another. The link must be quiet by then, or a first
//! copy that was delayed could start after the resend has ended, and overwrite newer data.

use crate::{link::Link, setup::Setup};
use base::prelude::*;
use rtrs::{
    proto::{connect::Request, gate::LinkId, io::Fence, is_later},
    Cause,
};

pub(crate) const ABANDONED: Cause = Cause::new(ECONNRESET, "the client has moved to another path");

/// The links of a session that are not quiet. A link that has failed stays here until its owner
/// has drained it and removed its directory.
#[derive(Default)]
pub(crate) struct ActiveLinks(pub(crate) KVec<Arc<Setup>>);

impl ActiveLinks {
    pub(crate) fn links(&self) -> impl Iterator<Item = &Link> {
        self.0.iter().map(|setup| &*setup.link)
    }

    /// `link` starts no more requests. Wakes the owners that may be waiting for that.
    pub(crate) fn remove(&mut self, link: &Link) {
        self.0.retain(|other| other.link.id != link.id);
        self.links().for_each(|other| other.health.bell.ring());
    }

    /// Fails the links that `chosen` picks. Returns whether all of them are quiet already.
    fn fail(&self, cause: Cause, chosen: impl Fn(&Link) -> bool) -> bool {
        let active = || self.links().filter(|link| chosen(link));
        active().for_each(|link| link.health.fail(cause));
        active().next().is_none()
    }

    /// Fails the links that the fence of `asker` covers. Returns true, once, when it stands.
    pub(crate) fn fence(&self, asker: &Link) -> bool {
        let stands = |fence: &mut Fence| {
            self.fail(ABANDONED, |other| {
                other.id != asker.id && fence.covers(&other.request.path, other.request.attempt)
            })
        };
        asker.control.lock().fence.take_if(stands).is_some()
    }

    /// Fails the link whose request holds the gate that a resend has met.
    pub(crate) fn abandon(&self, holder: LinkId) {
        self.fail(ABANDONED, |link| link.id == holder);
    }

    /// Fails the links of the attempts that came before the one in `request`.
    pub(crate) fn supersede(&self, request: &Request) {
        let cause = Cause::new(ECONNRESET, "the client has reconnected");
        self.fail(cause, |old| {
            old.request.path == request.path && is_later(request.attempt, old.request.attempt)
        });
    }

    /// Whether `link` must wait with its handshake: what an earlier link of its path has received
    /// must start before anything new does.
    pub(crate) fn hold_back(&self, link: &Link) -> bool {
        self.links().any(|other| {
            let same =
                other.addresses() == link.addresses() || other.request.path == link.request.path;
            same && other.id < link.id
        })
    }
}
