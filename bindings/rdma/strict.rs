// SPDX-License-Identifier: GPL-2.0

//! For tests: makes a software adapter as strict as a real one. Only `SELFTESTS=1` builds this.

use crate::{direction::Direction, limits::Limits, params};
use base::pages::Pages;
use core::ops::Range;
use kernel::{prelude::*, sync::Arc};

/// This many bytes share a mark.
const GRAIN: usize = 8;

const ADAPTERS: u8 = 0;
const CPUS: u8 = 1;

/// Lowers `limits` to the module's parameters.
pub(crate) fn lower(limits: Limits) -> Limits {
    let lowered = |limit: usize, to: u32| limit.min(to as usize);
    Limits {
        queue_entries: lowered(limits.queue_entries, params::max_queue_entries.get()),
        send_segments: lowered(limits.send_segments, params::max_send_segments.get()),
        region_pages: lowered(limits.region_pages, params::max_region_pages.get()),
        ..limits
    }
}

/// Whether payloads are to be mapped as if through bounce buffers.
pub(crate) fn bounces() -> bool {
    params::bounce.get()
}

/// The adapter's own copy of a buffer.
///
/// Software adapters need no DMA syncs. With this they miss each kind, as real ones may: what the
/// CPU wrote does not reach the adapter, what the adapter wrote does not reach the CPU, and bytes
/// that the CPU never handed back stay as they were.
#[derive(Clone)]
pub(crate) struct Bounce {
    copy: Arc<Pages>,
    /// Whose turn it is with each grain. One that the two share counts as the adapter's.
    marks: Arc<Pages>,
}

impl Bounce {
    /// For a buffer of `len` bytes, if the module's parameter asks for one. Sleeps.
    pub(crate) fn new(len: usize) -> Result<Option<Self>> {
        if !params::bounce.get() {
            return Ok(None);
        }
        let (copy, marks) = (Pages::new(len)?, Pages::new(len.div_ceil(GRAIN))?);
        Ok(Some(Self { copy, marks }))
    }

    /// What is mapped in place of the buffer.
    pub(crate) fn copy(&self) -> &Arc<Pages> {
        &self.copy
    }

    /// Gives the CPU `range` of `buffer`, unless it still has the start of it.
    #[cold]
    pub(crate) fn to_cpu(&self, buffer: &Pages, range: Range<usize>, way: Direction) -> Result {
        let grains = range.start.div_ceil(GRAIN)..range.end / GRAIN;
        let mut first = [ADAPTERS];
        if !grains.is_empty() {
            self.marks.read(grains.start, &mut first)?;
        }
        if way == Direction::Outgoing || first == [CPUS] {
            return Ok(());
        }
        self.mark(grains, CPUS)?;
        buffer.copy_from(range.start, &self.copy, range.start, range.len())
    }

    /// Gives the adapter `range` of `buffer`.
    #[cold]
    pub(crate) fn to_adapter(&self, buffer: &Pages, range: Range<usize>, way: Direction) -> Result {
        if way != Direction::Outgoing {
            self.mark(range.start / GRAIN..range.end.div_ceil(GRAIN), ADAPTERS)?;
        }
        if way != Direction::Incoming {
            (self.copy).copy_from(range.start, buffer, range.start, range.len())?;
        }
        Ok(())
    }

    fn mark(&self, grains: Range<usize>, whose: u8) -> Result {
        let marks = [whose; 256];
        for start in grains.clone().step_by(marks.len()) {
            let piece = marks.get(..grains.end - start).unwrap_or(&marks);
            self.marks.write(start, piece)?;
        }
        Ok(())
    }
}
