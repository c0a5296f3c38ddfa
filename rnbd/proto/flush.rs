// SPDX-License-Identifier: GPL-2.0

//! What keeps an acknowledged write from dying in the server's cache, and what follows if one has.
//!
//! After such a loss, a failed flush is not enough. It reaches one caller of `fsync` at most, and
//! jbd2 and md ignore it: their next write declares the lost ones safe. So every request fails
//! until all who could have written are gone, or the admin accepts the loss.

/// What becomes of a disk's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    /// The device has no volatile cache, or the server writes through it.
    Durable,
    /// The client keeps a copy of each until it is flushed.
    Copied,
    /// Each is made durable before it ends, for this reason.
    Through(NoCopies),
    /// The admin prefers a stop after a loss.
    Unprotected,
}

/// Why a disk keeps no copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoCopies {
    /// One could land on the newer data of the device's other writer.
    Shared,
    /// After a reboot, the server could not show that nobody else has written.
    NoRecord,
    /// Or that it is the same device.
    NoIdentity,
    /// The disk was mapped without a cache, so its users never flush.
    NoFlushes,
    /// There is no pool, or its pages are smaller than the disk's blocks.
    NoPool,
}

/// What [`Writes`] depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// The server says that the device has a volatile cache.
    pub server_caches: bool,
    /// It said so when the disk was mapped.
    pub takes_flushes: bool,
    /// The device has another writer, or one is waiting to join.
    pub shared: bool,
    /// `protect_writes`.
    pub protect: bool,
}

impl Terms {
    /// Decides, given whether a reboot would leave a record and a way to recognise the device.
    ///
    /// `has_pool` is asked only if nothing else is against copies.
    pub fn writes(
        &self,
        (recorded, recognisable): (bool, bool),
        has_pool: impl FnOnce() -> bool,
    ) -> Writes {
        Writes::Through(match self {
            _ if !self.server_caches => return Writes::Durable,
            _ if !self.takes_flushes => NoCopies::NoFlushes,
            _ if self.shared => NoCopies::Shared,
            _ if !self.protect => return Writes::Unprotected,
            _ if !recorded => NoCopies::NoRecord,
            _ if !recognisable => NoCopies::NoIdentity,
            _ if !has_pool() => NoCopies::NoPool,
            _ => return Writes::Copied,
        })
    }
}

impl Writes {
    /// The words by which programs know it.
    pub fn keywords(self) -> &'static str {
        match self {
            Self::Durable => "durable",
            Self::Copied => "copied",
            Self::Through(NoCopies::Shared) => "through shared",
            Self::Through(NoCopies::NoRecord) => "through no-record",
            Self::Through(NoCopies::NoIdentity) => "through no-identity",
            Self::Through(NoCopies::NoFlushes) => "through no-flushes",
            Self::Through(NoCopies::NoPool) => "through no-pool",
            Self::Unprotected => "unprotected",
        }
    }
}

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

/// Whether a disk is stopped for lost writes.
#[derive(Clone, Debug, Default)]
pub struct Losses {
    loss: Loss,
    count: u64,
}

impl Losses {
    /// Acknowledged writes may be gone. More of them while the disk is stopped count as one loss.
    pub fn lose(&mut self) {
        self.count += u64::from(self.is_clear());
        self.loss = Loss::Unreported;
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
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Whether a request would fail now.
    pub fn has_lost(&self, tenancy: u32) -> bool {
        match self.loss {
            Loss::None => false,
            Loss::Unreported => true,
            Loss::Reported { tenancy: told } => told == tenancy,
        }
    }

    /// The admin knows of the loss and wants the disk to go on. Returns whether there was one.
    pub fn accept(&mut self) -> bool {
        !matches!(core::mem::take(&mut self.loss), Loss::None)
    }
}
