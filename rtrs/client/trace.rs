// SPDX-License-Identifier: GPL-2.0

//! What goes into the `rtrs_clt` trace events.

#[path = "../../bindings/trace/rtrs_clt.rs"]
mod events;

use crate::{history::Event, request::Submission, stats::Stats};
use base::prelude::*;
use core::fmt::Display;
use rtrs::{
    proto::{
        io::Direction,
        path::{self, AfterDrain, State},
    },
    Ends,
};

/// The names by which a link's requests are traced.
pub(crate) struct Label {
    session: KVec<u8>,
    ends: Ends,
}

impl Label {
    pub(crate) fn new(name: &[u8], ends: Ends) -> Result<Self> {
        let mut session = KVec::new();
        session.extend_from_slice(name, GFP_KERNEL)?;
        Ok(Self { session, ends })
    }

    /// The link has taken a request, and has not sent it yet.
    #[inline(always)]
    pub(crate) fn submit(&self, request: &Submission<'_>, data_len: usize) {
        events::rtrs_clt_submit(|emit| {
            emit(
                &Escaped(&self.session),
                &self.ends,
                request.id.into(),
                request.cid as u32,
                request.direction == Direction::Write,
                data_len as u32,
                request.message.len() as u32,
                request.resent,
            );
        });
    }

    /// A request ends. Its id must not be free yet.
    #[inline(always)]
    pub(crate) fn complete(&self, id: u16, result: Result) {
        events::rtrs_clt_complete(|emit| {
            let errno = result.err().map_or(0, Error::to_errno);
            emit(&Escaped(&self.session), &self.ends, id.into(), errno);
        });
    }
}

type PathEvent = fn(&dyn Display, &dyn Display, u32, i32, i32, i32, i32);

/// A path, as its events show it.
pub(crate) struct Path<'a> {
    pub(crate) session: &'a [u8],
    pub(crate) address: &'a dyn Display,
    pub(crate) machine: &'a path::Path,
    pub(crate) max_attempts: i32,
    pub(crate) stats: &'a Stats,
}

impl Path<'_> {
    /// An attempt to connect begins.
    pub(crate) fn attempt(&self) {
        if self.machine.attempt() > 1 {
            events::rtrs_clt_reconnect_work(|emit| self.describe(emit));
        }
    }

    /// A link or an attempt has ended, and the state does not show it yet.
    pub(crate) fn failure(&self, event: Event) {
        if matches!(event, Event::Lost(why) | Event::ConnectFailed(why) if why.error != ECANCELED) {
            events::rtrs_rdma_error_recovery(|emit| self.describe(emit));
        }
    }

    /// The path is to stay down.
    pub(crate) fn close(&self) {
        events::rtrs_clt_close_conns(|emit| self.describe(emit));
    }

    fn describe(&self, emit: PathEvent) {
        let count = |count: u64| i32::try_from(count).unwrap_or(i32::MAX);
        let state = match self.machine.state() {
            State::Connecting if self.machine.attempt() == 1 => events::CONNECTING,
            State::Connecting
            | State::Waiting { .. }
            | State::Closing(AfterDrain::Retry | AfterDrain::Reconnect) => events::RECONNECTING,
            State::Connected => events::CONNECTED,
            State::Closing(AfterDrain::Close | AfterDrain::Die) => events::CLOSING,
            State::Closed => events::CLOSED,
            State::Dead => events::DEAD,
        };
        emit(
            &Escaped(self.session),
            self.address,
            state,
            count(self.machine.failures().into()),
            self.max_attempts,
            count(self.stats.failed_reconnects.load(Relaxed)),
            count(self.stats.reconnects.load(Relaxed)),
        );
    }
}
