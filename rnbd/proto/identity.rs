// SPDX-License-Identifier: GPL-2.0

//! Whether the device that came back after an outage is the one that went away.

use super::{digest::Digest, message::OpenReply};
use core::fmt;

/// What a server says about a device to let clients recognise it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// Differs for each boot of each server.
    pub boot: Digest,
    /// The same for as long as the device and its cache exist, and so within one boot.
    pub instance: Digest,
    /// The same for this storage in every boot, if the server can tell.
    pub identity: Option<Digest>,
    /// Counts the flushes of the server's own that have failed.
    pub failed_flushes: u32,
}

impl Marks {
    /// Marks the device that begins at sector `start` of a disk.
    ///
    /// `label` stands for the disk's lasting name, and `sequence` is its `diskseq`.
    pub fn new(boot: Digest, label: Option<Digest>, sequence: u64, start: u64) -> Self {
        let start = start.to_le_bytes();
        Self {
            boot,
            instance: Digest::of(&[&boot.0, &sequence.to_le_bytes(), &start]),
            identity: label.map(|label| Digest::of(&[&label.0, &start])),
            failed_flushes: 0,
        }
    }

    /// The most lasting name that the device has.
    pub fn key(&self) -> Digest {
        self.identity.unwrap_or(self.instance)
    }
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
    /// The server has rebooted, and cannot show what the name leads to.
    Unrecognisable,
}

impl fmt::Display for Changed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Smaller { was, now } => write!(f, "smaller: {now} sectors instead of {was}"),
            Self::BlockSize { was, now } => {
                write!(f, "with block size {now} instead of {was}")
            }
            Self::AnotherDisk => f.write_str("as another disk"),
            Self::Unrecognisable => {
                f.write_str("after a reboot, and has no identity to know it by")
            }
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
pub struct KnownDevice {
    logical_block_size: u16,
    /// From the last server that gave any. They outlast a spell with one that gives none.
    marks: Option<Marks>,
    /// Whether `marks` describe the latest open, and so the cache that holds recent writes.
    current: bool,
}

impl KnownDevice {
    /// Remembers the first open.
    pub fn new(reply: &OpenReply, marks: Option<Marks>) -> Self {
        Self {
            logical_block_size: reply.logical_block_size,
            marks,
            current: marks.is_some(),
        }
    }

    /// Whether the present server could recognise the device after a reboot.
    pub fn is_recognisable(&self) -> bool {
        self.current && self.marks.is_some_and(|marks| marks.identity.is_some())
    }

    /// The device's identity, as last given.
    pub fn identity(&self) -> Option<Digest> {
        self.marks?.identity
    }

    /// Judges a later open of a disk that relies on `sectors`. A refusal changes nothing.
    ///
    /// A server that gives no marks is trusted.
    pub fn reopened(
        &mut self,
        reply: &OpenReply,
        marks: Option<Marks>,
        sectors: u64,
    ) -> Result<Cache, Changed> {
        let mut new = *self;
        let cache = new.replace(reply, marks)?;
        if reply.sectors < sectors {
            return Err(Changed::Smaller {
                was: sectors,
                now: reply.sectors,
            });
        }
        if let Some((was, now)) = self.marks.zip(marks) {
            match was.identity.zip(now.identity) {
                _ if was.instance == now.instance => {}
                Some((was, now)) if was == now => {}
                None if was.boot != now.boot => return Err(Changed::Unrecognisable),
                Some(_) | None => return Err(Changed::AnotherDisk),
            }
        }
        new.marks = marks.or(self.marks);
        *self = new;
        Ok(cache)
    }

    /// Takes whatever was opened for the disk's device, if the disk can address it.
    pub fn replace(&mut self, reply: &OpenReply, marks: Option<Marks>) -> Result<Cache, Changed> {
        if reply.logical_block_size != self.logical_block_size {
            return Err(Changed::BlockSize {
                was: self.logical_block_size,
                now: reply.logical_block_size,
            });
        }
        let cache = |marks: Option<Marks>| marks.map(|m| (m.instance, m.failed_flushes));
        let survived = self.current && cache(self.marks) == cache(marks);
        *self = Self::new(reply, marks);
        Ok(match survived {
            true => Cache::Survived,
            false => Cache::Unknown,
        })
    }
}
