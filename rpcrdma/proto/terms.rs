// SPDX-License-Identifier: GPL-2.0

//! What the two ends tell each other when they connect.

/// The size of our send and receive buffers.
pub const INLINE: usize = 4096;

/// The unit of the sizes, and what a silent peer is taken to have.
const KIB: usize = 1024;
/// The format's identifier and version.
const FORMAT: [u8; 5] = [0xf6, 0xab, 0x0e, 0x18, 1];
const ACCEPTS_INVALIDATION: u8 = 1;

/// The private data of our connect request.
pub fn request() -> [u8; 8] {
    let ([a, b, c, d, version], size) = (FORMAT, (INLINE / KIB - 1) as u8);
    [a, b, c, d, version, ACCEPTS_INVALIDATION, size, size]
}

/// The longest messages of a connection, with their headers. Each is 1024 to [`INLINE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// To the server.
    pub send: usize,
    /// From the server.
    pub receive: usize,
}

impl Terms {
    /// What every server takes.
    pub const LEAST: Self = Self {
        send: KIB,
        receive: KIB,
    };

    /// Reads the server's private data. Other layers may have put theirs in front.
    pub fn settle(private_data: &[u8]) -> Self {
        let size = |encoded: u8| ((usize::from(encoded) + 1) * KIB).min(INLINE);
        let ours = |bytes: &&[u8]| bytes.starts_with(&FORMAT);
        match private_data.windows(8).find(ours) {
            Some(&[.., its_send, its_receive]) => Self {
                send: size(its_receive),
                receive: size(its_send),
            },
            Some(_) | None => Self::LEAST,
        }
    }
}
