// SPDX-License-Identifier: GPL-2.0

//! RPCs of any shape, against a server that is written from RFC 8166 and shares no code.

use proptest::prelude::*;
use rpcrdma_proto::{
    call::{chunk_error, Chunk, Header, MAX_HEADER},
    plan::{Pieces, Plan, ReplyForm, Shape},
    reply::{Callback, Message},
    terms::{self, Terms},
    Segment, Violation,
};

const XID: u32 = 0x0102_0304;
const REGION: usize = 8192;

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// A segment's address is its offset in the buffer.
fn chunk(pieces: Pieces) -> Chunk {
    let mut chunk = Chunk::default();
    for (key, piece) in (100..).zip(pieces) {
        let (len, address) = (piece.len() as u32, piece.start as u64);
        chunk.push(Segment { key, len, address }).unwrap();
    }
    chunk
}

/// A message of `len` bytes that begins with the xid, and has no zero after that.
fn pattern(len: usize) -> Vec<u8> {
    let rest = (0..).map(|n: usize| (n % 251) as u8 + 1);
    let all = XID.to_be_bytes().into_iter().chain(rest);
    all.take(len).collect()
}

/// What the server makes of a call.
#[derive(Default)]
struct Parsed {
    call: Vec<u8>,
    write: Vec<[u32; 4]>,
    reply: Vec<[u32; 4]>,
}

fn parse(wire: &[u8], memory: &[u8]) -> Parsed {
    let mut at = 0;
    let mut word = || {
        at += 4;
        u32::from_be_bytes(wire[at - 4..at].try_into().unwrap())
    };
    let [xid, version, _, kind] = [(); 4].map(|()| word());
    assert_eq!((xid, version), (XID, 1));
    let (mut parsed, mut position, mut read) = (Parsed::default(), 0, Vec::new());
    while word() == 1 {
        let [own_position, _, len, _, address] = [(); 5].map(|()| word() as usize);
        position = own_position;
        read.extend(&memory[address..address + len]);
    }
    while word() == 1 {
        parsed.write = (0..word()).map(|_| [(); 4].map(|()| word())).collect();
    }
    if word() == 1 {
        parsed.reply = (0..word()).map(|_| [(); 4].map(|()| word())).collect();
    }
    assert_eq!(kind == 1, at == wire.len());
    read.resize(read.len().next_multiple_of(4), 0);
    parsed.call = [&wire[at..][..position], &read, &wire[at..][position..]].concat();
    parsed
}

/// Writes `data` to `segments`, and returns the chunk's words.
fn fill(segments: &[[u32; 4]], mut data: &[u8], memory: &mut [u8]) -> Vec<u32> {
    let mut words = vec![1, segments.len() as u32];
    for &[key, len, high, low] in segments {
        let (now, later) = data.split_at(data.len().min(len as usize));
        memory[low as usize..][..now.len()].copy_from_slice(now);
        words.extend([key, now.len() as u32, high, low]);
        data = later;
    }
    assert!(data.is_empty());
    words
}

fn shapes() -> impl Strategy<Value = Shape> {
    let pages = prop_oneof![Just(0), 0..5000usize, 0..60_000usize];
    let words = || prop_oneof![2..60usize, 2..1200usize];
    (words(), pages, words(), any::<bool>()).prop_map(|(head, pages, tail, separable)| Shape {
        head: head * 4,
        pages,
        tail: tail * 4 + pages.next_multiple_of(4) - pages,
        separable,
    })
}

fn all_terms() -> impl Strategy<Value = Terms> {
    (1..=4usize, 1..=4usize).prop_map(|(send, receive)| Terms {
        send: send * 1024,
        receive: receive * 1024,
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn both_messages_arrive_whole(
        call in shapes(),
        reply in shapes(),
        terms in all_terms(),
        (data, trailer) in (any::<prop::sample::Index>(), 0..=2usize),
    ) {
        let mut memory = pattern(call.total());
        memory[call.head + call.pages..call.head + call.pages.next_multiple_of(4)].fill(0);
        let plan = Plan::new(&call, &reply, &terms, REGION).unwrap();
        let (read, written) = (chunk(plan.read.clone()), chunk(plan.written.clone()));
        prop_assert_eq!(plan.regions(), read.segments().len() + written.segments().len());
        let header = Header {
            xid: XID,
            credits: 128,
            read: (!read.segments().is_empty()).then_some((plan.position() as u32, &read)),
            written: Some((plan.form, &written)),
        };
        let mut wire = header.encode(&mut [0; MAX_HEADER]).to_vec();
        plan.inline.iter().for_each(|range| wire.extend(&memory[range.clone()]));
        prop_assert!(wire.len() <= terms.send);
        let parsed = parse(&wire, &memory);
        prop_assert!(parsed.call == memory);

        // The reply has a head, some of the data that there is room for, and a trailer.
        let data = data.index(reply.pages + 1);
        let end = reply.head + data.next_multiple_of(4);
        let mut sent = pattern(end + trailer * 4);
        sent[reply.head + data..end].fill(0);
        let mut buffer = vec![0; reply.total()];
        let wire = if !parsed.write.is_empty() {
            let list = fill(&parsed.write, &sent[reply.head..][..data], &mut buffer);
            let header = bytes(&[&[XID, 1, 1, 0, 0], &list[..], &[0, 0]].concat());
            [&header, &sent[..reply.head], &sent[end..]].concat()
        } else if !parsed.reply.is_empty() {
            let list = fill(&parsed.reply, &sent, &mut buffer);
            bytes(&[&[XID, 1, 1, 1, 0, 0], &list[..]].concat())
        } else {
            [bytes(&[XID, 1, 1, 0, 0, 0, 0]), sent.clone()].concat()
        };
        prop_assert!(wire.len() <= terms.receive);
        let message = Message::decode(&wire).unwrap();
        let (inline, placement) = message.reply(&reply, plan.form, &written).unwrap();
        prop_assert_eq!(placement.head, reply.head);
        for (at, piece) in placement.copies(inline) {
            buffer[at..][..piece.len()].copy_from_slice(piece);
        }
        prop_assert!(buffer[..placement.len] == sent);
    }

    #[test]
    fn no_piece_crosses_a_border_or_outgrows_a_region(shape in shapes(), most in 1..9000usize) {
        let mut end = 0;
        for piece in shape.whole(most) {
            prop_assert!(piece.start == end && (1..=most).contains(&piece.len()));
            for border in [shape.head, shape.head + shape.pages] {
                prop_assert!(border <= piece.start || border >= piece.end);
            }
            end = piece.end;
        }
        prop_assert_eq!(end, shape.total());
    }
}

const READ: Shape = Shape {
    head: 128,
    pages: 2 * REGION,
    tail: 8,
    separable: true,
};

/// Answers a read, which offered two segments, with a message that has `words` after its credits.
fn answer(words: &[u32]) -> Result<(usize, usize), Violation> {
    let plan = Plan::new(&Shape::default(), &READ, &Terms::LEAST, REGION).unwrap();
    let offered = chunk(plan.written);
    let wire = bytes(&[&[XID, 1, 1], words].concat());
    let (_, placement) = Message::decode(&wire)?.reply(&READ, ReplyForm::WriteChunk, &offered)?;
    Ok((placement.head, placement.len))
}

#[test]
fn a_head_that_was_overestimated_is_shortened() {
    assert_eq!(
        answer(&[0, 0, 1, 1, 100, 5, 0, 128, 0, 0, XID, 1]),
        Ok((8, 16))
    );
    assert_eq!(
        answer(&[0, 0, 1, 1, 100, 0, 0, 128, 0, 0, XID, 1]),
        Ok((128, 8))
    );
}

#[test]
fn each_malformed_reply_is_named() {
    let cases: [(&[u32], &str); 16] = [
        (&[], "short header"),
        (&[0, 0, 1, 1, 100], "short header"),
        (&[2, 0, 0, 0, XID], "unknown type"),
        (&[4, 1, 2, 2], "does not speak"),
        (&[4, 2], "could not use"),
        (&[0, 1, 0, 100, 4, 0, 0, 0, 0, 0], "read list"),
        (&[0, 0, 7], "malformed chunk list"),
        (&[0, 0, 1, 3], "more segments"),
        (&[0, 0, 1, u32::MAX], "more segments"),
        (&[0, 0, 1, 1, 100, 8193, 0, 128, 0, 0, XID], "longer"),
        (&[0, 0, 1, 1, 99, 4, 0, 128, 0, 0, XID], "segment that"),
        (&[0, 0, 1, 2, 100, 4, 0, 128, 101, 4, 0, 8320], "gap"),
        (&[0, 0, 1, 0, 1, 0], "second write chunk"),
        (&[1, 0, 0, 1, 1, 100, 4, 0, 128], "chunk that"),
        (&[1, 0, 0, 0], "neither"),
        (&[0, 0, 0, 0, XID + 1, 1], "another RPC"),
    ];
    for (words, text) in cases {
        let Violation(got) = answer(words).unwrap_err();
        assert!(got.contains(text), "{words:?}: {got}");
    }
    assert!(Message::decode(&bytes(&[XID, 2, 1, 0, 0, 0, 0])).is_err());
}

#[test]
fn only_a_plain_call_is_a_callback() {
    let callback = |words: &[u32]| {
        let wire = bytes(words);
        Message::decode(&wire)
            .unwrap()
            .callback()
            .map(|it| match it {
                Callback::Inline(call) => call.len(),
                Callback::WithChunks => panic!("it has no chunks"),
            })
    };
    assert_eq!(callback(&[XID, 1, 1, 0, 0, 0, 0, XID, 0, 2]), Some(12));
    assert_eq!(callback(&[XID, 1, 1, 0, 0, 0, 0, XID, 1, 2]), None);
    assert_eq!(callback(&[XID, 1, 1, 1, 0, 0, 0, XID, 0, 2]), None);
    assert_eq!(callback(&[XID, 1, 1, 0, 0, 0, 0, XID]), None);
}

#[test]
fn a_call_with_chunks_is_told_from_a_reply_and_refused() {
    let has_chunks = |kind, lists: &[u32], rpc: &[u32]| {
        let wire = bytes(&[&[XID, 1, 1, kind], lists, rpc].concat());
        Message::decode(&wire).unwrap().callback() == Some(Callback::WithChunks)
    };
    let read = [1, 8, 5, 4096, 0, 0, 0, 0, 0];
    let write = [0, 1, 1, 5, 4096, 0, 0, 0, 0];
    let reply = [0, 0, 1, 1, 5, 4096, 0, 0];
    for lists in [&read[..], &write, &reply] {
        assert!(has_chunks(0, lists, &[XID, 0, 2]));
        assert!(!has_chunks(0, lists, &[XID, 1, 0]));
        assert!(!has_chunks(0, &lists[..5], &[]));
    }
    assert!(has_chunks(1, &[1, 0, 5, 4096, 0, 0, 0, 0, 0], &[]));
    assert!(!has_chunks(1, &reply, &[]));
    assert!(!has_chunks(0, &[0, 1, u32::MAX], &[XID, 0, 2]));
    assert_eq!(chunk_error(XID, 16)[..], bytes(&[XID, 1, 16, 4, 2]));
}

#[test]
fn a_message_with_too_many_pieces_has_no_plan() {
    let huge = Shape {
        pages: 13 * REGION,
        ..READ
    };
    assert!(Plan::new(&READ, &huge, &Terms::LEAST, REGION).is_none());
    assert!(Plan::new(&huge, &READ, &Terms::LEAST, REGION).is_none());
}

#[test]
fn each_direction_takes_the_smaller_size() {
    let settle = |data: &[u8]| {
        let Terms { send, receive } = Terms::settle(data);
        (send, receive)
    };
    assert_eq!(terms::request(), [0xf6, 0xab, 0x0e, 0x18, 1, 1, 3, 3]);
    assert_eq!(
        settle(&[0xf6, 0xab, 0x0e, 0x18, 1, 0, 255, 1]),
        (2048, 4096)
    );
    assert_eq!(
        settle(&[9, 0xf6, 0xab, 0x0e, 0x18, 1, 0, 2, 3, 0]),
        (4096, 3072)
    );
    assert_eq!(settle(&[0xf6, 0xab, 0x0e, 0x18, 2, 0, 3, 3]), (1024, 1024));
    assert_eq!(settle(&[]), (1024, 1024));
}
