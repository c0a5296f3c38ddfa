// SPDX-License-Identifier: GPL-2.0

//! What goes into the `rtrs_srv` trace events.

#[path = "../../bindings/trace/rtrs_srv.rs"]
mod events;

use crate::{link::Link, session::Session};
use base::prelude::*;
use rtrs::proto::io::Direction;

/// Request `id` of `link` is answered. Its id must not be free yet.
#[inline(always)]
pub(crate) fn reply(session: &Session, link: &Link, id: u16, direction: Direction, errno: u16) {
    events::send_io_resp_imm(|emit| {
        emit(
            &Escaped(&session.name),
            &link.ends,
            match link.health.has_failed() {
                true => events::CLOSING,
                false => events::CONNECTED,
            },
            id.into(),
            direction == Direction::Write,
            link.terms.new_keys,
            -i32::from(errno),
        );
    });
}
