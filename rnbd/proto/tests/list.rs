// SPDX-License-Identifier: GPL-2.0

//! The messages of discovery, at the offsets that the manual gives.

use rnbd_proto::{
    access::AccessMode,
    allow::Right,
    clients::Clients,
    list::{Holder, List, Listed, MAX_SERVER_ADDRESSES},
    name::Name,
    wire::{Call, Malformed, Reply},
};

fn name(text: &str) -> Name {
    Name::new(text.as_bytes()).unwrap()
}

/// `len` zeros, but for these fields.
fn message(len: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (at, field) in fields {
        bytes[*at..][..field.len()].copy_from_slice(field);
    }
    bytes
}

fn listed() -> Listed {
    let mut addresses = [None; MAX_SERVER_ADDRESSES];
    addresses[0] = Some(Clients::v6([0xfd; 16]));
    addresses[15] = Some(Clients::gid([0xfe; 16]));
    Listed {
        name: name("vm1"),
        sectors: 1 << 32,
        right: Right::Share,
        writers: 258,
        sessions: 7,
        holder: Some(Holder {
            session: name("s.hv2"),
            address: Clients::v4([10, 0, 0, 3]),
            mode: AccessMode::Migration,
        }),
        addresses,
    }
}

#[test]
fn each_question() {
    let vm1 = name("vm1");
    for (list, rest) in [
        (List::First, &b"\0"[..]),
        (List::After(vm1.clone()), b"\x01vm1"),
        (List::Only(vm1), b"\x02vm1"),
    ] {
        let bytes = message(264, &[(0, &[5, 1]), (5, rest)]);
        assert_eq!(list.encode()[..], bytes);
        assert_eq!(List::decode(&bytes), Ok(list));
        assert_eq!(List::decode(&bytes[..263]), Err(Malformed::Short));
    }
    let unknown = message(264, &[(0, &[5, 1]), (5, &[3])]);
    assert_eq!(List::decode(&unknown), Err(Malformed::Intent));
}

#[test]
fn an_answer() {
    let bytes = message(
        816,
        &[
            (0, &[5, 1, 0, 0, 3, 2, 2, 1]),
            (12, &[1]),
            (16, b"vm1"),
            (271, b"s.hv2"),
            (526, &[1, 10, 0, 0, 3]),
            (543, &[2]),
            (544, &[0xfd; 16]),
            (798, &[3]),
            (799, &[0xfe; 16]),
            (815, &[7]),
        ],
    );
    assert_eq!(listed().encode()[..], bytes);
    assert_eq!(Listed::decode(&bytes), Ok(listed()));
    assert_eq!(Listed::decode(&bytes[..815]), Err(Malformed::Short));
}

#[test]
fn without_an_address_there_is_no_holder() {
    let (mut bytes, holder) = (listed().encode(), None);
    (bytes[5], bytes[526]) = (9, 0);
    let expected = Listed { holder, ..listed() };
    assert_eq!(Listed::decode(&bytes).as_ref(), Ok(&expected));
    assert_eq!(expected.encode()[271..543], [0; 272]);
}

#[test]
fn a_bad_answer_is_refused() {
    for (range, value, error) in [
        (0..1, 3, Malformed::Kind),
        (4..5, 4, Malformed::Mode),
        (5..6, 4, Malformed::Mode),
        (16..17, 0, Malformed::Name),
        (16..271, b'a', Malformed::Name),
        (271..526, b'a', Malformed::Name),
    ] {
        let mut bytes = listed().encode();
        bytes[range.clone()].fill(value);
        assert_eq!(Listed::decode(&bytes), Err(error), "{range:?}");
    }
}
