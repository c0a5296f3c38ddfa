// SPDX-License-Identifier: GPL-2.0

//! Access modes, and which of them exclude each other.

/// How a client opens a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessMode {
    /// Reads only.
    ReadOnly = 0,
    /// The only writer.
    ReadWrite = 1,
    /// One of at most two writers, while a virtual machine moves.
    Migration = 2,
    /// Extension: one of any number of writers, all in this mode.
    Shared = 3,
}

impl AccessMode {
    const ALL: [Self; 4] = [
        Self::ReadOnly,
        Self::ReadWrite,
        Self::Migration,
        Self::Shared,
    ];

    /// Decodes the mode of an open message.
    pub fn from_wire(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&mode| mode as u8 == code)
    }

    /// Parses a [`keyword`](Self::keyword) in any letter case.
    pub fn parse(word: &[u8]) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|mode| word.eq_ignore_ascii_case(mode.keyword().as_bytes()))
    }

    /// The mode's name in sysfs.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::ReadOnly => "ro",
            Self::ReadWrite => "rw",
            Self::Migration => "migration",
            Self::Shared => "shared",
        }
    }

    /// Whether the mode makes its holder a writer.
    pub fn writes(self) -> bool {
        self != Self::ReadOnly
    }

    /// Whether a device whose other `writers` have these modes may be had in this one.
    pub fn admits(self, mut writers: impl Iterator<Item = Self>) -> bool {
        match self {
            Self::ReadOnly => true,
            Self::ReadWrite => writers.next().is_none(),
            Self::Migration => writers.next() != Some(Self::Shared) && writers.next().is_none(),
            Self::Shared => writers.all(|mode| mode == self),
        }
    }

    /// Whether writers in these two modes can have been let in together.
    pub fn goes_with(self, other: Self) -> bool {
        self.admits([other].into_iter()) || other.admits([self].into_iter())
    }
}
