// SPDX-License-Identifier: GPL-2.0

//! The direction of a DMA mapping.

use crate::sys;

/// Which way an adapter moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// It reads the memory.
    Outgoing,
    /// It writes the memory.
    Incoming,
    /// It does both.
    Both,
}

impl Direction {
    #[inline]
    pub(crate) fn raw(self) -> sys::dma_data_direction {
        match self {
            Self::Outgoing => sys::dma_data_direction::DMA_TO_DEVICE,
            Self::Incoming => sys::dma_data_direction::DMA_FROM_DEVICE,
            Self::Both => sys::dma_data_direction::DMA_BIDIRECTIONAL,
        }
    }
}
