// SPDX-License-Identifier: GPL-2.0

//! What goes into the `rtrs_clt` trace events.

#[path = "../../bindings/trace/rtrs_clt.rs"]
mod events;

use crate::{
    history::Event,
    link::Link,
    path::{Control, Path},
    transport, Direction,
};
use base::linux::{prelude::*, sync::atomic::Relaxed};
use base::text::Escaped;
use core::fmt::Display;
use rtrs::{
    proto::path::{AdminAction, AfterDrain, State},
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
}

/// `link` has taken a request, and has not sent it yet.
#[inline(always)]
pub(crate) fn submit(link: &Link, order: &transport::Order<'_>, data_len: usize) {
    events::rtrs_clt_submit(|emit| {
        if let Some(label) = link.label.as_ref() {
            emit(
                &Escaped(&label.session),
                &label.ends,
                order.id.into(),
                order.cid as u32,
                order.direction == Direction::Write,
                data_len as u32,
                order.message.len() as u32,
                order.resent,
            );
        }
    });
}

/// A request of `link` ends. Its id must not be free yet.
#[inline(always)]
pub(crate) fn complete(link: &Link, id: u16, result: Result) {
    events::rtrs_clt_complete(|emit| {
        if let Some(label) = link.label.as_ref() {
            let errno = result.err().map_or(0, Error::to_errno);
            emit(&Escaped(&label.session), &label.ends, id.into(), errno);
        }
    });
}

/// An attempt to connect begins.
pub(crate) fn attempt(path: &Path, control: &Control) {
    if control.machine.attempt() > 1 {
        events::rtrs_clt_reconnect_work(|emit| describe(path, control, emit));
    }
}

/// A link or an attempt has ended, and the state does not show it yet.
pub(crate) fn failure(path: &Path, control: &Control, event: Event) {
    if matches!(event, Event::Lost(cause) | Event::ConnectFailed(cause) if cause.error != ECANCELED)
    {
        events::rtrs_rdma_error_recovery(|emit| describe(path, control, emit));
    }
}

/// An order is about to be given.
pub(crate) fn order(path: &Path, control: &Control, order: AdminAction) {
    if order != AdminAction::Reconnect {
        close(path, control);
    }
}

/// The path is to stay down.
pub(crate) fn close(path: &Path, control: &Control) {
    events::rtrs_clt_close_conns(|emit| describe(path, control, emit));
}

type PathEvent = fn(&dyn Display, &dyn Display, u32, i32, i32, i32, i32);

fn describe(path: &Path, control: &Control, emit: PathEvent) {
    let count = |count: u64| i32::try_from(count).unwrap_or(i32::MAX);
    let state = match control.machine.state() {
        State::Connecting if control.machine.attempt() == 1 => events::CONNECTING,
        State::Connecting
        | State::Waiting { .. }
        | State::Closing(AfterDrain::Retry | AfterDrain::Reconnect) => events::RECONNECTING,
        State::Connected => events::CONNECTED,
        State::Closing(AfterDrain::Close | AfterDrain::Die) => events::CLOSING,
        State::Closed => events::CLOSED,
        State::Dead => events::DEAD,
    };
    emit(
        &Escaped(&path.session.name),
        match &control.ends {
            Some(ends) => ends,
            None => &path.address,
        },
        state,
        count(control.machine.failures().into()),
        path.session.settings.max_reconnect_attempts.load(Relaxed),
        count(path.stats.failed_reconnects.load(Relaxed)),
        count(path.stats.reconnects.load(Relaxed)),
    );
}
