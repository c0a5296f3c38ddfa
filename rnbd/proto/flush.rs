// SPDX-License-Identifier: GPL-2.0

//! Keeps a disk from going on without writes that may have died in the server's cache.
//!
//! After such a loss, a failed flush is not enough. It reaches one caller of `fsync` at most, and
//! jbd2 and md ignore it: their next write declares the lost ones safe. So every request fails
//! until all who could have written are gone, or the admin accepts the loss.

/// Names the writes that one flush covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FlushSeq(u64);

/// The request must fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WritesLost;

#[derive(Clone, Copy, Debug, Default)]
enum Loss {
    #[default]
    None,
    Unreported,
    Reported {
        tenancy: u32,
    },
}

/// Tracks whether any acknowledged write is still only in the server's cache.
#[derive(Clone, Debug, Default)]
pub struct FlushTracker {
    /// A write was acknowledged after the latest flush began.
    dirty: bool,
    issued: FlushSeq,
    durable: FlushSeq,
    loss: Loss,
    losses: u64,
}

impl FlushTracker {
    /// The server acknowledged a write that it may only have cached.
    ///
    /// Until the next other call, repeating this one changes nothing.
    pub fn cached_write(&mut self) {
        self.dirty = true;
    }

    /// A request is about to be sent. It need not ask while [`Self::is_clear`].
    ///
    /// `tenancy` changes each time the disk's last user closes it.
    pub fn admit(&mut self, tenancy: u32) -> Result<(), WritesLost> {
        if self.has_lost(tenancy) {
            self.loss = Loss::Reported { tenancy };
            return Err(WritesLost);
        }
        self.loss = Loss::None;
        Ok(())
    }

    /// Whether no loss is left to look into.
    pub fn is_clear(&self) -> bool {
        matches!(self.loss, Loss::None)
    }

    /// How often writes may have been lost.
    pub fn losses(&self) -> u64 {
        self.losses
    }

    /// A flush is about to be sent, or sent again.
    pub fn begin_flush(&mut self, tenancy: u32) -> Result<FlushSeq, WritesLost> {
        self.admit(tenancy)?;
        if core::mem::take(&mut self.dirty) {
            self.issued.0 += 1;
        }
        Ok(self.issued)
    }

    /// The server acknowledged the flush that was given `seq`.
    pub fn flushed(&mut self, seq: FlushSeq) {
        self.durable = self.durable.max(seq);
    }

    /// The server's cache may be gone. Returns whether it held any writes.
    pub fn cache_lost(&mut self) -> bool {
        let unflushed = core::mem::take(&mut self.dirty) || self.durable < self.issued;
        self.durable = self.issued;
        if unflushed {
            self.loss = Loss::Unreported;
            self.losses += 1;
        }
        unflushed
    }

    /// Whether a request would fail now.
    pub fn has_lost(&self, tenancy: u32) -> bool {
        match self.loss {
            Loss::None => false,
            Loss::Unreported => true,
            Loss::Reported { tenancy: told } => told == tenancy,
        }
    }

    /// The admin knows of the loss and wants the disk to go on.
    ///
    /// The cache may have survived, with those writes still in it for a later crash to lose.
    pub fn accept_loss(&mut self) {
        self.dirty |= !matches!(core::mem::take(&mut self.loss), Loss::None);
    }
}
