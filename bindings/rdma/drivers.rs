// SPDX-License-Identifier: GPL-2.0

//! What is known about each of Linux's RDMA drivers, beyond what a device's attributes say.
//!
//! The evidence names functions under `drivers/infiniband` of Linux 7.3, and
//! `Documentation/reference/adapters.md` has more. rnbdctl compiles this file too.

/// Why an adapter cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// Its port speaks iWARP, and immediate data is needed.
    Iwarp,
    /// It has no fast registration, or no invalidation that shuts a peer out.
    Keys,
}

impl Unfit {
    /// The reason, in words.
    pub const fn reason(self) -> &'static str {
        match self {
            Self::Iwarp => "it is iWARP, which lacks immediate data",
            Self::Keys => "its driver cannot take a memory key back from a peer",
        }
    }
}

/// How far the invalidation of a key can be relied on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Invalidation {
    /// Not at all, so no memory may be opened to a peer.
    Unusable,
    /// Only if we ask for it ourselves.
    Local,
    /// Also if a peer asks for it.
    LocalAndRemote,
}

/// A row of the table.
pub(crate) struct Driver {
    /// Its value in `enum rdma_driver_id`, which is part of Linux's ABI.
    pub(crate) id: u32,
    /// If it is unusable: the name by which sysfs shows the driver of its device's parent.
    #[allow(
        dead_code,
        reason = "sysfs does not show the id, so rnbdctl goes by this"
    )]
    pub(crate) parent: Option<&'static str>,
    /// The most bytes to send inline. No C user in Linux sends any, so this needs evidence.
    pub(crate) inline_len: u32,
    pub(crate) invalidation: Invalidation,
}

/// A driver that has not been read gets only what the C users in Linux ask of every driver.
const UNREAD: Driver = usable(0, 0);

const fn usable(id: u32, inline_len: u32) -> Driver {
    Driver {
        id,
        parent: None,
        inline_len,
        invalidation: Invalidation::LocalAndRemote,
    }
}

const fn unusable(id: u32, parent: &'static str) -> Driver {
    Driver {
        parent: Some(parent),
        invalidation: Invalidation::Unusable,
        ..usable(id, 0)
    }
}

/// The table.
pub(crate) const DRIVERS: &[Driver] = &[
    // rxe: copy_inline_data_to_wqe() copies up to RXE_MAX_INLINE_DATA.
    usable(14, 512),
    // siw: siw_invalidate_stag() ignores a key's last byte and its region's state, so a peer could
    // invalidate a registration that has not been carried out.
    Driver {
        invalidation: Invalidation::Local,
        ..usable(18, 0)
    },
    // mlx5: set_data_inl_seg() copies as much as calc_sq_size() has granted.
    usable(1, u32::MAX),
    // mlx4: _mlx4_ib_post_send() ignores the inline flag, and would use a CPU's address for DMA.
    usable(2, 0),
    // bnxt_re: bnxt_re_copy_inline_data() fills one field and bnxt_qplib_put_inline() reads
    // another, so an inline message leaves empty.
    usable(6, 0),
    // irdma: irdma_copy_inline_data() copies up to IRDMA_MAX_INLINE_DATA_SIZE.
    usable(9, 101),
    // ionic: ionic_prep_inline() copies as much as ionic_create_qp() has granted.
    usable(21, u32::MAX),
    // qedr: qedr_prepare_sq_inline_data() copies up to ROCE_REQ_MAX_INLINE_DATA_SIZE.
    usable(11, 256),
    // hns: set_rc_opcode() refuses a local invalidation, and hns_roce_map_mr_sg() may sleep.
    unusable(12, "hns3"),
    // hfi1: rvt_invalidate_rkey() sets a flag that hfi1_rc_rcv() looks at only for a write's first
    // packet, so the rest of a write lands in pages that have been given back.
    unusable(15, "hfi1"),
    // mthca, efa, usnic and mana do not offer IB_DEVICE_MEM_MGT_EXTENSIONS.
    unusable(5, "ib_mthca"),
    unusable(17, "efa"),
    unusable(13, "enic"),
    unusable(20, "mana"),
];

impl Driver {
    /// The row of the driver with that `id`.
    pub(crate) fn with_id(id: u32) -> &'static Self {
        DRIVERS.iter().find(|it| it.id == id).unwrap_or(&UNREAD)
    }
}
