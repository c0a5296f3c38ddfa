// SPDX-License-Identifier: GPL-2.0

//! A request that its user has given up on, and that the server may still answer.
//!
//! It keeps its id until then. The server still has a read's key, and a write under a key that is
//! invalid would break the connection. So the key is closed just long enough to lead it elsewhere.

use crate::{
    by_chunk::Chunk,
    request::{Outcome, Step},
};
use base::prelude::*;
use rdma::{Completion, DmaBuffer, Handler, SendQueue};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// On a list, and not to be sent.
    Unsent,
    /// Only the reply is missing.
    Sent,
    /// On a list, to close its key.
    ToClose,
    Closing,
    /// On a list, to open its key on the sink.
    ToDivert,
    Diverted,
}

pub(crate) struct Abandoned {
    stage: Stage,
    answered: bool,
    pub(crate) by_mail: bool,
    /// The length of its data.
    pub(crate) len: usize,
}

impl Abandoned {
    pub(crate) fn new(stage: Stage, by_mail: bool, len: usize) -> Self {
        Self {
            stage,
            answered: false,
            by_mail,
            len,
        }
    }

    pub(crate) fn advance(
        &mut self,
        id: u16,
        queue: &mut SendQueue<'_>,
        chunk: &mut Chunk,
        sink: &DmaBuffer,
    ) -> Result<Step> {
        self.stage = match self.stage {
            Stage::Unsent => return Ok(Step::Dropped),
            Stage::ToDivert if self.answered => return Ok(Step::Dropped),
            Stage::ToClose | Stage::ToDivert if queue.room() == 0 => return Ok(Step::NoRoom),
            Stage::ToClose => (chunk.data.close(queue, id.into())).map(|()| Stage::Closing)?,
            Stage::ToDivert => {
                (chunk.data.divert(queue, sink, self.len)).map(|()| Stage::Diverted)?
            }
            Stage::Sent | Stage::Closing | Stage::Diverted => return Err(EINVAL),
        };
        Ok(Step::Taken)
    }

    pub(crate) fn awaits_reply(&self) -> bool {
        !self.answered && self.stage != Stage::Unsent
    }

    pub(crate) fn answer(&mut self) -> Outcome {
        self.answered = true;
        match self.stage {
            Stage::Sent => Outcome::Abandoned {
                payload: None,
                needs_step: false,
            },
            Stage::Diverted => {
                self.stage = Stage::ToClose;
                Outcome::NeedsStep
            }
            Stage::Unsent | Stage::ToClose | Stage::Closing | Stage::ToDivert => Outcome::Pending,
        }
    }

    pub(crate) fn settle<H: Handler>(
        &mut self,
        chunk: &mut Chunk,
        completion: &Completion<'_, H>,
    ) -> Outcome {
        if self.stage != Stage::Closing {
            return Outcome::Pending;
        }
        let payload = chunk.data.unload(completion);
        if !chunk.data.is_idle() {
            return Outcome::Pending;
        }
        self.stage = Stage::ToDivert;
        let needs_step = !self.answered;
        Outcome::Abandoned {
            payload,
            needs_step,
        }
    }
}
