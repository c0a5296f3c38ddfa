// SPDX-License-Identifier: GPL-2.0

//! A protection domain, with one completion queue and one region of memory.

use crate::{cm::Id, created, sys};
use std::{io, ops::Range, ptr, rc::Rc};

const COMPLETIONS: i32 = 1023;

/// Memory that can be the target of an RDMA write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// Its first byte's address.
    pub address: u64,
    /// The key that opens it.
    pub key: u32,
}

/// What the connections of one path share. Peers may write all of its memory at any time, so that
/// is only ever copied.
///
/// # Invariants
///
/// Outside `new`, the pointers are live and ours. `memory` is a mapping of `size` bytes, which
/// `region` covers. `id` keeps their device open.
pub struct ProtectionDomain {
    pub(crate) pd: *mut sys::ibv_pd,
    pub(crate) cq: *mut sys::ibv_cq,
    region: *mut sys::ibv_mr,
    memory: *mut u8,
    size: usize,
    pub(crate) id: Rc<Id>,
}

/// A work request has ended.
pub struct Completion {
    /// As given when it was posted.
    pub tag: u64,
    /// How it went.
    pub outcome: Outcome,
    /// For a datagram that was received, the number of the queue pair that sent it.
    pub sender: u32,
}

/// How a work request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The peer's adapter has taken it.
    Sent,
    /// A send has filled that much of the buffer, or an RDMA write has used it up.
    Received {
        /// The bytes in the buffer.
        len: usize,
        /// The immediate data, in host byte order.
        immediate: Option<u32>,
    },
    /// The queue pair had failed already.
    Flushed,
    /// The key does not open that memory.
    AccessDenied,
    /// Any other `enum ibv_wc_status`.
    Failed(u32),
}

impl ProtectionDomain {
    /// A domain on the device of `id`, with `size` bytes of zeros.
    pub fn new(id: &Rc<Id>, size: usize) -> io::Result<Rc<Self>> {
        let device = id.device()?;
        let (protection, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: A new mapping at an address of the kernel's choice disturbs nothing.
        let memory = unsafe { libc::mmap(ptr::null_mut(), size, protection, flags, -1, 0) };
        if memory == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let mut this = Self {
            pd: ptr::null_mut(),
            cq: ptr::null_mut(),
            region: ptr::null_mut(),
            memory: memory.cast(),
            size,
            id: id.clone(),
        };
        // SAFETY: The device is open.
        this.pd = created(unsafe { sys::ibv_alloc_pd(device) })?;
        let (context, channel) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The device is open, and the other pointers are optional.
        this.cq = created(unsafe { sys::ibv_create_cq(device, COMPLETIONS, context, channel, 0) })?;
        let access = (sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE) as i32;
        // SAFETY: The domain is live. The memory outlives the region, and is never referred to.
        this.region = created(unsafe { sys::ibv_reg_mr(this.pd, memory, size, access) })?;
        Ok(Rc::new(this))
    }

    /// The address of each byte in `range`. Panics unless they all exist.
    fn bytes(&self, range: Range<usize>) -> impl Iterator<Item = *mut u8> + '_ {
        assert!(range.start <= range.end && range.end <= self.size);
        range.map(|at| self.memory.wrapping_add(at))
    }

    /// Copies `range` out of the memory.
    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: The byte is mapped, and has a value whatever the adapter is doing to it.
        let read = |byte: *mut u8| unsafe { byte.read_volatile() };
        self.bytes(range).map(read).collect()
    }

    /// Copies `bytes` into the memory.
    pub fn write(&self, at: usize, bytes: &[u8]) {
        for (to, from) in self.bytes(at..at + bytes.len()).zip(bytes) {
            // SAFETY: The byte is mapped, and nothing refers to it.
            unsafe { to.write_volatile(*from) };
        }
    }

    /// How a peer reaches the byte at `at`.
    pub fn remote(&self, at: usize) -> Remote {
        Remote {
            address: (self.memory.addr() + at) as u64,
            // SAFETY: The region is live.
            key: unsafe { (*self.region).rkey },
        }
    }

    /// Describes `range` for a work request. Panics unless it exists.
    pub(crate) fn segment(&self, range: Range<usize>) -> sys::ibv_sge {
        assert!(range.start <= range.end && range.end <= self.size);
        sys::ibv_sge {
            addr: self.remote(range.start).address,
            length: range.len().try_into().expect("a message is below 4 GiB"),
            // SAFETY: The region is live.
            lkey: unsafe { (*self.region).lkey },
        }
    }

    /// The driver's functions, which the header's inline functions call.
    pub(crate) fn driver(&self) -> sys::ibv_context_ops {
        // SAFETY: The domain is live.
        let device = unsafe { (*self.pd).context };
        // SAFETY: So is its device.
        unsafe { (*device).ops }
    }

    /// The next completion, if there is one.
    pub fn poll(&self) -> io::Result<Option<Completion>> {
        let poll = self.driver().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        let mut raw = sys::ibv_wc::default();
        // SAFETY: The queue is live and this driver's, and there is room for one completion.
        match unsafe { poll(self.cq, 1, &mut raw) } {
            0 => return Ok(None),
            1 => (),
            _ => return Err(io::Error::other("cannot poll the completion queue")),
        }
        // SAFETY: Both members of the union are 32-bit numbers, and it started out as zeros.
        let immediate = u32::from_be(unsafe { raw.__bindgen_anon_1.imm_data });
        let immediate = (raw.wc_flags & sys::IBV_WC_WITH_IMM != 0).then_some(immediate);
        let outcome = match (raw.status, raw.opcode) {
            (sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV) => Outcome::Received {
                len: raw.byte_len as usize,
                immediate,
            },
            (sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV_RDMA_WITH_IMM) => {
                Outcome::Received { len: 0, immediate }
            }
            (sys::IBV_WC_SUCCESS, _) => Outcome::Sent,
            (sys::IBV_WC_WR_FLUSH_ERR, _) => Outcome::Flushed,
            (sys::IBV_WC_REM_ACCESS_ERR, _) => Outcome::AccessDenied,
            (status, _) => Outcome::Failed(status),
        };
        Ok(Some(Completion {
            tag: raw.wr_id,
            outcome,
            sender: raw.src_qp,
        }))
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // No queue pair is left, since each holds a reference.
        // SAFETY: The region is ours.
        if !self.region.is_null() && unsafe { sys::ibv_dereg_mr(self.region) } != 0 {
            // The adapter may still write the memory.
            return;
        }
        if !self.cq.is_null() {
            // SAFETY: The queue is ours, and unused.
            unsafe { sys::ibv_destroy_cq(self.cq) };
        }
        if !self.pd.is_null() {
            // SAFETY: The domain is ours, and unused.
            unsafe { sys::ibv_dealloc_pd(self.pd) };
        }
        // SAFETY: The mapping is ours, and no region covers it.
        unsafe { libc::munmap(self.memory.cast(), self.size) };
    }
}
