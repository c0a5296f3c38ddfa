// SPDX-License-Identifier: GPL-2.0

//! Whether the device that came back after an outage is the one that went away.

use super::message::OpenReply;
use core::fmt;

/// Differs for each boot of each server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BootId(pub [u8; 16]);

impl BootId {
    /// Parses the text form of a UUID.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (mut value, mut digits) = (0u128, 0usize);
        for &byte in text.trim_ascii().iter().filter(|&&byte| byte != b'-') {
            value = (value << 4) | u128::from(char::from(byte).to_digit(16)?);
            digits += 1;
        }
        (digits == 32).then_some(Self(value.to_be_bytes()))
    }
}

/// What a server says about a device to let clients recognise it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// The same for a disk in every boot. All zero if the server cannot tell.
    pub identity: [u8; 6],
    /// Within one boot, the same for as long as the device and its cache exist.
    pub instance: u32,
}

impl Marks {
    /// Marks the device that begins at sector `start` of a disk.
    ///
    /// `label` is the disk's lasting name or empty, and `sequence` is its `diskseq`.
    pub fn new(label: &[u8], sequence: u64, start: u64) -> Self {
        let [a, b, c, d, e, f, ..] = hash(label, start).to_be_bytes();
        Self {
            identity: match label {
                [] => [0; 6],
                _ => [a, b, c, d, e, f | 1],
            },
            instance: (hash(&sequence.to_le_bytes(), start) >> 32) as u32,
        }
    }

    fn known_identity(&self) -> Option<[u8; 6]> {
        (self.identity != [0; 6]).then_some(self.identity)
    }
}

/// 64-bit FNV-1a over `bytes`, then over `start` in little-endian order.
fn hash(bytes: &[u8], start: u64) -> u64 {
    let start = start.to_le_bytes();
    let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().chain(&start).fold(0xcbf2_9ce4_8422_2325, mix)
}

/// Why a device is not accepted back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Changed {
    /// It shrank.
    Smaller {
        /// The sectors that it must have.
        was: u64,
        /// The sectors that it has.
        now: u64,
    },
    /// Its logical block size differs.
    BlockSize {
        /// The mapped disk's.
        was: u16,
        /// The device's.
        now: u16,
    },
    /// The name leads to other storage.
    AnotherDisk,
}

impl fmt::Display for Changed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Smaller { was, now } => write!(f, "smaller: {now} sectors instead of {was}"),
            Self::BlockSize { was, now } => {
                write!(f, "with block size {now} instead of {was}")
            }
            Self::AnotherDisk => f.write_str("as another disk"),
        }
    }
}

/// What became of the server's write cache during an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cache {
    /// The server has shown that it is intact.
    Survived,
    /// It may be gone.
    Unknown,
}

/// What a client remembers of the device behind a disk.
#[derive(Clone, Copy, Debug)]
pub struct Backing {
    logical_block_size: u16,
    /// From the last server that gave marks. It outlasts a spell with one that gives none.
    instance: Option<(BootId, u32)>,
    identity: Option<[u8; 6]>,
    /// Whether `instance` describes the latest open, and so the cache that holds recent writes.
    current: bool,
}

impl Backing {
    /// Remembers the first open. `boot` is from the session info reply before it.
    pub fn new(reply: &OpenReply, boot: Option<BootId>) -> Self {
        Self {
            logical_block_size: reply.logical_block_size,
            instance: boot.map(|boot| (boot, reply.marks.instance)),
            identity: boot.and(reply.marks.known_identity()),
            current: boot.is_some(),
        }
    }

    /// Judges a later open of a disk that relies on `sectors`. A refusal changes nothing.
    pub fn reopened(
        &mut self,
        reply: &OpenReply,
        boot: Option<BootId>,
        sectors: u64,
    ) -> Result<Cache, Changed> {
        let new = Self::new(reply, boot);
        if new.logical_block_size != self.logical_block_size {
            return Err(Changed::BlockSize {
                was: self.logical_block_size,
                now: new.logical_block_size,
            });
        }
        if reply.sectors < sectors {
            return Err(Changed::Smaller {
                was: sectors,
                now: reply.sectors,
            });
        }

        let same_instance = new.instance.is_some() && new.instance == self.instance;
        let same_boot = boot.is_some() && boot == self.instance.map(|(boot, _)| boot);
        let another = match self.identity.zip(new.identity) {
            Some((was, now)) => was != now,
            None => same_boot,
        };
        if another && !same_instance {
            return Err(Changed::AnotherDisk);
        }

        let survived = same_instance && self.current;
        self.instance = new.instance.or(self.instance);
        self.identity = new.identity.or(self.identity);
        self.current = new.current;
        Ok(if survived {
            Cache::Survived
        } else {
            Cache::Unknown
        })
    }
}
