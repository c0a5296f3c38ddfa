// SPDX-License-Identifier: GPL-2.0

//! What an NFS server sends over RDMA.

use crate::{take, Parser};
use rpcrdma_proto::{
    call::Chunk,
    plan::{Plan, Shape},
    reply::Message,
    terms::{self, Terms, INLINE},
    Segment,
};

/// The parsers of this target.
pub const PARSERS: &[Parser] = &[
    Parser {
        name: "private-data",
        check: private_data,
        sample: || terms::request().to_vec(),
    },
    Parser {
        name: "write-chunk",
        check: reply,
        sample: || sample(1, &[0, 0, 1, 2, 0, 8192, 0, 64, 1, 5, 0, 8256, 0, 0, 7, 1]),
    },
    Parser {
        name: "reply-chunk",
        check: reply,
        sample: || sample(0, &[1, 0, 0, 1, 2, 0, 64, 0, 0, 1, 12, 0, 64]),
    },
    Parser {
        name: "callback",
        check: |input| Message::decode(input).ok()?.callback().map(drop),
        sample: || bytes(&[7, 1, 1, 0, 0, 0, 0, 7, 0, 2]),
    },
];

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn sample(separable: u8, after_credits: &[u32]) -> Vec<u8> {
    let shape = vec![16, 2, 0x40, 0x01, separable];
    [shape, bytes(&[7, 1, 32]), bytes(after_credits)].concat()
}

fn private_data(input: &[u8]) -> Option<()> {
    let terms = Terms::settle(input);
    for size in [terms.send, terms.receive] {
        assert!((1024..=INLINE).contains(&size));
    }
    (terms != Terms::LEAST).then_some(())
}

/// The input begins with the shape of the buffer that the reply is for.
fn reply(mut input: &[u8]) -> Option<()> {
    let [head, tail, high, low, separable] = take(&mut input)?;
    let room = Shape {
        head: usize::from(head) * 4,
        pages: u16::from_be_bytes([high, low]).into(),
        tail: usize::from(tail) * 4,
        separable: separable != 0,
    };
    let plan = Plan::new(&Shape::default(), &room, &Terms::LEAST, 8192)?;
    let mut chunk = Chunk::default();
    for (key, piece) in (0..).zip(plan.written) {
        let (len, address) = (piece.len() as u32, piece.start as u64);
        chunk.push(Segment { key, len, address }).unwrap();
    }

    let message = Message::decode(input).ok()?;
    let (inline, placement) = message.reply(&room, plan.form, &chunk).ok()?;
    assert!(placement.head <= room.head);
    assert!(placement.len <= placement.head + room.pages + room.tail);
    let mut end = 0;
    for (at, piece) in placement.copies(inline) {
        assert!(at >= end);
        end = at + piece.len();
    }
    assert!(end <= placement.len);
    Some(())
}
