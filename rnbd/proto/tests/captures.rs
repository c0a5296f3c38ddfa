// SPDX-License-Identifier: GPL-2.0

//! Messages captured from the C modules; `selftests/captures/README.md` says how.

use rnbd_proto::{
    access::AccessMode,
    io::{Io, Operation},
    message::*,
    name::Name,
    wire::*,
};
use std::fs;

/// The message from each of the two captures.
fn captured(name: &str) -> [Vec<u8>; 2] {
    let root = env!("CARGO_MANIFEST_DIR");
    ["y", "n"].map(|mode| {
        let path = format!("{root}/../../selftests/captures/{mode}/{name}.hex");
        let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
        text.lines()
            .filter(|line| !line.starts_with('#'))
            .flat_map(str::split_whitespace)
            .map(|byte| u8::from_str_radix(byte, 16).unwrap())
            .collect()
    })
}

/// C leaves padding and reserved bytes uninitialised, so only the type and the bytes from 4 to
/// `end` can be compared.
fn assert_same(ours: &[u8], theirs: &[u8], end: usize) {
    assert_eq!(ours.len(), theirs.len());
    assert_eq!(ours[..2], theirs[..2]);
    assert_eq!(ours[4..end], theirs[4..end]);
}

#[test]
fn session_info_and_its_reply() {
    let info = SessionInfo { version: VERSION };
    for bytes in captured("session-info.message") {
        assert_eq!(SessionInfo::decode(&bytes), Ok(info));
        assert_same(&info.encode(), &bytes, 5);
    }
    let reply = SessionInfoReply {
        version: VERSION,
        extended: false,
    };
    for bytes in captured("session-info.data") {
        assert_eq!(SessionInfoReply::decode(&bytes), Ok(reply));
        assert_eq!(reply.encode()[..], bytes);
    }
}

#[test]
fn open_and_its_reply() {
    let name = b"/dev/mapper/disk";
    let open = Open {
        mode: AccessMode::ReadWrite,
        name: Name::new(name).unwrap(),
    };
    for mut bytes in captured("open.message") {
        assert_eq!(Open::decode(&bytes).as_ref(), Ok(&open));
        bytes[5] = 0;
        assert_same(&open.encode(), &bytes, 6 + name.len() + 1);
    }
    let reply = OpenReply {
        sectors: (64 << 20) / 512,
        max_hw_sectors: 2560,
        max_write_zeroes_sectors: 0x7f_ffff,
        max_discard_sectors: 0x7f_ffff,
        discard_granularity: 4096,
        physical_block_size: 512,
        logical_block_size: 512,
        max_segments: 128,
        write_cache: true,
        ..OpenReply::default()
    };
    for bytes in captured("open.data") {
        assert_eq!(OpenReply::decode(&bytes), Ok(reply));
        assert_eq!(reply.encode()[..], bytes);
    }
}

#[test]
fn close() {
    let close = Close { device: 0 };
    for bytes in captured("close.message") {
        assert_eq!(Close::decode(&bytes), Ok(close));
        assert_same(&close.encode(), &bytes, 8);
    }
}

#[test]
fn each_kind_of_io() {
    use Operation::*;
    for (name, operation, flags, sector, bytes, priority) in [
        ("read", Read, 0x100, 16, 512, 0x4005),
        ("write", Write, 0x100, 16, 512, 0x4005),
        ("write-fua", Write, 0x300, 24, 512, 0x4004),
        ("flush", Flush, 0x700, u64::MAX, 0, 0),
        ("discard", Discard, 0x100, 2048, 64 << 10, 0x4004),
        ("write-zeroes", WriteZeroes, 0x100, 4096, 128 << 10, 0x4004),
    ] {
        let io = Io {
            device: 0,
            operation,
            flags,
            sector,
            bytes,
            priority,
        };
        let is_write = !matches!(operation, Read | Flush);
        let has_data = matches!(operation, Read | Write);
        for message in captured(&format!("{name}.message")) {
            assert_eq!(Io::decode(&message), Ok(io), "{name}");
            assert_same(&io.encode(), &message, 26);
            let data_len = if has_data { bytes as usize } else { 0 };
            assert!(io.check(is_write, data_len).is_ok(), "{name}");
        }
    }
}
