// SPDX-License-Identifier: GPL-2.0

//! Names of sessions and devices.

use super::digest::Digest;
use core::{cmp::Ordering, fmt};

/// The longest name: an open message has 255 bytes for it and its NUL.
pub const MAX_LEN: usize = 254;

/// Up to [`MAX_LEN`] bytes, none of them NUL.
#[derive(Clone, PartialEq, Eq)]
pub struct Name {
    bytes: [u8; MAX_LEN],
    len: u8,
}

impl Name {
    /// Copies `text`, unless it is too long or holds a NUL.
    pub fn new(text: &[u8]) -> Option<Self> {
        if text.contains(&0) {
            return None;
        }
        let mut bytes = [0; MAX_LEN];
        bytes.get_mut(..text.len())?.copy_from_slice(text);
        let len = text.len().try_into().ok()?;
        Some(Self { bytes, len })
    }

    /// The name, without a terminator.
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len.into()).unwrap_or_default()
    }

    /// The name, and then zeros.
    pub(super) fn to_wire(&self) -> [u8; MAX_LEN + 1] {
        core::array::from_fn(|n| self.as_bytes().get(n).copied().unwrap_or(0))
    }

    /// Reads a field up to its terminator, if it has one.
    pub(super) fn from_wire(field: &[u8; MAX_LEN + 1]) -> Option<Self> {
        field.split(|&byte| byte == 0).next().and_then(Self::new)
    }

    /// Whether both spell one path, apart from repeated slashes and `.` components.
    pub fn same_path(&self, other: &Self) -> bool {
        self.components().eq(other.components())
    }

    /// The same for names that spell [the same path](Self::same_path).
    pub fn path_digest(&self) -> Digest {
        (self.components()).fold(Digest::default(), |before, part| {
            Digest::of(&[&before.0, part])
        })
    }

    /// Displays it as one word, with a space escaped too.
    pub fn word(&self) -> impl fmt::Display + '_ {
        Word(self)
    }

    fn components(&self) -> impl Iterator<Item = &[u8]> {
        self.as_bytes()
            .split(|&byte| byte == b'/')
            .filter(|part| !matches!(part, [] | [b'.']))
    }
}

/// The empty name.
impl Default for Name {
    fn default() -> Self {
        let (bytes, len) = ([0; MAX_LEN], 0);
        Self { bytes, len }
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_bytes().cmp(other.as_bytes())
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Escapes what is not printable, since a peer chooses the names that the server logs.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.as_bytes().escape_ascii())
    }
}

struct Word<'a>(&'a Name);

impl fmt::Display for Word<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_bytes().iter().try_for_each(|byte| match byte {
            b' ' => f.write_str("\\x20"),
            _ => write!(f, "{}", byte.escape_ascii()),
        })
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}
