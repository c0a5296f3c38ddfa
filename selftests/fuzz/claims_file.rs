// SPDX-License-Identifier: GPL-2.0

//! The slots of the server's record of writers.

use crate::Parser;
use rnbd_proto::{
    access::AccessMode,
    attach::Intent,
    clients::Clients,
    digest::Digest,
    identity::Marks,
    name::Name,
    record::{
        self,
        stored::{self, Content, SLOT_LEN},
        ClaimState, Durability, OpenReason, Writer, MAX_ADDRESSES,
    },
};

type Record = record::Record<Vec<Option<Writer>>>;

/// What the checksum covers.
const BODY_LEN: usize = SLOT_LEN - size_of::<Digest>();
const MAP: OpenReason = OpenReason::Stated(Intent::Map);

/// The parsers.
pub const PARSERS: &[Parser] = &[
    Parser {
        name: "record",
        check: slot,
        sample: || sample(0),
    },
    Parser {
        name: "sequel",
        check: slot,
        sample: || sample(1),
    },
];

fn sharer(host: u8) -> Writer {
    Writer {
        mapping: Digest([host; 16]),
        mode: AccessMode::Shared,
        claim: ClaimState::Attached,
        plain: false,
        write_through: true,
        addresses: [Some(Clients::v4([10, 0, 0, host])); MAX_ADDRESSES],
        session: Name::new(format!("vm1.hv{host}").as_bytes()).unwrap(),
        device: Name::new(b"pool/vm1").unwrap(),
    }
}

fn sample(part: usize) -> Vec<u8> {
    let any = Digest([3; 16]);
    let mut record = Record::new(Marks::new(any, Some(any), 1, 0), vec![None; 4]);
    for host in 1..=4 {
        record.admit(&sharer(host), MAP, Durability::Kept).unwrap();
    }
    encode(&record, part)[..BODY_LEN].into()
}

fn encode(record: &Record, part: usize) -> Vec<u8> {
    let mut bytes = vec![0; SLOT_LEN];
    stored::encode(record, part, &mut bytes).unwrap();
    bytes
}

fn decode(bytes: &[u8]) -> Option<(Content, Record)> {
    let mut record = Record::new(Marks::default(), vec![None; 2]);
    Some((stored::decode(bytes, &mut record).ok()?, record))
}

/// The writers, without gaps between their addresses.
fn writers(record: &Record) -> Vec<Writer> {
    let mut writers: Vec<_> = record.writers().cloned().collect();
    (writers.iter_mut()).for_each(|writer| writer.addresses.sort_by_key(Option::is_none));
    writers
}

/// A slot's body. It gets the right checksum, which no fuzzer would find.
fn slot(input: &[u8]) -> Option<()> {
    let body = input.get(..BODY_LEN)?;
    let (content, mut record) = decode(&[body, &Digest::of(&[body]).0].concat())?;
    assert!(!record.is_attached());
    assert!((record.writers().flat_map(Writer::addresses)).all(Clients::is_one));
    let part = match content {
        Content::Free => return Some(()),
        Content::Record => 0,
        Content::Sequel(key) => {
            let marks = Marks {
                instance: key,
                ..Marks::default()
            };
            record = Record::new(marks, [vec![None; 2], record.places].concat());
            1
        }
    };
    let is_continued = stored::is_continued(&encode(&record, 0));
    assert_eq!(is_continued, part == 1);
    let (again, read_back) = decode(&encode(&record, part)).unwrap();
    assert_eq!((again, read_back.marks), (content, record.marks));
    assert_eq!(writers(&read_back), writers(&record));

    // Whatever the file has held, no writer of another mode goes on beside one that shares.
    let new = sharer(9);
    record.enter_boot(&Digest([3; 16]));
    if record.admit(&new, MAP, Durability::Kept).is_ok() {
        assert!(record.writers().any(|writer| *writer == new));
        assert!(record.writers().all(|writer| writer.mode == new.mode));
    }
    Some(())
}
