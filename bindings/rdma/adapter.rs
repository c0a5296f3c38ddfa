// SPDX-License-Identifier: GPL-2.0

//! What one port of a device can do, by its attributes and by the table of drivers.

use crate::{
    drivers::{Driver, Invalidation, Unfit},
    limits::{Limits, REGION_PAGE},
    strict, sys,
};
use base::prelude::*;

/// How a region deals with a list whose pieces do not meet at the ends of pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gaps {
    /// It takes any list.
    Allowed,
    /// It refuses one, and mapping a list makes none.
    Refused,
    /// It refuses one, and bounce buffers make them: see [`crate::edges`].
    MustBeAvoided,
}

pub(crate) struct Adapter {
    pub(crate) limits: Limits,
    pub(crate) inline_len: u32,
    pub(crate) invalidation: Invalidation,
    pub(crate) gaps: Gaps,
    is_iwarp: bool,
}

impl Adapter {
    /// # Safety
    ///
    /// `device` must be registered, and have that `port`.
    pub(crate) unsafe fn new(device: *mut sys::ib_device, port: u32) -> Self {
        // SAFETY: The device is registered, and these are constant while it is.
        let (attributes, vectors, id, dma_device) = unsafe {
            (
                &(*device).attrs,
                (*device).num_comp_vectors,
                (*device).ops.driver_id,
                (*device).dma_device,
            )
        };
        let driver = Driver::with_id(id);
        // Only bounce buffers limit this, and a software adapter has none.
        let longest_mapping = match dma_device.is_null() {
            true => usize::MAX,
            // SAFETY: A registered device keeps the one that does its DMA.
            false => unsafe { sys::dma_max_mapping_size(dma_device) },
        };
        let region_pages = attributes.max_fast_reg_page_list_len as usize;
        let registers = sys::ib_device_cap_flags_IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
        let takes_gaps = u64::from(sys::ib_kernel_cap_flags_IBK_SG_GAPS_REG);
        Self {
            limits: strict::lower(Limits {
                queue_entries: attributes.max_qp_wr as usize,
                completion_entries: attributes.max_cqe as usize,
                send_segments: attributes.max_send_sge as usize,
                // All of a region's memory may be contiguous, and so one mapping.
                region_pages: region_pages.min(longest_mapping / REGION_PAGE),
                vectors: vectors.max(1) as usize,
                peer_reads: attributes.max_qp_rd_atom as usize,
            }),
            inline_len: driver.inline_len,
            invalidation: match attributes.device_cap_flags & registers {
                0 => Invalidation::Unusable,
                _ => driver.invalidation,
            },
            gaps: match attributes.kernel_cap_flags & takes_gaps {
                0 if longest_mapping != usize::MAX || strict::bounces() => Gaps::MustBeAvoided,
                0 => Gaps::Refused,
                _ => Gaps::Allowed,
            },
            // SAFETY: By the caller's promise.
            is_iwarp: unsafe { sys::rdma_protocol_iwarp(device, port) },
        }
    }

    /// Checks that it can open memory to a peer, and close it again.
    pub(crate) fn check_keys(&self) -> Result<(), Unfit> {
        match self.invalidation {
            Invalidation::Unusable => Err(Unfit::Keys),
            Invalidation::Local | Invalidation::LocalAndRemote => Ok(()),
        }
    }

    /// Checks that it can also send and write with an immediate.
    pub(crate) fn check_all(&self) -> Result<(), Unfit> {
        match self.is_iwarp {
            true => Err(Unfit::Iwarp),
            false => self.check_keys(),
        }
    }
}

/// Each reason has an errno that nothing else gives while connecting, so a peer can be told too.
impl From<Unfit> for Error {
    fn from(unfit: Unfit) -> Self {
        match unfit {
            Unfit::Iwarp => EMEDIUMTYPE,
            Unfit::Keys => ENOPROTOOPT,
        }
    }
}

impl Unfit {
    /// The reason that `error` stands for, if any.
    pub fn of(error: Error) -> Option<Self> {
        let all = [Self::Iwarp, Self::Keys];
        all.into_iter().find(|unfit| error == (*unfit).into())
    }
}
