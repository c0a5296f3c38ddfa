// SPDX-License-Identifier: GPL-2.0

//! Immediate data.

use proptest::prelude::*;
use rtrs_proto::{
    imm::{Geometry, Imm},
    mailbox::Notice,
};

fn imm() -> impl Strategy<Value = Imm> {
    let payload = || 0..1u32 << 28;
    prop_oneof![
        payload().prop_map(Imm::Request),
        (0..1u32 << 19, 0..512u16).prop_map(|(id, errno)| Imm::Reply { id, errno }),
        (any::<bool>(), 0..=4096u16, 0..=4096u16).prop_map(|(wrapped, len, freed)| Imm::Mail(
            Notice {
                wrapped,
                len,
                freed
            }
        )),
        (any::<u16>(), any::<bool>(), 0..2048u16).prop_map(|(id, wrapped, freed)| {
            Imm::LoneReply(
                id,
                Notice {
                    wrapped,
                    len: 0,
                    freed,
                },
            )
        }),
        payload().prop_map(Imm::Grow),
        payload().prop_map(Imm::Grant),
        prop::sample::select(vec![
            Imm::Heartbeat,
            Imm::HeartbeatAck,
            Imm::News,
            Imm::Fence,
            Imm::Fenced
        ]),
    ]
}

#[test]
fn id_and_offset_share_28_bits() {
    for (depth, largest) in [
        (1, 1 << 28),
        (2, 1 << 27),
        (3, 1 << 26),
        (512, 1 << 19),
        (513, 1 << 18),
        (65535, 1 << 12),
    ] {
        assert!(Geometry::new(depth, largest).is_ok(), "{depth}");
        assert!(Geometry::new(depth, largest + 1).is_err(), "{depth}");
    }
    for (depth, size) in [(0, 4096), (65536, 1), (65537, 1), (1, 0)] {
        assert!(Geometry::new(depth, size).is_err(), "{depth} {size}");
    }
}

proptest! {
    #[test]
    fn round_trip(imm in imm()) {
        prop_assert_eq!(Imm::decode(imm.encode()), Ok(imm));
    }

    #[test]
    fn only_known_types_decode(value: u32) {
        prop_assert_eq!(Imm::decode(value).is_ok(), matches!(value >> 28, 0..=2 | 7..=15));
    }

    #[test]
    fn both_types_of_reply_mean_the_same(payload in 0..1u32 << 28) {
        prop_assert_eq!(Imm::decode(2 << 28 | payload), Imm::decode(1 << 28 | payload));
    }

    #[test]
    fn a_large_errno_becomes_eio(id in 0..65535u32, errno in prop_oneof![Just(512), 512..=u16::MAX]) {
        prop_assert_eq!(Imm::decode(Imm::Reply { id, errno }.encode()), Ok(Imm::Reply { id, errno: 5 }));
    }

    #[test]
    fn a_request_is_found_where_it_was_put(depth in 1..=2048u16, size in 1..=1u32 << 17, id: u16, offset: u32) {
        let geometry = Geometry::new(depth.into(), size).unwrap();
        let (id, offset) = (id % depth, offset % size);
        prop_assert_eq!(geometry.locate(geometry.announce(id, offset).encode()), Ok((id, offset)));
        prop_assert!(geometry.locate(geometry.announce(depth, 0).encode()).is_err() || depth.is_power_of_two());
    }

    #[test]
    fn no_request_is_found_outside_the_chunks(depth in 1..=2048u16, size in 1..=1u32 << 17, place in 0..1u32 << 28) {
        if let Ok((id, offset)) = Geometry::new(depth.into(), size).unwrap().locate(place) {
            prop_assert!(id < depth && offset < size);
        }
    }
}
