// SPDX-License-Identifier: GPL-2.0

//! Admin messages, for which the caller sleeps.

use crate::{
    request::{Epoch, Submission},
    transport::Transport,
};
use base::{
    pages::Pages,
    payload::{PagesOwner, Payload},
    prelude::*,
    sync::Promise,
};
use rtrs::proto::io::Direction;

/// Outlives a caller that a fatal signal has taken away.
struct Call {
    reply: Option<Arc<Pages>>,
    result: Arc<Promise<()>>,
}

impl PagesOwner for Call {
    fn pages(&self) -> Option<&Pages> {
        self.reply.as_deref()
    }

    fn completed(&self, result: Result) {
        self.result.give(result);
    }
}

impl Transport {
    /// Sends `message` on the admin connection and sleeps until it is answered.
    ///
    /// It is a read that fills `reply`, or a write without data if that is empty. `ECONNABORTED`
    /// means that the epoch is over. After `EINTR` the server may still act on the message.
    pub fn call(&self, epoch: Epoch, message: &[u8], reply: &mut [u8]) -> Result {
        let (direction, pages) = match reply.len() {
            0 => (Direction::Write, None),
            len => (Direction::Read, Some(Pages::new(len)?)),
        };
        let call = Arc::new(
            Call {
                reply: pages,
                result: Promise::new()?,
            },
            GFP_KERNEL,
        )?;
        let request = Submission {
            id: self.permits.take(|| self.selector.wake_owners())?,
            cid: 0,
            direction,
            message,
            resent: false,
        };
        let payload = Payload::from_pages(call.clone());
        if let Err((refusal, payload)) = self.send(epoch, &request, payload, false) {
            self.permits
                .finish(request.id, payload, Err(refusal.into()));
        }
        call.result.wait(None)?;
        call.pages().map_or(Ok(()), |pages| pages.read(0, reply))
    }
}
