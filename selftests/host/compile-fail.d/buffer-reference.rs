// SPDX-License-Identifier: GPL-2.0

//! E0608: a buffer that a peer can write gives no slice

use rdma::DmaBuffer;

pub fn case(buffer: &DmaBuffer, header: &mut [u8; 8]) {
    #[cfg(not(broken))]
    buffer.whole().read(header).unwrap();
    #[cfg(broken)]
    header.copy_from_slice(&buffer[..8]);
}
