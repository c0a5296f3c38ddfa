// SPDX-License-Identifier: GPL-2.0

//! Short names for long things. They are stored, so the function must never change.

use core::fmt;

/// A 128-bit FNV-1a hash. It tells things apart, but does not withstand a forger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(pub [u8; 16]);

impl Digest {
    /// Hashes `parts`, each after its length as eight little-endian bytes.
    pub fn of(parts: &[&[u8]]) -> Self {
        const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
        const PRIME: u128 = (1 << 88) | 0x13b;

        let mix = |hash: u128, byte: &u8| (hash ^ u128::from(*byte)).wrapping_mul(PRIME);
        let hash = parts.iter().fold(BASIS, |hash, part| {
            let len = (part.len() as u64).to_le_bytes();
            len.iter().chain(*part).fold(hash, mix)
        });
        Self(hash.to_be_bytes())
    }

    /// Parses 32 hexadecimal digits, with any dashes between them, as in a UUID.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (mut value, mut digits) = (0u128, 0usize);
        for &byte in text.trim_ascii().iter().filter(|&&byte| byte != b'-') {
            value = (value << 4) | u128::from(char::from(byte).to_digit(16)?);
            digits += 1;
        }
        (digits == 32).then_some(Self(value.to_be_bytes()))
    }

    /// The next in order, if there is one.
    pub fn successor(self) -> Option<Self> {
        Some(Self(
            u128::from_be_bytes(self.0).checked_add(1)?.to_be_bytes(),
        ))
    }

    /// Reads a field in which zeros stand for nothing.
    pub(super) fn unless_zero(bytes: [u8; 16]) -> Option<Self> {
        (bytes != [0; 16]).then_some(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
