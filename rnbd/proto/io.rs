// SPDX-License-Identifier: GPL-2.0

//! The I/O message.

use super::wire::{Header, Kind, Malformed};
use zerocopy::{
    little_endian::{U16, U32, U64},
    FromBytes as _,
};

/// Bytes in a sector, whatever the device's block size.
pub const SECTOR_SIZE: u32 = 512;

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Reads data.
    Read = 0,
    /// Writes data.
    Write = 1,
    /// Makes the writes that were acknowledged before it durable.
    Flush = 2,
    /// Declares a range unused.
    Discard = 3,
    /// Destroys every copy of a range.
    SecureErase = 4,
    /// Fills a range with zeroes.
    WriteZeroes = 5,
}

impl Operation {
    #[inline]
    fn from_wire(code: u8) -> Option<Self> {
        Some(match code {
            0 => Self::Read,
            1 => Self::Write,
            2 => Self::Flush,
            3 => Self::Discard,
            4 => Self::SecureErase,
            5 => Self::WriteZeroes,
            _ => return None,
        })
    }

    /// Whether it changes the device's contents. Exactly these travel as RTRS writes.
    #[inline]
    pub fn modifies(self) -> bool {
        !matches!(self, Self::Read | Self::Flush)
    }
}

/// The bits of [`Io::flags`].
pub mod flag {
    /// Somebody waits for the request.
    pub const SYNC: u32 = 0x100;
    /// The write is durable once acknowledged.
    pub const FUA: u32 = 0x200;
    /// The cache is flushed before the write.
    pub const PREFLUSH: u32 = 0x400;
    /// Zeroed blocks stay allocated.
    pub const NO_UNMAP: u32 = 0x800;
    /// Every flag that has a meaning.
    pub const ALL: u32 = SYNC | FUA | PREFLUSH | NO_UNMAP;
}

/// A request for I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Io {
    /// The id from the open reply.
    pub device: u32,
    /// What to do.
    pub operation: Operation,
    /// Bits from [`flag`].
    pub flags: u32,
    /// Where the range starts.
    pub sector: u64,
    /// The range's length.
    pub bytes: u32,
    /// A Linux I/O priority.
    pub priority: u16,
}

/// The part that every client sends.
#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
struct Fixed {
    header: Header,
    device: U32,
    sector: U64,
    operation_and_flags: U32,
    bytes: U32,
}

#[derive(zerocopy_derive::IntoBytes)]
#[repr(C)]
struct Whole {
    fixed: Fixed,
    priority: U16,
    padding: [u8; 6],
}

impl Io {
    /// A flush of `device`, with the flags that blk-mq's own have.
    pub fn flush(device: u32) -> Self {
        Self {
            device,
            operation: Operation::Flush,
            flags: flag::SYNC | flag::FUA | flag::PREFLUSH,
            sector: 0,
            bytes: 0,
            priority: 0,
        }
    }

    /// Encodes the message.
    #[inline]
    pub fn encode(&self) -> [u8; 32] {
        zerocopy::transmute!(Whole {
            fixed: Fixed {
                header: Header::new(Kind::Io),
                device: self.device.into(),
                sector: self.sector.into(),
                operation_and_flags: (self.operation as u32 | self.flags).into(),
                bytes: self.bytes.into(),
            },
            priority: self.priority.into(),
            padding: [0; 6],
        })
    }

    /// Decodes a message of [`Kind::Io`]. Old clients end theirs before the priority.
    #[inline]
    pub fn decode(message: &[u8]) -> Result<Self, Malformed> {
        let (fixed, rest) = Fixed::read_from_prefix(message).map_err(|_| Malformed::Short)?;
        let word = fixed.operation_and_flags.get();
        Ok(Self {
            device: fixed.device.get(),
            operation: Operation::from_wire(word as u8).ok_or(Malformed::Operation)?,
            flags: word & flag::ALL,
            sector: fixed.sector.get(),
            bytes: fixed.bytes.get(),
            priority: rest.first_chunk().copied().map_or(0, u16::from_le_bytes),
        })
    }

    /// Checks the message against the RTRS request that carried it.
    #[inline]
    pub fn check(&self, rtrs_write: bool, data_len: usize) -> Result<(), Malformed> {
        use Operation::*;

        if self.operation.modifies() != rtrs_write {
            return Err(Malformed::Direction);
        }
        let (data, may_be_empty) = match self.operation {
            Read => (self.bytes, false),
            Write => (self.bytes, self.flags & flag::PREFLUSH != 0),
            Flush if self.bytes != 0 => return Err(Malformed::Length),
            Flush => (0, true),
            Discard | SecureErase | WriteZeroes => (0, false),
        };
        if data as usize != data_len || (self.bytes == 0 && !may_be_empty) {
            return Err(Malformed::Length);
        }
        if self.flags & (flag::FUA | flag::PREFLUSH) != 0
            && !matches!(self.operation, Write | Flush)
        {
            return Err(Malformed::Flags);
        }
        Ok(())
    }
}
