// SPDX-License-Identifier: GPL-2.0

//! What a bad server does to the client.

use crate::{
    expect,
    path::RING_LEN,
    server::{
        outcome, Request, Server,
        Terms::{self, Extended, Plain},
        BYTE, CHUNK_SIZE, DEPTH,
    },
    wire::{self, imm, past, Fields, Spoil, UNIT},
    Result, Runner,
};
use libc::{ECONNRESET, EINVAL, EIO, ETIMEDOUT};

/// Reads of these sizes go by mail, if there is a mailbox, and through a chunk.
const SMALL: usize = 512;
const LARGE: usize = 12288;
/// The cause that the client gives when its adapter has refused something.
const ADAPTER: &str = "the connection failed";
const IMPATIENT: &str = "heartbeat_timeout_ms=2100";

type Step = fn(&mut Server) -> Result;
type Answer = fn(&mut Server, &Request) -> Result;

fn case(runner: &mut Runner, name: &str, terms: Terms, body: impl FnOnce(&mut Server) -> Result) {
    runner.case(name, || Server::run(terms, "", body));
}

/// Answers to the request to connect.
pub fn accept(runner: &mut Runner) {
    let rejections = [
        ("rejection without data", vec![], ECONNRESET),
        ("rejection without an errno", wire::reject(0), ECONNRESET),
        (
            "rejection with a positive errno",
            wire::reject(5),
            ECONNRESET,
        ),
        ("rejection with EINTR", wire::reject(-4), ECONNRESET),
        ("rejection with ERESTARTSYS", wire::reject(-512), EIO),
        (
            "rejection with the lowest number",
            wire::reject(i16::MIN),
            EIO,
        ),
    ];
    for (name, data, errno) in rejections {
        case(runner, name, Plain, |server| {
            server.connect_request()?.0.reject(&data)?;
            server.map_fails(errno)
        });
    }

    let terms: [(&str, Spoil); 9] = [
        ("accept without data", |a| a.resized(0)),
        ("accept with a wrong magic", |a| a.with16(0, 0)),
        ("accept of an unknown version", |a| a.with16(2, 0x0100)),
        ("accept with an errno", |a| a.with16(4, 1)),
        ("queue depth of 0", |a| a.with16(6, 0)),
        ("queue too deep for its chunks", |a| a.with16(6, u16::MAX)),
        ("no room for data", |a| a.with32(8, 0)),
        ("no room for a header", |a| a.with32(12, 0)),
        ("sizes that wrap around", |a| {
            a.with32(8, u32::MAX).with32(12, 8193)
        }),
    ];
    for (name, spoil) in terms {
        case(runner, name, Plain, |server| {
            server.accept_one(&spoil(server.terms()))?;
            server.map_fails(ECONNRESET)
        });
    }
}

/// Answers to the info request.
pub fn info(runner: &mut Runner) {
    // The first descriptors of a chunk and of a mailbox.
    const CHUNK: usize = 8;
    const RING: usize = CHUNK + 16 * (DEPTH - 1);
    let replies: [(&str, Terms, Spoil); 12] = [
        ("short info reply", Plain, |r| r.resized(7)),
        ("info reply of unknown type", Plain, |r| r.with16(0, 0)),
        ("count beyond the reply", Plain, |r| r.with16(2, u16::MAX)),
        ("too few chunks", Plain, |r| r.with16(2, DEPTH as u16 - 1)),
        ("too many chunks", Plain, |r| r.with32(CHUNK + 12, 1 << 31)),
        ("empty chunk", Plain, |r| r.with32(CHUNK + 12, 0)),
        ("chunk of an odd size", Plain, |r| {
            r.with32(CHUNK + 12, CHUNK_SIZE as u32 + 1)
        }),
        ("chunk that wraps around", Plain, |r| {
            r.with64(CHUNK, u64::MAX)
        }),
        ("no chunks", Extended, |r| r.with16(2, 0)),
        ("no mailboxes", Extended, |r| r.resized(RING)),
        ("small mailbox", Extended, |r| {
            r.with32(RING + 12, (RING_LEN - UNIT) as u32)
        }),
        ("huge mailbox", Extended, |r| r.with32(RING + 12, 1 << 31)),
    ];
    for (name, terms, spoil) in replies {
        case(runner, name, terms, |server| {
            let reply = spoil(server.accept()?);
            server.path.send(0, &reply, None)?;
            server.map_fails(ECONNRESET)
        });
    }

    let early: [(&str, Step); 6] = [
        ("long info reply", |s| {
            s.path.bounce(0, &[0; 4096], None, None)
        }),
        ("handshake on an I/O connection", |s| {
            s.path.send(1, &[], None)
        }),
        ("early reply", |s| s.reply(1, 0, 0)),
        ("early lone reply", |s| s.path.signal(1, imm::LONE_REPLY)),
        ("early mail", |s| s.path.signal(1, wire::mail(UNIT))),
        ("early grant", |s| {
            s.path.send(0, &s.chunk(0), Some(imm::GRANT))
        }),
    ];
    for (name, step) in early {
        case(runner, name, Extended, |server| {
            server.accept()?;
            step(server)?;
            server.map_fails(ECONNRESET)
        });
    }

    runner.case("silence in the handshake", || {
        Server::run(Plain, IMPATIENT, |server| {
            server.accept()?;
            server.map_fails(ETIMEDOUT)
        })
    });
}

/// RNBD's replies.
pub fn open(runner: &mut Runner) {
    case(
        runner,
        "session info reply of a wrong type",
        Plain,
        |server| {
            server.session_info_reply[0] = 3;
            server.shake_hands()?;
            expect("errno", server.finish_map()?, EINVAL)
        },
    );
    let replies: [(&str, Spoil, i32); 7] = [
        ("open reply of a wrong type", |r| r.with16(0, 1), EINVAL),
        ("block size of 0", |r| r.with16(38, 0), EINVAL),
        ("odd block size", |r| r.with16(38, 513), EINVAL),
        (
            "block larger than a request",
            |r| r.with16(38, 1 << 15),
            EINVAL,
        ),
        (
            "odd physical block size",
            |r| r.with16(36, u16::MAX),
            EINVAL,
        ),
        ("disk without sectors", |r| r.with64(8, 0), 0),
        (
            "every limit at its highest",
            |r| r.with(4, &[0xff; 32]).with(40, &[0xff; 16]),
            0,
        ),
    ];
    for (name, spoil, errno) in replies {
        case(runner, name, Plain, |server| {
            server.open_reply = spoil(wire::open_reply());
            server.shake_hands()?;
            expect("errno", server.finish_map()?, errno)
        });
    }
}

/// Gives each of the `answers` to a read of `len` bytes. The client must close the path for the
/// cause that goes with it, and fail the read.
fn fatal(runner: &mut Runner, terms: Terms, len: usize, answers: &[(&str, &str, Answer)]) {
    for (name, cause, answer) in answers {
        case(runner, name, terms, |server| {
            server.map()?;
            let read = server.start_read(len)?;
            let request = server.request()?;
            answer(server, &request)?;
            server.await_close(cause)?;
            expect("result of the read", outcome(read)?.map(drop), Err(EIO))
        });
    }
}

/// What comes once a disk is mapped.
pub fn replies(runner: &mut Runner) {
    fatal(
        runner,
        Plain,
        LARGE,
        &[
            ("immediate of unknown type", "unknown type", |s, r| {
                s.path.signal(r.cid, 5 << 28)
            }),
            ("request from the server", "unexpected", |s, r| {
                s.path.signal(r.cid, imm::REQUEST)
            }),
            ("second info reply", "unexpected", |s, _| {
                s.path.send(0, &[1, 0], None)
            }),
            ("reply with an id out of range", "out of range", |s, r| {
                s.reply(r.cid, DEPTH, 0)
            }),
            ("unasked reply", "no request", |s, r| {
                s.reply(r.cid, r.id + 1, 0)
            }),
            ("reply on another connection", "no request", |s, r| {
                s.reply(0, r.id, 0)
            }),
            ("mail without the extension", "without a mailbox", |s, r| {
                s.path.signal(r.cid, imm::MAIL)
            }),
            ("data past the buffer", ADAPTER, |s, r| {
                s.path
                    .bounce(r.cid, &[1; 2], r.target.map(|to| past(to, LARGE - 1)), None)
            }),
        ],
    );
    fatal(
        runner,
        Extended,
        LARGE,
        &[
            ("reply with half a key", "lacks its key", |s, r| {
                let key = wire::new_key(r.id, 0).resized(6);
                s.path.send(r.cid, &key, Some(imm::REPLY | r.id as u32))
            }),
            ("reply with another chunk's key", "another chunk", |s, r| {
                s.path.send(
                    r.cid,
                    &wire::new_key(r.id + 1, 0),
                    Some(imm::REPLY | r.id as u32),
                )
            }),
            ("long reply", ADAPTER, |s, r| {
                s.path.bounce(r.cid, &[0; 512], None, Some(imm::REPLY))
            }),
            (
                "reply by mail to a request in a chunk",
                "no request",
                |s, r| s.mail(r.cid, &wire::record(r.id, 0, &[], 0, &[])),
            ),
            ("unasked fenced", "unexpected", |s, _| {
                s.path.signal(0, imm::FENCED)
            }),
            ("second grant of a chunk", "bad grant", |s, _| {
                s.path.send(0, &s.chunk(0), Some(imm::GRANT))
            }),
            ("grant out of range", "out of range", |s, _| {
                s.path.send(0, &s.chunk(0), Some(imm::GRANT | DEPTH as u32))
            }),
            ("grant of a short chunk", "bad grant", |s, _| {
                let (id, chunk) = (DEPTH as u32 - 1, s.chunk(0).with32(12, 1));
                s.path.send(0, &chunk, Some(imm::GRANT | id))
            }),
        ],
    );
    fatal(
        runner,
        Extended,
        SMALL,
        &[
            (
                "reply in a chunk to a request by mail",
                "no request",
                |s, r| s.reply(r.cid, r.id, 0),
            ),
            ("record with too little data", "wrong length", |s, r| {
                s.mail(r.cid, &wire::record(r.id, 0, &[], 8, &[0; 8]))
            }),
            ("record with too much data", "wrong length", |s, r| {
                s.mail(
                    r.cid,
                    &wire::record(r.id, 0, &[], 2 * SMALL, &[0; 2 * SMALL]),
                )
            }),
            ("record past its batch", "past its batch", |s, r| {
                s.mail(r.cid, &wire::record(r.id, 0, &[], SMALL, &[]))
            }),
            ("record with an id out of range", "out of range", |s, r| {
                s.mail(r.cid, &wire::record(DEPTH, 0, &[], 0, &[]))
            }),
            ("unasked lone reply", "no request", |s, r| {
                s.path
                    .signal(r.cid, imm::LONE_REPLY | ((r.id as u32 ^ 1) << 11))
            }),
            ("batch past the ring's end", "past the mailbox", |s, r| {
                s.path.signal(r.cid, wire::mail(8191 * UNIT))
            }),
            ("room freed that was never used", "freed twice", |s, r| {
                s.path.signal(r.cid, imm::MAIL | 8191)
            }),
        ],
    );

    // The first answer stands, whatever follows it.
    let afterthoughts: [(&str, usize, &str, Answer); 3] = [
        ("reply twice", LARGE, "no request", |s, r| {
            s.reply(r.cid, r.id, 0)
        }),
        ("reply twice by mail", SMALL, "no request", Server::answer),
        ("data after the reply", LARGE, ADAPTER, |s, r| {
            s.path.bounce(r.cid, &[1], r.target, None)
        }),
    ];
    for (name, len, cause, afterthought) in afterthoughts {
        case(runner, name, Extended, |server| {
            server.map()?;
            let read = server.start_read(len)?;
            let request = server.request()?;
            server.answer(&request)?;
            ensure!(outcome(read)? == Ok(vec![BYTE; len]), "the read went wrong");
            afterthought(server, &request)?;
            server.await_close(cause)
        });
    }

    case(runner, "errnos that are none", Extended, |server| {
        server.map()?;
        for (len, errno) in [(LARGE, 511), (SMALL, 512), (SMALL, u16::MAX)] {
            let read = server.start_read(len)?;
            let Request { cid, id, .. } = server.request()?;
            match len {
                LARGE => server.reply(cid, id, errno.into())?,
                _ => server.mail(cid, &wire::record(id, errno, &[], 0, &[]))?,
            }
            expect("result of the read", outcome(read)?.map(drop), Err(EIO))?;
        }
        let read = server.start_read(SMALL)?;
        expect("a later read", server.serve(read)?, Ok(vec![BYTE; SMALL]))
    });
    runner.case("silence", || {
        Server::run(Extended, IMPATIENT, |server| {
            server.map()?;
            server.path.silent = true;
            let read = server.start_read(SMALL)?;
            server.await_close("heartbeat timeout")?;
            expect("result of the read", outcome(read)?.map(drop), Err(EIO))
        })
    });
}
