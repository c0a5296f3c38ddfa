// SPDX-License-Identifier: GPL-2.0

//! How Linux's drivers differ, by their source. Limits that firmware sets are typical ones.
//!
//! This imitates the drivers, and takes nothing from the table by which the bindings treat them.

use super::types::*;
use kernel::sched::MS;

/// What a driver does with inline data. A number is the most that a queue pair may ask for.
pub(super) enum Inline {
    Copied(u32),
    /// Any queue pair is made, and told that it has none.
    NotGranted,
    /// The message leaves empty.
    Lost(u32),
}

pub(super) struct Profile {
    pub(super) name: &'static str,
    /// Its value in `enum rdma_driver_id`.
    pub(super) id: u32,
    pub(super) is_iwarp: bool,
    pub(super) queue_entries: u32,
    pub(super) send_segments: u32,
    pub(super) region_pages: u32,
    pub(super) takes_gaps: bool,
    pub(super) inline: Inline,
    /// The opcodes that fail a post.
    pub(super) refuses: &'static [ib_wr_opcode],
    /// How long after a failure, and after each later post, the flush comes at the earliest.
    pub(super) flush_delay: u64,
    /// A count of 7 retries ends.
    pub(super) gives_up: bool,
}

/// What most hardware has in common.
const fn hardware(name: &'static str, id: u32, send_segments: u32, inline: Inline) -> Profile {
    Profile {
        name,
        id,
        is_iwarp: false,
        queue_entries: 1 << 15,
        send_segments,
        region_pages: 1 << 16,
        takes_gaps: false,
        inline,
        refuses: &[],
        flush_delay: 0,
        gives_up: true,
    }
}

/// Those that RTRS must work on.
pub(super) static USABLE: [Profile; 7] = [
    Profile {
        region_pages: 512,
        gives_up: false,
        ..hardware("rxe", 14, 32, Inline::Copied(512))
    },
    Profile {
        takes_gaps: true,
        ..hardware("mlx5", 1, 30, Inline::Copied(828))
    },
    Profile {
        queue_entries: 16351,
        region_pages: 511,
        ..hardware("mlx4", 2, 32, Inline::NotGranted)
    },
    Profile {
        region_pages: 512,
        ..hardware("bnxt_re", 6, 6, Inline::Lost(96))
    },
    Profile {
        queue_entries: 4063,
        flush_delay: 20 * MS,
        ..hardware("irdma", 9, 13, Inline::Copied(101))
    },
    hardware("ionic", 21, 8, Inline::Copied(224)),
    hardware("qedr", 11, 4, Inline::Copied(256)),
];

/// Those that it must refuse. All claim to have fast registration.
pub(super) static UNUSABLE: [Profile; 4] = [
    Profile {
        is_iwarp: true,
        refuses: IMMEDIATES,
        ..hardware("siw", 18, 6, Inline::Copied(80))
    },
    Profile {
        is_iwarp: true,
        refuses: IMMEDIATES,
        ..hardware("qedr over iWARP", 11, 4, Inline::Copied(256))
    },
    Profile {
        refuses: &[ib_wr_opcode_IB_WR_LOCAL_INV],
        ..hardware("hns", 12, 32, Inline::Lost(32))
    },
    hardware("hfi1", 15, 32, Inline::NotGranted),
];

const IMMEDIATES: &[ib_wr_opcode] = &[
    ib_wr_opcode_IB_WR_SEND_WITH_IMM,
    ib_wr_opcode_IB_WR_RDMA_WRITE_WITH_IMM,
];

/// The names of the drivers from which the seed picks.
pub fn usable_drivers() -> Vec<&'static str> {
    USABLE.iter().map(|profile| profile.name).collect()
}

impl Profile {
    /// What a queue pair gets that asks for `wanted`, unless it is refused.
    pub(super) fn grant(&self, mut wanted: ib_qp_cap) -> Option<ib_qp_cap> {
        match self.inline {
            Inline::Copied(most) | Inline::Lost(most) if wanted.max_inline_data > most => {
                return None
            }
            Inline::Copied(_) | Inline::Lost(_) => (),
            Inline::NotGranted => wanted.max_inline_data = 0,
        }
        let entries = wanted.max_send_wr.max(wanted.max_recv_wr);
        (entries <= self.queue_entries && wanted.max_send_sge <= self.send_segments)
            .then_some(wanted)
    }
}
