// SPDX-License-Identifier: GPL-2.0

//! Requests of each size that takes another way through the protocol or the adapter.

use std::{collections::BTreeSet, panic::resume_unwind, thread};

use rtrs_proto::mailbox::{FIRST_CHUNKS, MAX_DATA};

use super::scratch::{Extent, Scratch, END};
use crate::{error::Result, state::Disk};

/// So many at once make the server grant further chunks.
const DEPTH: usize = 2 * FIRST_CHUNKS;

/// Up to [`DEPTH`] that do not overlap, and lie against the device's start and end.
fn extents(len: usize, skew: usize) -> Vec<Extent> {
    let offsets = (0..(END / len).min(DEPTH / 2)).map(|n| n * len);
    let positions = offsets.flat_map(|offset| [offset, 2 * END - offset - len]);
    let extent = |position| Extent {
        position,
        len,
        skew,
    };
    positions.map(extent).collect()
}

fn at_once(extents: &[Extent], work: impl Fn(Extent) -> Result + Sync) -> Result {
    thread::scope(|scope| {
        let threads = extents.iter().map(|it| scope.spawn(|| work(*it)));
        let mut threads = threads.collect::<Vec<_>>().into_iter();
        threads.try_for_each(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

/// Both sides of each limit, and a request that the block layer must split.
fn classes(block: usize, largest: usize) -> BTreeSet<usize> {
    let limits = [4096, MAX_DATA, largest].map(|limit| [limit, limit + block]);
    let all = limits.into_iter().flatten().chain([block, 64 << 10, END]);
    all.map(|len| (len - len % block).clamp(block, END))
        .collect()
}

pub fn run(scratch: &Scratch, disk: &Disk) -> Result<String> {
    let limit = |file| disk.dir.join("queue").number(file).unwrap_or(0) as usize;
    let sizes = classes(scratch.block, limit("max_sectors_kb") << 10);
    // Memory that begins and ends within a page: one size for the mailbox, and one for a chunk.
    let skew = (limit("dma_alignment") + 1).max(512);
    let skewed = [MAX_DATA, 32 << 10].map(|len| (len.max(scratch.block), skew));
    for (len, skew) in sizes.iter().map(|&len| (len, 0)).chain(skewed) {
        let extents = extents(len, skew);
        at_once(&extents, |extent| scratch.write(extent))?;
        scratch.flush()?;
        at_once(&extents, |extent| scratch.verify(extent))?;
    }
    scratch.verify_all()?;
    let sizes: Vec<_> = sizes.iter().map(usize::to_string).collect();
    Ok(format!(
        "{} bytes, unaligned memory, flushes",
        sizes.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_whole_blocks_on_both_sides_of_each_limit() {
        let usual = [512, 4096, 4608, 8192, 8704, 65536, 126976, 127488, END];
        assert_eq!(classes(512, 124 << 10), usual.into());
        let large = [32 << 10, 64 << 10, END];
        assert_eq!(classes(32 << 10, 4 << 20), large.into());
    }
}
