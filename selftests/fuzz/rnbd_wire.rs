// SPDX-License-Identifier: GPL-2.0

//! What an RNBD peer sends.

use crate::{take, take_u32, Parser};
use rnbd_proto::{
    access::AccessMode,
    identity::{Backing, BootId, Cache, Marks},
    io::{flag, Io, Operation},
    message::{Close, Kind, Open, OpenReply, SessionInfo, SessionInfoReply, VERSION},
    name::Name,
    search_path::{SearchPath, PATH_MAX},
};

const BOOT: Option<BootId> = Some(BootId([3; 16]));

/// The parsers.
pub const PARSERS: &[Parser] = &[
    Parser {
        name: "session-info",
        check: session_info,
        sample: || SessionInfo { version: VERSION }.encode().into(),
    },
    Parser {
        name: "session-info-reply",
        check: session_info_reply,
        sample: || {
            let (version, boot) = (VERSION, BOOT);
            SessionInfoReply { version, boot }.encode().into()
        },
    },
    Parser {
        name: "open",
        check: open,
        sample: || {
            let (mode, name) = (AccessMode::ReadWrite, Name::new(b"pool/./vm1").unwrap());
            Open { mode, name }.encode().into()
        },
    },
    Parser {
        name: "open-reply",
        check: open_reply,
        sample: || {
            let reply = OpenReply {
                sectors: 2048,
                logical_block_size: 512,
                marks: Marks::new(b"serial", 1, 0),
                ..OpenReply::default()
            };
            reply.encode().repeat(2)
        },
    },
    Parser {
        name: "close",
        check: close,
        sample: || Close { device: 1 }.encode().into(),
    },
    Parser {
        name: "io",
        check: io,
        sample: || {
            let io = Io {
                device: 1,
                operation: Operation::Write,
                flags: flag::FUA,
                sector: 8,
                bytes: 4096,
                priority: 0,
            };
            [&[1][..], &io.bytes.to_le_bytes(), &io.encode()].concat()
        },
    },
    Parser {
        name: "device-path",
        check: device_path,
        sample: || b"/srv/%SESSNAME%/\0host1\0pool//vm1".into(),
    },
];

fn session_info(input: &[u8]) -> Option<()> {
    let info = SessionInfo::decode(input).ok()?;
    assert_eq!(Kind::of(input), Ok(Kind::SessionInfo));
    assert_eq!(SessionInfo::decode(&info.encode()), Ok(info));
    Some(())
}

fn session_info_reply(input: &[u8]) -> Option<()> {
    let reply = SessionInfoReply::decode(input).ok()?;
    assert_eq!(SessionInfoReply::decode(&reply.encode()), Ok(reply));
    Some(())
}

fn open(input: &[u8]) -> Option<()> {
    let open = Open::decode(input).ok()?;
    assert!(!open.name.as_bytes().contains(&0));
    let logged = open.name.to_string();
    assert!(logged.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    assert_eq!(Open::decode(&open.encode()), Ok(open));
    Some(())
}

/// The reply to a first open, and then that to a reopen.
fn open_reply(input: &[u8]) -> Option<()> {
    let device = OpenReply::device_of(input);
    let first = OpenReply::decode(input).ok()?;
    assert_eq!(device, Some(first.device));
    assert!(first.logical_block_size >= 512 && first.logical_block_size.is_power_of_two());
    let bytes = first.encode();
    assert_eq!(OpenReply::decode(&bytes), Ok(first));

    let second = OpenReply::decode(&input[bytes.len()..]).ok()?;
    let verdict = Backing::new(&first, BOOT).reopened(&second, BOOT, first.sectors);
    let cache = verdict.ok()?;
    assert!(second.sectors >= first.sectors);
    assert_eq!(second.logical_block_size, first.logical_block_size);
    let same = second.marks.instance == first.marks.instance;
    assert_eq!(cache == Cache::Survived, same);
    Some(())
}

fn close(input: &[u8]) -> Option<()> {
    let close = Close::decode(input).ok()?;
    assert_eq!(Close::decode(&close.encode()), Ok(close));
    Some(())
}

fn io(mut input: &[u8]) -> Option<()> {
    let is_write = take::<1>(&mut input)? != [0];
    let data_len = take_u32(&mut input)?;
    Kind::of(input).ok().filter(|kind| *kind == Kind::Io)?;
    let io = Io::decode(input).ok()?;
    assert_eq!(Io::decode(&io.encode()), Ok(io));

    io.check(is_write, data_len as usize).ok()?;
    // The server grants the right to write by the direction, and sizes the bio by `bytes`.
    assert!(is_write || matches!(io.operation, Operation::Read | Operation::Flush));
    let has_data = matches!(io.operation, Operation::Read | Operation::Write);
    assert_eq!(data_len, if has_data { io.bytes } else { 0 });
    Some(())
}

/// `dev_search_path`, then the session's name and the device's.
fn device_path(input: &[u8]) -> Option<()> {
    let mut fields = input.splitn(3, |byte| *byte == 0);
    let (root, session, device) = (fields.next()?, fields.next()?, fields.next()?);
    let mut buffer = [0xff; PATH_MAX];
    let path = SearchPath::new(root).resolve(session, device, &mut buffer);
    let path = path.ok()?.to_bytes();
    assert!(path.starts_with(b"/"));
    let climbs = path.split(|byte| *byte == b'/').any(|part| part == b"..");
    assert!(!climbs || root.windows(2).any(|pair| pair == b".."));
    let last = device.rsplit(|byte| *byte == b'/').next()?;
    assert!(path.ends_with(last));
    Some(())
}
