// SPDX-License-Identifier: GPL-2.0

//! Well-formed messages, and the means to spoil them.

use user_verbs::Remote;

/// The types of immediates.
pub mod imm {
    pub const REQUEST: u32 = 0;
    pub const REPLY: u32 = 1 << 28;
    pub const SHRINK: u32 = 7 << 28;
    pub const HEARTBEAT: u32 = 8 << 28;
    pub const HEARTBEAT_ACK: u32 = 9 << 28;
    pub const MAIL: u32 = 10 << 28;
    pub const GROW: u32 = 11 << 28;
    pub const GRANT: u32 = 12 << 28;
    pub const FENCE: u32 = 13 << 28;
    pub const FENCED: u32 = 14 << 28;
    pub const LONE_REPLY: u32 = 15 << 28;
    pub const TYPE: u32 = 15 << 28;
    /// In a mail.
    pub const WRAPPED: u32 = 1 << 26;
    /// Where a reply has its errno.
    pub const ERRNO_SHIFT: u32 = 19;
}

/// The length of a connect request, and of an accept.
pub const CONNECT_LEN: usize = 56;
/// Records begin at multiples of this.
pub const UNIT: usize = 64;

pub const READ: u32 = 0;
pub const WRITE: u32 = 1;
pub const FLUSH: u32 = 2;
pub const DISCARD: u32 = 3;

/// Setting and getting little-endian fields.
pub trait Fields: Sized {
    fn with(self, at: usize, bytes: &[u8]) -> Self;
    fn resized(self, len: usize) -> Self;
    fn field(&self, at: usize, len: usize) -> usize;

    fn with16(self, at: usize, value: u16) -> Self {
        self.with(at, &value.to_le_bytes())
    }

    fn with32(self, at: usize, value: u32) -> Self {
        self.with(at, &value.to_le_bytes())
    }

    fn with64(self, at: usize, value: u64) -> Self {
        self.with(at, &value.to_le_bytes())
    }

    /// Where the descriptor at `at` leads. No module may reveal an address of the kernel in one.
    fn remote(&self, at: usize) -> Remote {
        let address = self.field(at, 8) as u64;
        assert!(address >> 63 == 0, "{address:#x} is the kernel's address");
        Remote {
            address,
            key: self.field(at + 8, 4) as u32,
        }
    }
}

impl Fields for Vec<u8> {
    fn with(mut self, at: usize, bytes: &[u8]) -> Self {
        self[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }

    fn resized(mut self, len: usize) -> Self {
        self.resize(len, 0);
        self
    }

    fn field(&self, at: usize, len: usize) -> usize {
        let bytes = self[at..at + len].iter().rev();
        bytes.fold(0, |value, byte| (value << 8) | usize::from(*byte))
    }
}

/// What a case does to a well-formed message.
pub type Spoil = fn(Vec<u8>) -> Vec<u8>;

pub fn past(remote: Remote, offset: usize) -> Remote {
    Remote {
        address: remote.address + offset as u64,
        ..remote
    }
}

fn greeting() -> Vec<u8> {
    vec![0; 4].with16(0, 0x1bbd).with16(2, 0x0200)
}

fn features(extended: bool) -> &'static [u8] {
    match extended {
        true => b"RsX1\x05",
        false => b"",
    }
}

/// The request for the first of two connections. `number` names both the session and the path.
pub fn connect(number: u64, extended: bool) -> Vec<u8> {
    let request = vec![0; 56].with(2, &greeting()).with16(8, 2).with16(10, 1);
    let request = request.with64(12, number).with64(28, number);
    request.with(44, &[1]).with(45, features(extended))
}

pub fn accept(depth: usize, chunk_size: usize, new_keys: bool, extended: bool) -> Vec<u8> {
    let accept = greeting().resized(56).with16(6, depth as u16);
    let accept = accept.with32(8, chunk_size as u32 - 4096).with32(12, 4096);
    (accept.with32(16, u32::from(new_keys) << 1)).with(20, features(extended))
}

pub fn reject(errno: i16) -> Vec<u8> {
    greeting().resized(56).with16(4, errno as u16)
}

pub fn descriptor(remote: Remote, len: usize) -> Vec<u8> {
    let start = vec![0; 16].with64(0, remote.address);
    start.with32(8, remote.key).with32(12, len as u32)
}

pub fn write_header(message_len: usize) -> Vec<u8> {
    vec![0; 4].with16(0, 2).with16(2, message_len as u16)
}

pub fn read_header(message_len: usize, buffer: Remote, len: usize) -> Vec<u8> {
    let header = vec![0; 8].with16(0, 3).with16(2, message_len as u16);
    match len {
        0 => header,
        _ => [header.with16(6, 1), descriptor(buffer, len)].concat(),
    }
}

pub fn new_key(id: usize, key: u32) -> Vec<u8> {
    vec![0; 8].with16(0, 4).with16(2, id as u16).with32(4, key)
}

pub fn fence(path: u64) -> Vec<u8> {
    vec![0; 18].with64(0, path).with16(16, 1)
}

/// The immediate of a batch of `len` bytes.
pub fn mail(len: usize) -> u32 {
    imm::MAIL | (((len / UNIT) as u32) << 13)
}

/// A record of either kind. `code` is a request's direction or a reply's errno.
pub fn record(id: usize, code: u16, message: &[u8], data_len: usize, data: &[u8]) -> Vec<u8> {
    let header = vec![0; 8].with16(0, id as u16).with16(2, code);
    let header = (header.with16(4, message.len() as u16)).with16(6, data_len as u16);
    let message = message.to_vec().resized(message.len().next_multiple_of(8));
    let record = [&header, &message, data].concat();
    let len = record.len().next_multiple_of(UNIT);
    record.resized(len)
}

pub fn session_info() -> Vec<u8> {
    vec![0; 36].with(4, &[2])
}

pub fn open(name: &str, writable: bool) -> Vec<u8> {
    let open = vec![0; 264].with16(0, 2).with(4, &[writable.into()]);
    open.with(6, name.as_bytes())
}

pub fn list(which: u8, name: &str) -> Vec<u8> {
    open(name, false).with16(0, 0x105).with(5, &[which])
}

/// A disk of 1 MiB.
pub fn open_reply() -> Vec<u8> {
    let reply = vec![0; 56].with16(0, 3).with64(8, 2048);
    reply.with16(36, 512).with16(38, 512)
}

pub fn io(device: u32, operation: u32, sector: u64, bytes: usize) -> Vec<u8> {
    let io = vec![0; 32].with16(0, 4).with32(4, device).with64(8, sector);
    io.with32(16, operation).with32(20, bytes as u32)
}

pub fn close(device: u32) -> Vec<u8> {
    vec![0; 8].with16(0, 5).with32(4, device)
}
