// SPDX-License-Identifier: GPL-2.0

//! E0608: a window that a peer can write gives no slice

use rdma::DmaBuffer;

pub fn case(window: &DmaBuffer, header: &mut [u8; 8]) {
    #[cfg(not(broken))]
    window.whole().read(header).unwrap();
    #[cfg(broken)]
    header.copy_from_slice(&window[..8]);
}
