// SPDX-License-Identifier: GPL-2.0

//! What an RTRS peer sends.

use crate::{take, take_u32, Parser};
use rtrs_proto::{
    connect::{self, Accept, Features},
    host::Host,
    imm::{Geometry, Imm},
    info,
    io::{Descriptor, Direction, Fence, Header, Message, NewKey, MAX_MESSAGE},
    mailbox::{self, Notice, ReplyRecord, RequestRecord, Rings, HEADER_LEN, UNIT},
    proof::{Claim, Verdict},
};

const CHUNK_SIZE: u32 = 132 << 10;
const RING: Descriptor = Descriptor {
    address: 0x1000,
    key: 7,
    len: mailbox::MIN_SIZE as u32,
};

/// The parsers.
pub const PARSERS: &[Parser] = &[
    Parser {
        name: "connect-request",
        check: connect_request,
        sample: || {
            let request = connect::Request {
                cid: 1,
                connections: 3,
                attempt: 1,
                path: [1; 16],
                session: [2; 16],
                may_create: true,
                features: Features::all(true).with_proof(true),
            };
            request.encode().into()
        },
    },
    Parser {
        name: "accept",
        check: accept,
        sample: || terms().encode().into(),
    },
    Parser {
        name: "reject",
        check: reject,
        sample: || connect::encode_reject(17).into(),
    },
    Parser {
        name: "immediate",
        check: immediate,
        sample: || Imm::Grow(32).encode().to_le_bytes().into(),
    },
    Parser {
        name: "place",
        check: place,
        sample: || [512, CHUNK_SIZE, 4096].map(u32::to_le_bytes).concat(),
    },
    Parser {
        name: "info-request",
        check: info_request,
        sample: || {
            let request = info::Request::encode(b"host1").unwrap();
            [&[1][..], &request, &RING.encode()].concat()
        },
    },
    Parser {
        name: "info-reply",
        check: info_reply,
        sample: || {
            let len = 2 * CHUNK_SIZE;
            let (chunks, reply) = (Descriptor { len, ..RING }, info::Reply::encode(1));
            let terms = terms().encode();
            [&terms[..], &[1], &reply, &chunks.encode(), &RING.encode()].concat()
        },
    },
    Parser {
        name: "header",
        check: header,
        sample: || {
            let header = Header {
                direction: Direction::Read,
                message_len: 32,
                buffer: Some(RING),
            };
            [&(RING.len + 32).to_le_bytes()[..], &header.encode().0].concat()
        },
    },
    Parser {
        name: "grant",
        check: grant,
        sample: || RING.encode().into(),
    },
    Parser {
        name: "new-key",
        check: new_key,
        sample: || [&5u32.to_le_bytes()[..], &NewKey { id: 5, key: 9 }.encode()].concat(),
    },
    Parser {
        name: "fence",
        check: fence,
        sample: || vec![1; Fence::LEN],
    },
    Parser {
        name: "request-batch",
        check: request_batch,
        sample: || {
            let record = RequestRecord {
                id: 1,
                direction: Direction::Write,
                message_len: 32,
                data_len: 24,
            };
            two_units(record.encode())
        },
    },
    Parser {
        name: "reply-batch",
        check: reply_batch,
        sample: || {
            let record = ReplyRecord {
                id: 1,
                errno: 0,
                data_len: 56,
            };
            two_units(record.encode())
        },
    },
    Parser {
        name: "notices",
        check: notices,
        sample: || {
            let notice = Notice {
                wrapped: false,
                len: 200,
                freed: 64,
            };
            let mail = Imm::Mail(notice).encode();
            let steps = [(2u8, 4096u32), (3, 0), (0, mail), (1, 0), (4, 0)];
            let steps = steps.map(|(step, value)| [&[step][..], &value.to_le_bytes()].concat());
            [[RING.len; 2].map(u32::to_le_bytes).concat(), steps.concat()].concat()
        },
    },
    Parser {
        name: "claim",
        check: claim,
        sample: || {
            let host = Host::new(b"hv1.example.org").unwrap();
            let (nonce, macs) = ([1; 32], [[2; 32], [3; 32]]);
            Claim { host, nonce, macs }.encode().into()
        },
    },
    Parser {
        name: "verdict",
        check: verdict,
        sample: || Verdict::Proved([1; 32]).encode().into(),
    },
];

fn terms() -> Accept {
    Accept {
        geometry: Geometry::new(512, CHUNK_SIZE).unwrap(),
        max_header_size: 4096,
        new_keys: true,
        features: Features::all(true),
    }
}

fn two_units(header: [u8; HEADER_LEN]) -> Vec<u8> {
    [&header[..], &[0; UNIT - HEADER_LEN]].concat().repeat(2)
}

fn connect_request(input: &[u8]) -> Option<()> {
    let request = connect::Request::decode(input).ok()?;
    assert!(request.cid < request.connections);
    assert!(request.features.fence || !request.features.proof);
    assert!(input.starts_with(&connect::unpadded(input).unwrap()));
    assert!(request.connections <= connect::MAX_CONNECTIONS);
    assert_eq!(connect::Request::decode(&request.encode()), Ok(request));
    Some(())
}

fn accept(input: &[u8]) -> Option<()> {
    let terms = Accept::decode(input).ok()?;
    assert!((4096..=mailbox::MAX_DATA).contains(&terms.max_small_io_size()));
    assert!(terms.features.fence || !terms.features.proof);
    assert!(terms.max_io_size() < terms.geometry.chunk_size());
    assert_eq!(Accept::decode(&terms.encode()), Ok(terms));
    Some(())
}

fn reject(input: &[u8]) -> Option<()> {
    let errno = connect::decode_reject(input).ok()?;
    assert_ne!(errno, 0);
    let again = connect::encode_reject(errno);
    assert_eq!(connect::decode_reject(&again), Ok(errno));
    Some(())
}

fn claim(input: &[u8]) -> Option<()> {
    let claim = Claim::decode(input).ok()?;
    // All but the padding has one spelling, so what is signed is what was sent.
    let again = claim.encode();
    assert_eq!(
        (&input[..2], &input[8..Claim::LEN]),
        (&again[..2], &again[8..])
    );
    assert!(Verdict::decode(input).is_err());
    // The host's name becomes part of a directory's, from which it is read back.
    let directory = format!("vm1.{}", claim.host);
    assert!(directory
        .bytes()
        .all(|byte| byte.is_ascii_graphic() && byte != b'/'));
    let parts = Host::split_session(directory.as_bytes());
    assert_eq!(parts, (&b"vm1"[..], Some(claim.host)));
    Some(())
}

fn verdict(input: &[u8]) -> Option<()> {
    let verdict = Verdict::decode(input).ok()?;
    match verdict {
        Verdict::Proved(mac) => assert_eq!((&input[2..4], &input[8..40]), (&[0; 2][..], &mac[..])),
        Verdict::Refused(errno) => assert_ne!(errno, 0),
    }
    assert!(Claim::decode(input).is_err());
    assert_eq!(Verdict::decode(&verdict.encode()), Ok(verdict));
    Some(())
}

fn immediate(mut input: &[u8]) -> Option<()> {
    let immediate = Imm::decode(take_u32(&mut input)?).ok()?;
    assert_eq!(Imm::decode(immediate.encode()), Ok(immediate));
    Some(())
}

fn place(mut input: &[u8]) -> Option<()> {
    let (depth, size) = (take_u32(&mut input)?, take_u32(&mut input)?);
    let (geometry, place) = (Geometry::new(depth, size).ok()?, take_u32(&mut input)?);
    let (id, offset) = geometry.locate(place).ok()?;
    assert!(u32::from(id) < depth && offset < size);
    let announced = geometry.announce(id, offset).encode();
    assert_eq!(Imm::decode(announced), Ok(Imm::Request(place)));
    Some(())
}

fn check_mailboxes(mailboxes: &info::Descriptors<'_>, count: usize) {
    assert_eq!(mailboxes.iter().count(), count);
    for ring in mailboxes.iter() {
        assert!(ring.len as usize <= mailbox::size_for(count));
        assert!(Rings::new(mailbox::MIN_SIZE, ring.len as usize).is_ok());
    }
}

fn info_request(mut input: &[u8]) -> Option<()> {
    let [mailboxes] = take::<1>(&mut input)?.map(usize::from);
    let request = info::Request::decode(input, mailboxes).ok()?;
    assert!((1..=info::MAX_NAME).contains(&request.name.len()));
    assert!(!request.name.iter().any(|byte| b"/.\0".contains(byte)));
    check_mailboxes(&request.mailboxes, mailboxes);
    let again = info::Request::encode(request.name).unwrap();
    assert_eq!(info::Request::decode(&again, 0).unwrap().name, request.name);
    Some(())
}

fn info_reply(mut input: &[u8]) -> Option<()> {
    let terms = Accept::decode(&take::<{ connect::LEN }>(&mut input)?).ok()?;
    let [mailboxes] = take::<1>(&mut input)?.map(usize::from);
    let reply = info::Reply::decode(input, &terms, mailboxes).ok()?;
    let mut chunks = 0;
    for chunk in reply.chunks() {
        assert_eq!(chunk.len, terms.geometry.chunk_size());
        assert!(chunk.address.checked_add(chunk.len.into()).is_some());
        chunks += 1;
    }
    let depth = usize::from(terms.geometry.queue_depth());
    assert!(chunks == depth || (terms.features.mailbox && (1..depth).contains(&chunks)));
    check_mailboxes(&reply.mailboxes, mailboxes);
    Some(())
}

fn header(mut input: &[u8]) -> Option<()> {
    let offset = take_u32(&mut input)?;
    let (header, layout) = Header::decode(input, offset).ok()?;
    assert_eq!(layout.message_at + u32::from(header.message_len), offset);
    assert!(layout.data_len <= layout.message_at);
    assert!(header.buffer.is_none_or(|to| to.len == layout.data_len));
    let (again, len) = header.encode();
    assert_eq!(Header::decode(&again[..len], offset), Ok((header, layout)));

    let (mut message, len) = (Message::default(), header.message_len.into());
    message.set(&vec![0; len]).ok()?;
    assert_eq!(message.as_bytes().len(), len);
    Some(())
}

fn grant(input: &[u8]) -> Option<()> {
    let chunk = Descriptor::decode(input).ok()?;
    assert!(chunk.address.checked_add(chunk.len.into()).is_some());
    assert!(input.starts_with(&chunk.encode()));
    Some(())
}

fn new_key(mut input: &[u8]) -> Option<()> {
    let id = take_u32(&mut input)?;
    let key = NewKey::decode(input, id).ok()?;
    assert_eq!(u32::from(key.id), id);
    assert!(input.starts_with(&key.encode()));
    Some(())
}

fn fence(input: &[u8]) -> Option<()> {
    let fence = Fence::decode(input).ok()?;
    assert!(fence.covers(&fence.path, fence.attempt));
    assert!(!fence.covers(&fence.path, fence.attempt.wrapping_add(1)));
    assert!(input.starts_with(&fence.encode()));
    Some(())
}

fn request_batch(mut input: &[u8]) -> Option<()> {
    while !input.is_empty() {
        let record = RequestRecord::decode(*input.first_chunk()?, input.len()).ok()?;
        let (message, data): (usize, usize) = (record.message_len.into(), record.data_len.into());
        assert!(message <= MAX_MESSAGE && data <= mailbox::MAX_DATA);
        assert!(HEADER_LEN + message <= record.data_at());
        assert!(record.direction == Direction::Read || record.data_at() + data <= record.size());
        assert!(input.starts_with(&record.encode()));
        input = &input[record.size()..];
    }
    Some(())
}

fn reply_batch(mut input: &[u8]) -> Option<()> {
    while !input.is_empty() {
        let record = ReplyRecord::decode(*input.first_chunk()?, input.len()).ok()?;
        let data = usize::from(record.data_len);
        assert!(data <= mailbox::MAX_DATA && HEADER_LEN + data <= record.size());
        input = &input[record.size()..];
    }
    Some(())
}

/// Any notices from the peer, in between the calls that our end makes.
fn notices(mut input: &[u8]) -> Option<()> {
    let ours = take_u32(&mut input)? as usize;
    let theirs = take_u32(&mut input)? as usize;
    let mut rings = Rings::new(ours, theirs).ok()?;
    while let Some([step]) = take::<1>(&mut input) {
        let value = take_u32(&mut input)?;
        match step % 5 {
            0 => {
                let (Imm::Mail(notice) | Imm::LoneReply(_, notice)) = Imm::decode(value).ok()?
                else {
                    return None;
                };
                let batch = rings.arrived(notice).ok()?;
                assert!(batch.end <= ours && batch.len() == usize::from(notice.len) * UNIT);
            }
            1 => rings.consumed(),
            2 => {
                let len = value as usize % (HEADER_LEN + MAX_MESSAGE + mailbox::MAX_DATA) + 1;
                assert!(rings.reserve(len).is_none_or(|at| at + len <= theirs));
            }
            3 => {
                let (batch, notice) = rings.seal();
                let mail = Imm::Mail(notice);
                assert!(batch.end <= theirs);
                assert_eq!(Imm::decode(mail.encode()), Ok(mail));
            }
            _ => {
                let (batch, notice) = rings.seal_lone();
                let reply = Imm::LoneReply(value as u16, Notice { len: 0, ..notice });
                assert!(batch.end <= theirs);
                assert_eq!(Imm::decode(reply.encode()), Ok(reply));
            }
        }
    }
    Some(())
}
