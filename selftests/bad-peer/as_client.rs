// SPDX-License-Identifier: GPL-2.0

//! What a bad client does to the server.

use crate::{
    client::{
        Client,
        Transfer::{self, Read, Write},
        Wire::{self, Extended, Plain},
    },
    disk::Disk,
    expect,
    path::{DATA, RING_LEN},
    wait_until,
    wire::{self, imm, past, Fields, Spoil, DISCARD, FLUSH, READ, UNIT, WRITE},
    Result, Runner,
};
use libc::{EACCES, ECONNRESET, EEXIST, EINVAL, EIO, ENOENT, ENOTBLK, ENOTCONN, ENXIO, EROFS};
use std::{fs, process::Command, time::Instant};

/// The good client's session.
const GOOD: &str = "lab";
/// A device of 1 MiB that keeps its data.
pub const SCRATCH: &str = "/dev/scratch";
/// A device whose reads succeed and leave their buffer as it was.
pub const HOLLOW: &str = "/dev/hollow";
/// A device-mapper device over [`SCRATCH`].
const HELD: &str = "/dev/mapper/held";

type Step = fn(&mut Client) -> Result;

/// Runs a case, after which the server must let go of all but the good client.
pub fn case(runner: &mut Runner, name: &str, run: impl FnOnce() -> Result) {
    let only_one = |dir| fs::read_dir(dir).is_ok_and(|entries| entries.count() == 1);
    runner.case(name, || {
        let result = run();
        let cleaned = wait_until("the server to let go", || {
            only_one("/sys/class/rtrs-server") && only_one("/sys/class/rnbd-server/ctl/devices")
        });
        result.and(cleaned)
    });
}

/// Runs each step on a working path, which the server must then close.
fn fatal(runner: &mut Runner, wire: Wire, steps: &[(&str, Step)]) {
    for (name, step) in steps {
        case(runner, name, || {
            let mut client = Client::ready(wire)?;
            step(&mut client)?;
            client.await_close()
        });
    }
}

/// Keeps all I/O to [`HELD`] waiting while it runs `body`.
fn holding(body: impl FnOnce() -> Result) -> Result {
    let dmsetup = |verb| -> Result {
        let status = Command::new("dmsetup")
            .args([verb, "--nolockfs", HELD])
            .status()?;
        ensure!(status.success(), "dmsetup {verb} failed");
        Ok(())
    };
    dmsetup("suspend")?;
    let result = body();
    dmsetup("resume").and(result)
}

pub fn connect(runner: &mut Runner) {
    let first: [(&str, Spoil, i32); 8] = [
        ("no connect data", |r| r.resized(0), ECONNRESET),
        ("short connect data", |r| r.resized(8), ECONNRESET),
        ("wrong magic", |r| r.with16(2, 0x1bbe), ECONNRESET),
        ("unknown version", |r| r.with16(4, 0x0300), ECONNRESET),
        ("no connections", |r| r.with16(8, 0), ECONNRESET),
        ("4097 connections", |r| r.with16(8, 4097), ECONNRESET),
        ("second connection first", |r| r.with16(6, 1), ECONNRESET),
        ("unknown session", |r| r.with(44, &[0]), ENXIO),
    ];
    for (name, spoil, errno) in first {
        case(runner, name, || {
            let mut client = Client::new(Plain)?;
            expect(
                "errno",
                client.connect(&spoil(client.connect_request(0)))?,
                errno,
            )
        });
    }

    let second: [(&str, Spoil, i32); 5] = [
        (
            "connection number out of range",
            |r| r.with16(6, 2),
            ECONNRESET,
        ),
        ("connection number twice", |r| r.with16(6, 0), ECONNRESET),
        (
            "count of connections changed",
            |r| r.with16(8, 3),
            ECONNRESET,
        ),
        (
            "earlier attempt",
            |r| r.with16(6, 0).with16(10, 0),
            ECONNRESET,
        ),
        (
            "second path, same addresses",
            |r| r.with16(6, 0).with64(20, 1),
            EEXIST,
        ),
    ];
    for (name, spoil, errno) in second {
        case(runner, name, || {
            let (mut client, mut stray) = (Client::new(Plain)?, Client::new(Plain)?);
            client.add_connection(0)?;
            expect(
                "errno",
                stray.connect(&spoil(client.connect_request(1)))?,
                errno,
            )?;
            client.add_connection(1)?;
            client.shake_hands(&client.info_request())?;
            client.greet()
        });
    }

    // A client takes even this refusal as proof that its earlier attempt is over.
    case(runner, "joining before the handshake", || {
        let (mut client, mut stray) = (Client::new(Plain)?, Client::new(Plain)?);
        client.add_connection(0)?;
        let later = client.connect_request(0).with16(10, 2).with(44, &[0]);
        expect("errno", stray.connect(&later)?, ENXIO)?;
        client.path.await_close()
    });
    case(runner, "connection after the handshake", || {
        let (mut client, mut stray) = (Client::ready(Plain)?, Client::new(Plain)?);
        expect(
            "errno",
            stray.connect(&client.connect_request(1))?,
            ECONNRESET,
        )?;
        client.greet()
    });
}

pub fn handshake(runner: &mut Runner) {
    const RING: usize = 272;
    let requests: [(&str, Spoil); 13] = [
        ("empty info request", |r| r.resized(0)),
        ("short info request", |r| r.resized(271)),
        ("info request of unknown type", |r| r.with16(0, 7)),
        ("unterminated session name", |r| r.with(2, &[b'a'; 270])),
        ("empty session name", |r| r.with(2, b"\0")),
        ("session name with a slash", |r| r.with(2, b"a/b\0")),
        ("session name ..", |r| r.with(2, b"..\0")),
        ("the good client's name", |r| {
            r.with(2, &[0; 255]).with(2, GOOD.as_bytes())
        }),
        ("no mailbox", |r| r.resized(RING)),
        ("small mailbox", |r| {
            r.with32(RING + 12, (RING_LEN - UNIT) as u32)
        }),
        ("huge mailbox", |r| r.with32(RING + 12, 1 << 31)),
        ("mailbox of an odd size", |r| {
            r.with32(RING + 12, RING_LEN as u32 + 1)
        }),
        ("mailbox that wraps around", |r| r.with64(RING, u64::MAX)),
    ];
    for (name, spoil) in requests {
        case(runner, name, || {
            let mut client = Client::connected(Extended)?;
            client.path.send(0, &spoil(client.info_request()), None)?;
            client.await_close()
        });
    }

    let early: [(&str, Step); 7] = [
        ("long info request", |c| {
            c.path
                .bounce(0, &c.info_request().resized(4096), None, None)
        }),
        ("handshake on an I/O connection", |c| {
            c.path.send(1, &[], None)
        }),
        ("early heartbeat", |c| c.path.signal(0, imm::HEARTBEAT)),
        ("early request", |c| c.path.signal(1, imm::REQUEST)),
        ("early mail", |c| c.path.signal(1, wire::mail(UNIT))),
        ("early grow", |c| c.path.signal(0, imm::GROW | 20)),
        ("early fence", |c| {
            c.path.send(0, &wire::fence(1), Some(imm::FENCE))
        }),
    ];
    for (name, step) in early {
        case(runner, name, || {
            let mut client = Client::connected(Extended)?;
            step(&mut client)?;
            client.await_close()
        });
    }

    case(runner, "handshake before all connections", || {
        let mut client = Client::new(Plain)?;
        client.add_connection(0)?;
        client.path.send(0, &client.info_request(), None)?;
        client.await_close()
    });
    case(runner, "the longest and oddest legal name", || {
        let mut client = Client::connected(Plain)?;
        let request = client.info_request().with(2, &[0xff; 254]);
        client.shake_hands(&request.with(2, b"%s%n%p\n\x1b"))?;
        client.open(SCRATCH, false).map(drop)
    });
}

/// Immediates, fences and growing.
pub fn signals(runner: &mut Runner) {
    fatal(
        runner,
        Extended,
        &[
            ("second handshake", |c| c.path.send(0, &[0; 2], None)),
            ("immediate of type 3", |c| c.path.signal(0, 3 << 28)),
            ("immediate of type 6", |c| c.path.signal(1, 6 << 28)),
            ("shrink below the first chunks", |c| {
                c.path.signal(0, imm::SHRINK | 15)
            }),
            ("unasked reply", |c| c.path.signal(1, imm::REPLY)),
            ("unasked lone reply", |c| c.path.signal(1, imm::LONE_REPLY)),
            ("unasked grant", |c| {
                c.path.send(0, &[0; 16], Some(imm::GRANT))
            }),
            ("unasked fenced", |c| c.path.signal(0, imm::FENCED)),
            ("short fence", |c| {
                c.path.send(0, &[0; 17], Some(imm::FENCE))
            }),
            ("long fence", |c| {
                c.path.bounce(0, &[0; 512], None, Some(imm::FENCE))
            }),
            ("fence on an I/O connection", |c| {
                c.path.signal(1, imm::FENCE)
            }),
        ],
    );
    fatal(
        runner,
        Plain,
        &[
            ("fence without the extension", |c| {
                c.path.send(0, &wire::fence(1), Some(imm::FENCE))
            }),
            ("grow without the extension", |c| {
                c.path.signal(0, imm::GROW | 1)
            }),
            ("mail without the extension", |c| {
                c.path.signal(1, imm::MAIL)
            }),
        ],
    );

    case(runner, "fences reach no other session", || {
        let (mut client, mut other) = (Client::ready(Extended)?, Client::ready(Extended)?);
        for path in [other.number, client.number, 0] {
            client.path.send(0, &wire::fence(path), Some(imm::FENCE))?;
            expect(
                "answer",
                client.path.message()?.immediate,
                Some(imm::FENCED),
            )?;
        }
        client.greet().and(other.greet())
    });
    case(
        runner,
        "grow beyond the queue depth, shrink, and grow again",
        || {
            let mut client = Client::ready(Extended)?;
            client.path.signal(0, imm::GROW | !imm::TYPE)?;
            let grants = |client: &mut Client| {
                (client.chunks.len()..client.depth).try_for_each(|id| {
                    let grant = client.path.message()?.immediate;
                    expect("grant", grant, Some(imm::GRANT | id as u32))
                })
            };
            grants(&mut client)?;
            client.path.signal(0, imm::SHRINK | 16)?;
            client.path.signal(0, imm::GROW | !imm::TYPE)?;
            grants(&mut client)?;
            client.greet()
        },
    );
}

/// Requests in chunks.
pub fn chunks(runner: &mut Runner) {
    /// A session info, whose header `spoil` gets.
    fn header(client: &mut Client, spoil: Spoil) -> Result {
        let header = spoil(wire::read_header(36, client.buffer(), 36));
        client.put(1, 1, 36, &wire::session_info(), &header)
    }

    fatal(
        runner,
        Plain,
        &[
            ("chunk id out of range", |c| {
                c.path.signal(1, c.place(c.depth, 0))
            }),
            ("header offset out of range", |c| {
                c.path.signal(1, c.place(0, c.chunk_size))
            }),
            ("header cut off by the chunk's end", |c| {
                c.put(1, 1, c.chunk_size - 2, &[], &[2, 0])
            }),
            ("descriptor cut off by the chunk's end", |c| {
                let at = c.chunk_size - 16;
                c.put(1, 1, at, &[], &wire::read_header(0, c.buffer(), at)[..16])
            }),
            ("header of unknown type", |c| header(c, |h| h.with16(0, 9))),
            ("message before the chunk's start", |c| {
                header(c, |h| h.with16(2, 73))
            }),
            ("long message", |c| c.request(1, 1, &[0; 289], Write(&[]))),
            ("read with two buffers", |c| header(c, |h| h.with16(6, 2))),
            ("read of more than its room", |c| {
                header(c, |h| h.with32(20, 1 << 20))
            }),
            ("read buffer that wraps around", |c| {
                header(c, |h| h.with64(8, u64::MAX))
            }),
            ("read buffer with a false key", |c| {
                header(c, |h| h.with32(16, 0))
            }),
            ("write past the chunk", |c| {
                let to = past(c.chunks[0], c.chunk_size - 1);
                c.path.bounce(1, &[1; 2], Some(to), None)
            }),
        ],
    );
    fatal(
        runner,
        Extended,
        &[("chunk that was not granted", |c| {
            c.path.signal(1, c.place(c.chunks.len(), 0))
        })],
    );

    case(runner, "another client's key", || {
        let (mut client, mut other) = (Client::ready(Plain)?, Client::ready(Plain)?);
        client
            .path
            .bounce(1, &[1; 8], Some(other.chunks[0]), None)?;
        client.await_close().and(other.greet())
    });
    case(runner, "id in use", || {
        let mut client = Client::ready(Plain)?;
        let read = wire::io(client.open(HELD, false)?, READ, 0, 512);
        holding(|| {
            client.request(1, 1, &read, Read(512))?;
            client.request(1, 1, &read, Read(512))?;
            client.await_close()
        })
    });
    case(runner, "header changed after sending", || {
        const LEN: usize = 4096;
        Disk::open(SCRATCH)?.fill(0, LEN, 0xa5)?;
        let mut client = Client::ready(Plain)?;
        let read = wire::io(client.open(HELD, false)?, READ, 0, LEN);
        holding(|| {
            client.request(1, 1, &read, Read(LEN))?;
            // Once a later request is answered, the server has seen this one.
            client.call(1, 2, &wire::close(99), Write(&[]))?;
            let header = wire::read_header(read.len(), past(client.buffer(), LEN), 2 * LEN);
            let changed = [read.clone().with64(8, 8), header].concat();
            client
                .path
                .write(1, &changed, past(client.chunks[1], LEN), None)
        })?;
        let reply = client.reply(1, Read(LEN))?;
        ensure!(reply == (0, vec![0xa5; LEN]), "the read went wrong");
        let beyond = client.path.memory().read(DATA + LEN..DATA + 3 * LEN);
        ensure!(beyond == [0; 2 * LEN], "the server obeyed the new header");
        Ok(())
    });
    case(runner, "buffers hold nothing of others", || {
        const SIZES: [usize; 2] = [8192, 12288];
        // The memory that these free is the first to be allocated again.
        for writes in [true, false] {
            let mut client = Client::ready(Extended)?;
            let device = client.open(HOLLOW, writes)?;
            for (id, len) in (1..client.chunks.len()).flat_map(|id| SIZES.map(|len| (id, len))) {
                if writes {
                    let write = wire::io(device, WRITE, 0, len);
                    expect(
                        "errno",
                        client.call(1, id, &write, Write(&vec![0x5c; len]))?.0,
                        0,
                    )?;
                    continue;
                }
                // Our own message lies behind the data, so the longer read starts from the end.
                let len = SIZES[0] + SIZES[1] - len;
                client.path.memory().write(DATA, &[1]);
                let reply = client.call(1, id, &wire::io(device, READ, 0, len), Read(len))?;
                ensure!(
                    reply == (0, vec![0; len]),
                    "a read of {len} in chunk {id} leaks"
                );
            }
            if !writes {
                let (id, read) = (client.depth - 1, wire::io(device, READ, 0, SIZES[0]));
                let reply = client.call_by_mail(id, &read, Read(SIZES[0]))?;
                ensure!(reply == (0, vec![0; SIZES[0]]), "a read by mail leaks");
            }
            drop(client);
            wait_until("the close", || {
                fs::exists("/sys/class/rnbd-server/ctl/devices/hollow").is_ok_and(|is| !is)
            })?;
        }
        Ok(())
    });
}

/// Requests in the mailbox.
pub fn mail(runner: &mut Runner) {
    /// A session info, whose record `spoil` gets.
    fn record(client: &mut Client, spoil: Spoil) -> Result {
        client.mail(&spoil(Read(36).record(1, &wire::session_info())))
    }

    fatal(
        runner,
        Extended,
        &[
            ("mail on the admin connection", |c| {
                c.path.signal(0, imm::MAIL)
            }),
            ("batch past the ring's end", |c| {
                c.path.signal(1, wire::mail(8191 * UNIT))
            }),
            ("ring overrun", |c| {
                c.path.signal(1, wire::mail(UNIT) | imm::WRAPPED)
            }),
            ("room freed that was never used", |c| {
                c.path.signal(1, imm::MAIL | 1)
            }),
            ("record with an id out of range", |c| {
                c.mail(&Read(0).record(c.depth, &[]))
            }),
            ("record of unknown type", |c| record(c, |r| r.with16(2, 2))),
            ("record with a long message", |c| {
                record(c, |r| r.with16(4, 289).resized(512))
            }),
            ("record with too much data", |c| {
                record(c, |r| r.with16(6, 8193))
            }),
            ("record past its batch", |c| {
                record(c, |r| r.with16(2, 1).with16(6, 4096))
            }),
        ],
    );

    case(runner, "id twice in a batch", || {
        let mut client = Client::ready(Extended)?;
        let read = wire::io(client.open(HELD, false)?, READ, 0, 512);
        holding(|| {
            client.mail(&Read(512).record(1, &read).repeat(2))?;
            client.await_close()
        })
    });
    case(runner, "mailbox with a false key", || {
        let mut client = Client::connected(Extended)?;
        client.shake_hands(&client.info_request().with32(280, 0))?;
        record(&mut client, |r| r)?;
        client.await_close()
    });
    case(runner, "close in the middle of a batch", || {
        let mut client = Client::ready(Extended)?;
        let device = client.open(SCRATCH, false)?;
        let read = wire::io(device, READ, 0, 512);
        let close = Write(&[]).record(2, &wire::close(device));
        client.mail(
            &[
                Read(512).record(1, &read),
                close,
                Read(512).record(3, &read),
            ]
            .concat(),
        )?;
        let mut errnos = Vec::new();
        while errnos.len() < 3 {
            errnos.extend(client.mailed_replies(512)?.iter().map(|reply| reply.0));
        }
        errnos.sort();
        expect("errnos", errnos, vec![0, 0, ENOTCONN])
    });
}

/// Bad RNBD messages in good RTRS requests. Each gets an errno, and changes nothing.
pub fn rnbd(runner: &mut Runner) {
    // The ids that a session's first two opens get.
    const RW: u32 = 0;
    const RO: u32 = 1;
    const SECTORS: u64 = 2048;
    let (io, open, info) = (wire::io, wire::open, wire::session_info);
    let (data, none) = (Write(&[0xee; 512]), Write(&[]));
    let (attach, leave) = (
        || open(HOLLOW, true).with16(0, 0x101),
        || open(SCRATCH, false).with16(0, 0x102),
    );
    let check = |id| wire::close(id).with16(0, 0x103).resized(12);
    let set_mode = |id, mode| check(id).with16(0, 0x104).with(8, &[mode]);
    let messages: [(&str, Vec<u8>, Transfer, i32); 53] = [
        ("empty message", vec![], none, EINVAL),
        ("unknown type", info().with16(0, 6), Read(36), EINVAL),
        ("a reply", wire::open_reply(), Read(56), EINVAL),
        ("short session info", info().resized(35), Read(36), EINVAL),
        ("session info as a write", info(), none, EINVAL),
        ("little room for a reply", info(), Read(35), EINVAL),
        ("much room for a reply", info(), Read(4096), EINVAL),
        (
            "short open",
            open(HOLLOW, false).resized(263),
            Read(56),
            EINVAL,
        ),
        ("open without room", open(HOLLOW, false), Read(0), EINVAL),
        (
            "unknown mode",
            open(HOLLOW, false).with(4, &[3]),
            Read(56),
            EINVAL,
        ),
        (
            "unterminated name",
            open("", false).with(6, &[b'a'; 258]),
            Read(56),
            EINVAL,
        ),
        (
            "name with ..",
            open("/dev/../dev/hollow", false),
            Read(56),
            EINVAL,
        ),
        ("name with a format", open("%s%n", false), Read(56), ENOENT),
        (
            "name of a directory",
            open("/dev", false),
            Read(56),
            ENOTBLK,
        ),
        (
            "device by a second name",
            open("/dev/./scratch", false),
            Read(56),
            EEXIST,
        ),
        ("short attach", attach().resized(263), Read(112), EINVAL),
        ("unknown intent", attach().with(5, &[5]), Read(112), EINVAL),
        (
            "attach with the room of an open",
            attach(),
            Read(56),
            EINVAL,
        ),
        ("short leave", leave().resized(263), none, EINVAL),
        ("leave as a read", leave(), Read(0), EINVAL),
        ("check as a write", check(RW), none, EINVAL),
        ("check without room", check(RW), Read(0), EINVAL),
        (
            "check of an unknown id",
            check(u32::MAX),
            Read(16),
            ENOTCONN,
        ),
        ("short set mode", set_mode(RW, 2).resized(11), none, EINVAL),
        ("set mode to ro", set_mode(RW, 0), none, EINVAL),
        ("set mode of an unknown id", set_mode(9, 1), none, ENOTCONN),
        ("set mode of a reader", set_mode(RO, 1), none, EROFS),
        ("set mode beyond the right", set_mode(RW, 3), none, EACCES),
        (
            "shared without the right",
            attach().with(4, &[3]),
            Read(112),
            EACCES,
        ),
        (
            "short list",
            wire::list(0, "").resized(263),
            Read(816),
            EINVAL,
        ),
        (
            "list with little room",
            wire::list(0, ""),
            Read(815),
            EINVAL,
        ),
        ("unknown kind of list", wire::list(3, ""), Read(816), EINVAL),
        (
            "list of a directory",
            wire::list(2, "/dev"),
            Read(816),
            ENOENT,
        ),
        ("short close", wire::close(RW).resized(7), none, EINVAL),
        ("close as a read", wire::close(RW), Read(0), EINVAL),
        ("close of an unknown id", wire::close(u32::MAX), none, 0),
        ("short I/O", io(RW, WRITE, 0, 512).resized(23), data, EINVAL),
        ("unknown operation", io(RW, 6, 0, 512), data, EINVAL),
        (
            "device that is not open",
            io(2, WRITE, 0, 512),
            data,
            ENOTCONN,
        ),
        (
            "device id out of range",
            io(u32::MAX, WRITE, 0, 512),
            data,
            ENOTCONN,
        ),
        ("write as a read", io(RW, WRITE, 0, 512), Read(512), EINVAL),
        ("read as a write", io(RW, READ, 0, 512), data, EINVAL),
        (
            "write of more than its data",
            io(RW, WRITE, 0, 4096),
            data,
            EINVAL,
        ),
        ("write without data", io(RW, WRITE, 0, 512), none, EINVAL),
        (
            "read of less than its room",
            io(RW, READ, 0, 512),
            Read(4096),
            EINVAL,
        ),
        (
            "part of a sector",
            io(RW, WRITE, 0, 7),
            Write(&[0xee; 7]),
            EINVAL,
        ),
        ("write past the end", io(RW, WRITE, SECTORS, 512), data, EIO),
        (
            "sector that wraps in bytes",
            io(RW, WRITE, 1 << 55, 512),
            data,
            EIO,
        ),
        (
            "the last sector number",
            io(RW, READ, u64::MAX, 1024),
            Read(1024),
            EIO,
        ),
        ("huge discard", io(RW, DISCARD, 0, 0xffff_fe00), none, EIO),
        (
            "flush with a length",
            io(RW, FLUSH, 0, 512),
            Read(0),
            EINVAL,
        ),
        (
            "read with preflush",
            io(RW, READ | 0x400, 0, 512),
            Read(512),
            EINVAL,
        ),
        ("write when read-only", io(RO, WRITE, 0, 512), data, EROFS),
    ];
    for by_mail in [false, true] {
        let name = format!("{} messages, by mail: {by_mail}", messages.len());
        case(runner, &name, || {
            let scratch = Disk::open(SCRATCH)?;
            scratch.fill(0, 4096, 0x11)?;
            let mut client = Client::ready(Extended)?;
            expect(
                "ids",
                [client.open(SCRATCH, true)?, client.open(HELD, false)?],
                [RW, RO],
            )?;
            let mut call = |message: &[u8], transfer| match by_mail {
                true => client.call_by_mail(1, message, transfer),
                false => client.call(1, 1, message, transfer),
            };
            for (name, message, transfer, errno) in &messages {
                let reply = call(message, *transfer).map_err(|error| format!("{name}: {error}"))?;
                expect(name, reply, (*errno, vec![]))?;
            }
            let (errno, reply) = call(&check(RW), Read(16))?;
            let alone = vec![0; 16].with16(0, 0x103).with64(8, SECTORS);
            expect("check", (errno, reply), (0, alone))?;
            // Unknown flags, priorities and trailing bytes are ignored.
            let odd = io(RW, READ | 0xffff_f000, 0, 4096)
                .resized(288)
                .with16(24, u16::MAX);
            ensure!(
                call(&odd, Read(4096))? == (0, vec![0x11; 4096]),
                "the device has changed"
            );
            Ok(())
        });
    }
}

pub fn silence(runner: &mut Runner) {
    const TIMEOUT_MS: u128 = 2100;
    type Start = fn() -> Result<Client>;
    let steps: [(&str, &str, Start); 3] = [
        ("silence after one connection", "handshake", || {
            let mut client = Client::new(Plain)?;
            client.add_connection(0).map(|()| client)
        }),
        ("silence before the handshake", "handshake", || {
            Client::connected(Extended)
        }),
        ("silence after it", "heartbeat", || Client::ready(Extended)),
    ];
    for (name, timer, start) in steps {
        case(runner, name, || {
            let parameter = format!("/sys/module/rtrs_server/parameters/{timer}_timeout_ms");
            let (default, began) = (fs::read(&parameter)?, Instant::now());
            fs::write(&parameter, TIMEOUT_MS.to_string())?;
            let closed = start().and_then(|mut client| {
                client.path.silent = true;
                client.await_close()
            });
            fs::write(&parameter, default)?;
            closed?;
            let waited = began.elapsed().as_millis();
            ensure!(waited > TIMEOUT_MS / 2, "closed after only {waited} ms");
            Ok(())
        });
    }
}
