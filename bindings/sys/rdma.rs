// SPDX-License-Identifier: GPL-2.0

//! The C interface of `rdma_rust_verbs`: the kernel crate's, and what is generated from `rdma.c`.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unknown_lints,
    unnecessary_transmutes,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

pub use kernel::bindings::*;
use kernel::ffi;

include!(concat!(env!("SYS_DIR"), "/rdma_generated.rs"));

/// Says who handles the completion of a send.
#[inline]
pub fn set_send_cqe(request: &mut ib_send_wr, cqe: *mut ib_cqe) {
    request.__bindgen_anon_1.wr_cqe = cqe;
}

/// Says who handles the completion of a receive.
#[inline]
pub fn set_recv_cqe(request: &mut ib_recv_wr, cqe: *mut ib_cqe) {
    request.__bindgen_anon_1.wr_cqe = cqe;
}

/// What the work request behind a completion was given.
#[inline]
pub fn completed_cqe(completion: &ib_wc) -> *mut ib_cqe {
    // SAFETY: Both members are eight bytes for which any value is valid.
    unsafe { completion.__bindgen_anon_1.wr_cqe }
}

/// The immediate data of a receive, in host byte order.
#[inline]
pub fn immediate(completion: &ib_wc) -> Option<u32> {
    let present = completion.wc_flags as ib_wc_flags & ib_wc_flags_IB_WC_WITH_IMM != 0;
    // SAFETY: The flag says that the driver has set this member.
    present.then(|| u32::from_be(unsafe { completion.ex.imm_data }))
}

/// The key that a receive has invalidated.
#[inline]
pub fn invalidated_key(completion: &ib_wc) -> Option<u32> {
    let present = completion.wc_flags as ib_wc_flags & ib_wc_flags_IB_WC_WITH_INVALIDATE != 0;
    // SAFETY: The flag says that the driver has set this member.
    present.then(|| unsafe { completion.ex.invalidate_rkey })
}

/// The bytes of a global identifier.
#[inline]
pub fn gid_bytes(gid: &ib_gid) -> [u8; 16] {
    // SAFETY: Both members are sixteen bytes for which any value is valid.
    unsafe { gid.raw }
}

/// Gives RoCE address attributes their destination's Ethernet address.
#[inline]
pub fn set_destination_mac(attributes: &mut rdma_ah_attr, dmac: [u8; 6]) {
    attributes.__bindgen_anon_1.roce = roce_ah_attr { dmac };
}

/// The management datagram that a buffer has received.
#[inline]
pub fn received_mad(buffer: &ib_mad_recv_buf) -> *mut ib_mad {
    // SAFETY: Both members are pointers to the same bytes.
    unsafe { buffer.__bindgen_anon_1.mad }
}

/// Where an adapter finds a mapped entry, and its length.
#[inline]
pub fn dma_range(entry: &scatterlist) -> (u64, u32) {
    #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
    return (entry.dma_address, entry.dma_length);
    #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
    return (entry.dma_address, entry.length);
}

/// Makes an entry describe `len` bytes that are mapped at `address`.
pub fn set_dma_range(entry: &mut scatterlist, address: u64, len: u32) {
    (entry.dma_address, entry.length) = (address, len);
    #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
    {
        entry.dma_length = len;
    }
}
