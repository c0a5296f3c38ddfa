// SPDX-License-Identifier: GPL-2.0

//! Connect, accept and reject.

use proptest::prelude::*;
use rtrs_proto::{
    connect::{decode_reject, encode_reject, Accept, Features, Request, LEN, MAX_CONNECTIONS},
    imm::Geometry,
    is_later,
};

fn features() -> impl Strategy<Value = Features> {
    any::<[bool; 3]>().prop_map(|[fence, mailbox, proof]| Features {
        fence,
        mailbox,
        proof: proof && fence,
    })
}

prop_compose! {
    fn request()(connections in 1..=MAX_CONNECTIONS)(
        connections in Just(connections),
        cid in 0..connections,
        (attempt, path, session, may_create) in any::<(u16, [u8; 16], [u8; 16], bool)>(),
        features in features(),
    ) -> Request {
        Request { cid, connections, attempt, path, session, may_create, features }
    }
}

prop_compose! {
    fn accept()(depth in 1..=2048u32, shift in 13..=17u32, new_keys: bool, features in features()) -> Accept {
        let geometry = Geometry::new(depth, 1 << shift).unwrap();
        Accept { geometry, max_header_size: 4096, new_keys, features }
    }
}

proptest! {
    #[test]
    fn requests_survive_padding(request in request(), padding: Vec<u8>) {
        let bytes = [&request.encode()[..], &padding].concat();
        prop_assert_eq!(Request::decode(&bytes), Ok(request));
    }

    #[test]
    fn accepts_survive_padding(accept in accept(), padding: Vec<u8>) {
        let bytes = [&accept.encode()[..], &padding].concat();
        prop_assert_eq!(Accept::decode(&bytes), Ok(accept));
        prop_assert!(decode_reject(&bytes).is_err());
    }

    #[test]
    fn a_reject_is_no_accept(errno in 1..4096u16) {
        prop_assert_eq!(decode_reject(&encode_reject(errno)), Ok(errno));
        prop_assert!(Accept::decode(&encode_reject(errno)).is_err());
    }

    #[test]
    fn short_messages_are_refused(request in request(), accept in accept(), len in 0..LEN) {
        prop_assert!(Request::decode(&request.encode()[..len]).is_err());
        prop_assert!(Accept::decode(&accept.encode()[..len]).is_err());
        prop_assert!(decode_reject(&encode_reject(6)[..len]).is_err());
    }

    #[test]
    fn magic_and_major_version_count_but_not_the_minor(request in request(), at in 2..6usize, flip in 1..=255u8) {
        let mut bytes = request.encode();
        bytes[at] ^= flip;
        prop_assert_eq!(Request::decode(&bytes).ok(), (at == 4).then_some(request));
    }

    #[test]
    fn connection_numbers_are_checked(request in request(), cid in 0..5000u16, connections in 0..5000u16) {
        let bytes = Request { cid, connections, ..request }.encode();
        prop_assert_eq!(Request::decode(&bytes).is_ok(), cid < connections && connections <= 4096);
    }

    #[test]
    fn extensions_use_only_bytes_that_c_ignores(request in request(), accept in accept()) {
        let features = Features::all(false);
        let plain = Request { features, ..request }.encode();
        prop_assert_eq!(&plain[..45], &request.encode()[..45]);
        prop_assert_eq!(&plain[45..], [0; 11]);
        let plain = Accept { features, ..accept }.encode();
        prop_assert_eq!(&plain[..20], &accept.encode()[..20]);
        prop_assert_eq!(&plain[20..], [0; 36]);
    }

    #[test]
    fn other_uses_of_those_bytes_offer_nothing(request in request(), free: [u8; 11]) {
        prop_assume!(!free.starts_with(b"RsX1"));
        let mut bytes = request.encode();
        bytes[45..].copy_from_slice(&free);
        prop_assert_eq!(Request::decode(&bytes).unwrap().features, Features::all(false));
    }

    #[test]
    fn either_byte_order_may_create_a_session(request in request(), flags: u8) {
        let mut bytes = request.encode();
        bytes[44] = flags;
        prop_assert_eq!(Request::decode(&bytes).unwrap().may_create, flags & 1 != 0 || flags >= 0x80);
    }

    #[test]
    fn accepted_terms_are_usable(accept in accept(), damage in prop::collection::vec((4..20usize, any::<u8>()), 1..4)) {
        let mut bytes = accept.encode();
        for (at, value) in damage {
            bytes[at] = value;
        }
        if let Ok(terms) = Accept::decode(&bytes) {
            let (depth, size) = (terms.geometry.queue_depth(), terms.geometry.chunk_size());
            prop_assert!(depth > 0 && terms.max_io_size() >= 4096);
            prop_assert_eq!(terms.max_io_size() + terms.max_header_size, size);
            prop_assert!(u64::from(depth) * u64::from(size) <= 1 << 28);
        }
    }

    #[test]
    fn attempts_are_ordered_across_the_wrap(attempt: u16, ahead in 1..0x8000u16) {
        let next = attempt.wrapping_add(ahead);
        prop_assert!(is_later(next, attempt) && !is_later(attempt, next) && !is_later(next, next));
    }

    #[test]
    fn an_extension_needs_both_ends(ours in features(), theirs in features()) {
        let names = ours.shared_with(theirs).names();
        prop_assert_eq!(names.contains("fence"), ours.fence && theirs.fence);
        prop_assert_eq!(names.contains("mailbox"), ours.mailbox && theirs.mailbox);
        prop_assert_eq!(names.contains("proof"), ours.proof && theirs.proof);
    }

    #[test]
    fn the_proof_counts_only_with_the_fence(request in request(), accept in accept(), bits: u8) {
        let block = [b'R', b's', b'X', b'1', bits];
        let (mut request, mut accept) = (request.encode(), accept.encode());
        request[45..50].copy_from_slice(&block);
        accept[20..25].copy_from_slice(&block);
        prop_assert_eq!(Request::decode(&request).unwrap().features.proof, bits & 9 == 9);
        prop_assert_eq!(Accept::decode(&accept).unwrap().features.proof, bits & 9 == 9);
    }

    #[test]
    fn a_nonce_changes_no_terms(accept in accept(), nonce: [u8; 24]) {
        let bytes = accept.encode_with(nonce);
        prop_assert_eq!(&bytes[32..], nonce);
        prop_assert_eq!(Accept::decode(&bytes), Ok(accept));
    }
}

#[test]
fn a_key_brings_the_proof_and_the_fence_even_with_the_extensions_off() {
    assert!(Features::all(false).with_proof(true).fence);
    let names = |on, key| Features::all(on).with_proof(key).names();
    assert_eq!(names(false, false), "none");
    assert_eq!(names(true, false), "fence mailbox");
    assert_eq!(names(false, true), "fence proof");
    assert_eq!(names(true, true), "fence mailbox proof");
}
