// SPDX-License-Identifier: GPL-2.0

//! What an RNBD peer sends.

use crate::{take, take_u32, Parser};
use rnbd_proto::{
    access::AccessMode,
    allow::Right,
    attach::{Attach, AttachReply, Intent},
    clients::Clients,
    digest::Digest,
    identity::{Cache, KnownDevice, Marks},
    io::{flag, Io, Operation},
    list::{Holder, List, Listed, MAX_SERVER_ADDRESSES},
    message::{
        Check, CheckReply, Close, Leave, Open, OpenReply, SessionInfo, SessionInfoReply, SetMode,
        Standing, VERSION,
    },
    name::Name,
    search_path::{SearchPath, PATH_MAX},
    wire::{Call as _, Kind, Reply as _},
};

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
            let (version, extended) = (VERSION, true);
            SessionInfoReply { version, extended }.encode().into()
        },
    },
    Parser {
        name: "open",
        check: open,
        sample: || sample_open().encode().into(),
    },
    Parser {
        name: "open-reply",
        check: open_reply,
        sample: || sample_reply().encode().into(),
    },
    Parser {
        name: "attach",
        check: attach,
        sample: || {
            let (open, intent) = (sample_open(), Intent::Resume);
            Attach { open, intent }.encode().into()
        },
    },
    Parser {
        name: "attach-reply",
        check: attach_reply,
        sample: || {
            let any = Digest([3; 16]);
            let reply = AttachReply {
                open: sample_reply(),
                marks: Marks::new(any, Some(any), 1, 0),
                keeps_record: true,
                shared: false,
                bar: None,
            };
            reply.encode().repeat(2)
        },
    },
    Parser {
        name: "leave",
        check: leave,
        sample: || {
            Leave {
                name: sample_open().name,
            }
            .encode()
            .into()
        },
    },
    Parser {
        name: "check",
        check,
        sample: || {
            Check {
                device: 1,
                consents: true,
            }
            .encode()
            .into()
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
    Parser {
        name: "check-reply",
        check: check_reply,
        sample: || {
            let (sectors, standing) = (2048, Standing::Shared);
            CheckReply { sectors, standing }.encode().into()
        },
    },
    Parser {
        name: "set-mode",
        check: set_mode,
        sample: || {
            let (device, mode) = (1, AccessMode::Shared);
            SetMode { device, mode }.encode().into()
        },
    },
    Parser {
        name: "list",
        check: list,
        sample: || List::After(sample_open().name).encode().into(),
    },
    Parser {
        name: "list-reply",
        check: list_reply,
        sample: || {
            let holder = Holder {
                session: Name::new(b"vm1.hv1").unwrap(),
                address: Clients::v4([10, 0, 0, 1]),
                mode: AccessMode::Shared,
            };
            let listed = Listed {
                name: sample_open().name,
                sectors: 2048,
                right: Right::Share,
                writers: 3,
                sessions: 4,
                holder: Some(holder),
                addresses: [Some(Clients::v6([0xfd; 16])); MAX_SERVER_ADDRESSES],
            };
            listed.encode().into()
        },
    },
];

fn sample_open() -> Open {
    let (mode, name) = (AccessMode::ReadWrite, Name::new(b"pool/./vm1").unwrap());
    Open { mode, name }
}

fn sample_reply() -> OpenReply {
    OpenReply {
        sectors: 2048,
        logical_block_size: 512,
        ..OpenReply::default()
    }
}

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
    assert_ne!(open.mode, AccessMode::Shared);
    assert!(!open.name.as_bytes().contains(&0));
    let logged = open.name.to_string();
    assert!(logged.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    assert_eq!(Open::decode(&open.encode()), Ok(open));
    Some(())
}

fn open_reply(input: &[u8]) -> Option<()> {
    let device = OpenReply::device_of(input);
    let reply = OpenReply::decode(input).ok()?;
    assert_eq!(device, Some(reply.device));
    assert!(reply.logical_block_size >= 512 && reply.logical_block_size.is_power_of_two());
    assert_eq!(OpenReply::decode(&reply.encode()), Ok(reply));
    Some(())
}

fn attach(input: &[u8]) -> Option<()> {
    let attach = Attach::decode(input).ok()?;
    assert_eq!(Attach::decode(&attach.encode()), Ok(attach));
    Some(())
}

/// The reply to a first open, and then that to a reopen.
fn attach_reply(input: &[u8]) -> Option<()> {
    let first = AttachReply::decode(input).ok()?;
    assert_eq!(AttachReply::decode(&first.encode()), Ok(first));

    let second = AttachReply::decode(&input[first.encode().len()..]).ok()?;
    let mut backing = KnownDevice::new(&first.open, Some(first.marks));
    let cache = backing
        .reopened(&second.open, Some(second.marks), first.open.sectors)
        .ok()?;
    assert!(second.open.sectors >= first.open.sectors);
    assert_eq!(
        second.open.logical_block_size,
        first.open.logical_block_size
    );
    let (was, now) = (first.marks, second.marks);
    assert!(
        was.instance == now.instance || (was.identity.is_some() && was.identity == now.identity)
    );
    let same = (was.instance, was.failed_flushes) == (now.instance, now.failed_flushes);
    assert_eq!(cache == Cache::Survived, same);
    Some(())
}

fn leave(input: &[u8]) -> Option<()> {
    let leave = Leave::decode(input).ok()?;
    assert_eq!(Leave::decode(&leave.encode()), Ok(leave));
    Some(())
}

fn check(input: &[u8]) -> Option<()> {
    let check = Check::decode(input).ok()?;
    assert_eq!(Check::decode(&check.encode()), Ok(check));
    Some(())
}

fn check_reply(input: &[u8]) -> Option<()> {
    let reply = CheckReply::decode(input).ok()?;
    // Only a client that is alone may keep copies.
    assert_eq!(reply.standing == Standing::Alone, input[4] == 0);
    assert_eq!(CheckReply::decode(&reply.encode()), Ok(reply));
    Some(())
}

fn set_mode(input: &[u8]) -> Option<()> {
    let call = SetMode::decode(input).ok()?;
    assert!(call.mode.writes());
    assert_eq!(SetMode::decode(&call.encode()), Ok(call));
    Some(())
}

fn list(input: &[u8]) -> Option<()> {
    let list = List::decode(input).ok()?;
    assert_eq!(List::decode(&list.encode()), Ok(list));
    Some(())
}

fn list_reply(input: &[u8]) -> Option<()> {
    let listed = Listed::decode(input).ok()?;
    assert_ne!(listed.name, Name::default());
    // Each is one word of `discovered`, so a server must not be able to add a word or a line.
    let holder = listed.holder.as_ref();
    for name in holder
        .map(|it| &it.session)
        .into_iter()
        .chain([&listed.name])
    {
        assert!((name.word().to_string().bytes()).all(|byte| byte.is_ascii_graphic()));
    }
    for address in listed
        .addresses
        .iter()
        .flatten()
        .chain(holder.map(|it| &it.address))
    {
        let read_back = Clients::parse(address.to_string().as_bytes());
        assert!(read_back.is_some_and(|it| it.is_one()));
    }
    assert_eq!(Listed::decode(&listed.encode()), Ok(listed));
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
