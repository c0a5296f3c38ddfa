// SPDX-License-Identifier: GPL-2.0

//! The handshake.

use proptest::{collection::vec, prelude::*};
use rtrs_proto::{
    connect::{Accept, Features},
    imm::Geometry,
    info::{check_name, Reply, Request, MAX_NAME},
    io::Descriptor,
    mailbox::{MAX_SIZE, MIN_SIZE, UNIT},
};

const CHUNK: u32 = 8192;

fn terms(depth: u32, extensions: bool) -> Accept {
    Accept {
        geometry: Geometry::new(depth, CHUNK).unwrap(),
        max_header_size: 4096,
        new_keys: true,
        features: Features::all(extensions),
    }
}

fn descriptor(len: impl Strategy<Value = u32>) -> impl Strategy<Value = Descriptor> {
    (0..u64::MAX - (1 << 32), any::<u32>(), len).prop_map(|(address, key, len)| Descriptor {
        address,
        key,
        len,
    })
}

fn regions() -> impl Strategy<Value = Vec<Descriptor>> {
    vec(descriptor((1..5u32).prop_map(|n| n * CHUNK)), 1..8)
}

fn mailboxes() -> impl Strategy<Value = Vec<Descriptor>> {
    vec(
        descriptor((MIN_SIZE / UNIT..=MAX_SIZE / UNIT).prop_map(|n| (n * UNIT) as u32)),
        0..4,
    )
}

fn depth(regions: &[Descriptor]) -> u32 {
    regions.iter().map(|region| region.len / CHUNK).sum()
}

fn wire(descriptors: &[Descriptor]) -> Vec<u8> {
    descriptors.iter().flat_map(Descriptor::encode).collect()
}

fn reply(regions: &[Descriptor], mailboxes: &[Descriptor]) -> Vec<u8> {
    [
        Reply::encode(regions.len() as u16).to_vec(),
        wire(regions),
        wire(mailboxes),
    ]
    .concat()
}

#[test]
fn a_name_must_be_able_to_name_a_directory() {
    assert!(check_name(&[b'a'; MAX_NAME]).is_ok());
    for name in [
        &b""[..],
        b"a/b",
        b"..",
        b"a.b",
        b"a\0b",
        &[b'a'; MAX_NAME + 1],
    ] {
        assert!(Request::encode(name).is_err(), "{name:?}");
    }
    for bad in [b'/', b'.', 0] {
        let mut bytes = Request::encode(b"name").unwrap();
        bytes[2] = bad;
        assert!(Request::decode(&bytes, 0).is_err(), "{bad}");
    }
    let mut unterminated = Request::encode(&[b'a'; MAX_NAME]).unwrap();
    unterminated[2 + MAX_NAME] = b'a';
    assert!(Request::decode(&unterminated, 0).is_err());
}

#[test]
fn the_halves_are_told_apart() {
    let mut request = Request::encode(b"name").unwrap();
    request[0] = 1;
    assert!(Request::decode(&request, 0).is_err());
    let mut bytes = reply(
        &[Descriptor {
            address: 0,
            key: 1,
            len: CHUNK,
        }],
        &[],
    );
    assert!(Reply::decode(&bytes, &terms(1, false), 0).is_ok());
    bytes[0] = 0;
    assert!(Reply::decode(&bytes, &terms(1, false), 0).is_err());
}

#[test]
fn many_mailboxes_must_be_small_ones() {
    let decodes = |count: usize, len: usize| {
        let inbox = Descriptor {
            len: len as u32,
            ..Descriptor::default()
        };
        let bytes = [
            Request::encode(b"name").unwrap().to_vec(),
            wire(&vec![inbox; count]),
        ]
        .concat();
        Request::decode(&bytes, count).is_ok()
    };
    assert!(decodes(16, MAX_SIZE) && decodes(4095, MIN_SIZE));
    assert!(!decodes(17, MAX_SIZE) && !decodes(4095, MIN_SIZE + UNIT));
}

proptest! {
    #[test]
    fn a_descriptor_may_not_wrap(below in 0..1u64 << 33, key: u32, len: u32) {
        let descriptor = Descriptor { address: u64::MAX - below, key, len };
        prop_assert_eq!(Descriptor::decode(&descriptor.encode()).ok(), (u64::from(len) <= below).then_some(descriptor));
    }

    #[test]
    fn requests_round_trip(name in "[ -\\-0-~]{1,254}", mailboxes in mailboxes(), cut: prop::sample::Index) {
        let bytes = [Request::encode(name.as_bytes()).unwrap().to_vec(), wire(&mailboxes)].concat();
        let request = Request::decode(&bytes, mailboxes.len()).unwrap();
        prop_assert_eq!(request.name, name.as_bytes());
        prop_assert_eq!(&request.mailboxes.iter().collect::<Vec<_>>(), &mailboxes);
        prop_assert!(Request::decode(&bytes[..cut.index(bytes.len())], mailboxes.len()).is_err());
    }

    #[test]
    fn a_mailbox_must_have_a_usable_size(inbox in descriptor((0..10_000u32).prop_map(|n| n * 32))) {
        let bytes = [Request::encode(b"name").unwrap().to_vec(), wire(&[inbox])].concat();
        let usable = (32 << 10..=256 << 10).contains(&inbox.len) && inbox.len % 64 == 0;
        prop_assert_eq!(Request::decode(&bytes, 1).is_ok(), usable);
    }

    #[test]
    fn chunks_tile_the_regions_in_order(regions in regions(), mailboxes in mailboxes(), cut: prop::sample::Index) {
        let (bytes, terms) = (reply(&regions, &mailboxes), terms(depth(&regions), true));
        let reply = Reply::decode(&bytes, &terms, mailboxes.len()).unwrap();
        let mut chunks = reply.chunks();
        for region in &regions {
            for address in (region.address..region.address + u64::from(region.len)).step_by(CHUNK as usize) {
                prop_assert_eq!(chunks.next(), Some(Descriptor { address, key: region.key, len: CHUNK }));
            }
        }
        prop_assert_eq!(chunks.next(), None);
        prop_assert_eq!(&reply.mailboxes.iter().collect::<Vec<_>>(), &mailboxes);
        prop_assert!(Reply::decode(&bytes[..cut.index(bytes.len())], &terms, mailboxes.len()).is_err());
    }

    #[test]
    fn only_mailboxes_allow_fewer_chunks_than_the_depth(regions in regions(), queue_depth in 1..30u32, extensions: bool) {
        let fits = depth(&regions) == queue_depth || extensions && depth(&regions) < queue_depth;
        prop_assert_eq!(Reply::decode(&reply(&regions, &[]), &terms(queue_depth, extensions), 0).is_ok(), fits);
        prop_assert!(Reply::decode(&reply(&[], &[]), &terms(queue_depth, extensions), 0).is_err());
    }

    #[test]
    fn a_region_holds_whole_chunks(mut regions in regions(), len in prop_oneof![Just(0), 1..CHUNK]) {
        let terms = terms(depth(&regions), false);
        regions.push(Descriptor { address: 0, key: 0, len });
        prop_assert!(Reply::decode(&reply(&regions, &[]), &terms, 0).is_err());
    }
}
