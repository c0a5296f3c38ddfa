// SPDX-License-Identifier: GPL-2.0

//! Keeps a flush from vouching for writes that may have died in the server's cache.
//!
//! After such a loss, one failed flush is not enough: it reaches one caller of `fsync`, and the
//! next caller would be told that its lost writes are safe. So every flush fails until all who
//! could have written are gone, or the admin accepts the loss.

/// Names the writes that one flush covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// The flush must fail.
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
pub struct Ledger {
    /// A write was acknowledged after the latest flush began.
    dirty: bool,
    issued: Ticket,
    durable: Ticket,
    loss: Loss,
}

impl Ledger {
    /// The server acknowledged a write that it may only have cached.
    ///
    /// Until the next other call, repeating this one changes nothing.
    pub fn cached_write(&mut self) {
        self.dirty = true;
    }

    /// A flush is about to be sent, or sent again.
    ///
    /// `tenancy` changes each time the disk's last user closes it.
    pub fn begin_flush(&mut self, tenancy: u32) -> Result<Ticket, WritesLost> {
        if self.has_lost(tenancy) {
            self.loss = Loss::Reported { tenancy };
            return Err(WritesLost);
        }
        if core::mem::take(&mut self.dirty) {
            self.issued.0 += 1;
        }
        Ok(self.issued)
    }

    /// The server acknowledged the flush that was given `ticket`.
    pub fn flushed(&mut self, ticket: Ticket) {
        self.durable = self.durable.max(ticket);
    }

    /// The server's cache may be gone. Returns whether it held any writes.
    pub fn cache_lost(&mut self) -> bool {
        let unflushed = core::mem::take(&mut self.dirty) || self.durable < self.issued;
        self.durable = self.issued;
        if unflushed {
            self.loss = Loss::Unreported;
        }
        unflushed
    }

    /// Whether a flush would fail now.
    pub fn has_lost(&self, tenancy: u32) -> bool {
        match self.loss {
            Loss::None => false,
            Loss::Unreported => true,
            Loss::Reported { tenancy: told } => told == tenancy,
        }
    }

    /// The admin knows of the loss and wants flushes to work again.
    ///
    /// The cache may have survived, with those writes still in it for a later crash to lose.
    pub fn accept_loss(&mut self) {
        self.dirty |= !matches!(core::mem::take(&mut self.loss), Loss::None);
    }
}
