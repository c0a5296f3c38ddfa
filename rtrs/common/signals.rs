// SPDX-License-Identifier: GPL-2.0

//! Messages that are an immediate and nothing else.

use crate::proto::imm::Imm;
use base::prelude::*;
use core::mem::discriminant;
use rdma::{Remote, SendQueue};

/// Signals that wait for room in the send queue. A later one replaces an earlier one of its kind,
/// so a peer cannot make them pile up.
#[derive(Default)]
pub struct Signals {
    /// An end sends up to four kinds. The entries in use come first.
    pending: [Option<Imm>; 4],
}

impl Signals {
    /// Queues `signal`.
    pub fn raise(&mut self, signal: Imm) {
        let kind = discriminant(&signal);
        let mut entries = self.pending.iter_mut();
        if let Some(entry) = entries.find(|e| e.is_none_or(|other| discriminant(&other) == kind)) {
            *entry = Some(signal);
        }
    }

    /// Sends what fits.
    #[inline(always)]
    pub fn flush(&mut self, queue: &mut SendQueue<'_>) -> Result {
        match self.pending {
            [None, ..] => Ok(()),
            [Some(_), ..] => self.send(queue),
        }
    }

    #[cold]
    fn send(&mut self, queue: &mut SendQueue<'_>) -> Result {
        while let [Some(signal), second, third, fourth] = self.pending {
            if queue.room() == 0 {
                break;
            }
            queue.write(None, Remote::default(), Some(signal.encode()), None)?;
            self.pending = [second, third, fourth, None];
        }
        Ok(())
    }
}
