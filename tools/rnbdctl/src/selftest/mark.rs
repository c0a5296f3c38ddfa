// SPDX-License-Identifier: GPL-2.0

//! What the selftest writes. Each sector is a whole mark, so a run may end at any point.
//!
//! A mark is `0 magic:16, 16 version:4, 20 stamp:4, 24 offset:8`, little-endian, and then noise that
//! depends on the last two. The stamp tells one write from another.

use std::sync::LazyLock;

use sha2::{Digest, Sha256};

pub const SECTOR: usize = 512;

const MAGIC: &[u8; 16] = b"rnbdctl-selftest";
const VERSION: u32 = 1;
const HEADER: usize = 32;
/// At how many places of [`NOISE`] a sector's part may begin. It is a prime.
const STARTS: u64 = 1531;

static NOISE: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..64u8).flat_map(|n| Sha256::digest([n])).collect());

#[derive(Debug, PartialEq, Eq)]
pub enum Content {
    Zeros,
    Mark { stamp: u32, offset: u64 },
    OtherVersion(u32),
    Data,
}

pub fn fill(sector: &mut [u8], stamp: u32, offset: u64) {
    let start = ((offset / SECTOR as u64 + u64::from(stamp) * 577) % STARTS) as usize;
    sector[..16].copy_from_slice(MAGIC);
    sector[16..20].copy_from_slice(&VERSION.to_le_bytes());
    sector[20..24].copy_from_slice(&stamp.to_le_bytes());
    sector[24..HEADER].copy_from_slice(&offset.to_le_bytes());
    sector[HEADER..].copy_from_slice(&NOISE[start..start + SECTOR - HEADER]);
}

fn field<const N: usize>(sector: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&sector[at..at + N]);
    bytes
}

pub fn classify(sector: &[u8]) -> Content {
    let mut expected = [0; SECTOR];
    if sector == expected {
        return Content::Zeros;
    }
    if !sector.starts_with(MAGIC) {
        return Content::Data;
    }
    let version = u32::from_le_bytes(field(sector, 16));
    if version != VERSION {
        return Content::OtherVersion(version);
    }
    let stamp = u32::from_le_bytes(field(sector, 20));
    let offset = u64::from_le_bytes(field(sector, 24));
    fill(&mut expected, stamp, offset);
    match sector == expected {
        true => Content::Mark { stamp, offset },
        false => Content::Data,
    }
}
