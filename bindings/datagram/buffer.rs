// SPDX-License-Identifier: GPL-2.0

//! Memory for one datagram, with one owner at a time.

use crate::{port::Port, source::Header};
use kernel::prelude::*;
use rdma::{Direction, DmaBuffer};

/// Room for one datagram, to send or to receive. It may be dropped in any context.
///
/// # Invariants
///
/// Only the queue pair that holds the buffer uses another handle to `memory`. That has room for a
/// header besides the capacity.
pub struct Buffer {
    pub(crate) memory: DmaBuffer,
    pub(crate) len: usize,
    /// For its owner to know it by. It starts as the buffer's index in [`Buffer::many`].
    pub tag: usize,
}

impl Buffer {
    /// `count` empty buffers for datagrams of up to `capacity` bytes. Sleeps.
    ///
    /// Their memory stays mapped until the port is dropped, so reuse them.
    pub fn many(port: &Port, count: usize, capacity: usize) -> Result<KVVec<Self>> {
        let size = capacity.checked_add(Header::LEN).ok_or(EINVAL)?;
        let memory = DmaBuffer::many(&port.domain, count, size, Direction::Both)?;
        let mut buffers = KVVec::with_capacity(count, GFP_KERNEL)?;
        for (tag, memory) in memory.into_iter().enumerate() {
            // INVARIANT: The DMA buffers are new, and do not overlap.
            buffers.push(
                Self {
                    memory,
                    len: 0,
                    tag,
                },
                GFP_KERNEL,
            )?;
        }
        Ok(buffers)
    }

    /// The bytes in the largest datagram that it holds.
    pub fn capacity(&self) -> usize {
        self.memory.size() - Header::LEN
    }

    /// Makes `parts`, one after the other, the datagram to send. More than fits gives `EMSGSIZE`,
    /// and leaves it empty.
    pub fn fill(&mut self, parts: &[&[u8]]) -> Result {
        self.len = 0;
        let mut len = 0;
        for part in parts {
            if part.len() > self.capacity() - len {
                return Err(EMSGSIZE);
            }
            self.memory.at(len, part.len())?.write(part)?;
            len += part.len();
        }
        self.len = len;
        Ok(())
    }
}

/// Why a queue has not taken what it was given, and that back.
pub struct Refused<T>(pub Error, pub T);

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.0
    }
}
