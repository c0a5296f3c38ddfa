// SPDX-License-Identifier: GPL-2.0

//! What requests and bios have in common.

/// What an I/O does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// Reads data.
    Read,
    /// Writes data.
    Write,
    /// Flushes the write cache.
    Flush,
    /// Declares a range unused.
    Discard,
    /// Destroys every copy of a range.
    SecureErase,
    /// Fills a range with zeroes.
    WriteZeroes,
}

impl Operation {
    #[inline]
    pub(crate) fn has_data(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

/// An I/O without its data.
#[derive(Clone, Copy)]
pub struct Io {
    /// What it does.
    pub operation: Operation,
    /// Where its range starts, in units of 512 bytes. 0 for a flush.
    pub sector: u64,
    /// Its range's length.
    pub bytes: u32,
    /// Its I/O priority.
    pub priority: u16,
    /// Somebody waits for it.
    pub sync: bool,
    /// The write is durable when it ends.
    pub fua: bool,
    /// The cache is flushed before the write.
    pub preflush: bool,
    /// Zeroed blocks stay allocated.
    pub no_unmap: bool,
}

impl Io {
    /// A flush of the write cache.
    pub const FLUSH: Self = Self {
        operation: Operation::Flush,
        sector: 0,
        bytes: 0,
        priority: 0,
        sync: true,
        fua: false,
        preflush: true,
        no_unmap: false,
    };
}

/// A queue's limits. A zero maximum means that the operation is not supported.
#[derive(Clone, Copy)]
pub struct Limits {
    /// In bytes.
    pub logical_block_size: u32,
    /// In bytes.
    pub physical_block_size: u32,
    /// The largest read or write.
    pub max_hw_sectors: u32,
    /// The most segments in a request.
    pub max_segments: u16,
    /// The largest write-zeroes request.
    pub max_write_zeroes_sectors: u32,
    /// The largest secure erase.
    pub max_secure_erase_sectors: u32,
    /// The largest discard.
    pub max_discard_sectors: u32,
    /// In bytes.
    pub discard_granularity: u32,
    /// In bytes.
    pub discard_alignment: u32,
    /// Writes are volatile until a flush.
    pub write_cache: bool,
    /// The device does FUA by itself.
    pub fua: bool,
}
