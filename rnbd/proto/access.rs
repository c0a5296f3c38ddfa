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
}

impl AccessMode {
    const ALL: [Self; 3] = [Self::ReadOnly, Self::ReadWrite, Self::Migration];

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
        }
    }

    /// Whether the mode makes its holder a writer.
    pub fn writes(self) -> bool {
        self != Self::ReadOnly
    }

    /// Whether a device that has `writers` may be opened in this mode.
    pub fn admits(self, writers: usize) -> bool {
        match self {
            Self::ReadOnly => true,
            Self::ReadWrite => writers == 0,
            Self::Migration => writers < 2,
        }
    }
}
