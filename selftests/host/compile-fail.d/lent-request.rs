// SPDX-License-Identifier: GPL-2.0

//! E0382: a block request cannot be ended while its pages are lent

use base::payload::Payload;
use block::mq::{Driver, Request, Verdict};
use kernel::prelude::*;

pub fn case<'r, D: Driver<Note = ()>>(
    request: Request<'r, D>,
    send: fn(Payload) -> Result<(), (Error, Payload)>,
) -> Verdict<'r> {
    match request.lend((), true, send) {
        #[cfg(not(broken))]
        Ok(verdict) => verdict,
        #[cfg(broken)]
        Ok(_) => request.fail(EIO),
        Err((error, request)) => request.fail(error),
    }
}
