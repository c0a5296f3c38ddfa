// SPDX-License-Identifier: GPL-2.0

//! E0133: the pages behind that buffer give no reference either

use rdma::DmaBuffer;

pub fn case(buffer: &DmaBuffer) -> u8 {
    let (pages, offset) = buffer.whole().pages();
    let mut copy = [0];
    pages.read(offset, &mut copy).unwrap();
    #[cfg(not(broken))]
    let byte = &copy[0];
    #[cfg(broken)]
    let byte = &*pages.as_ptr();
    *byte
}
