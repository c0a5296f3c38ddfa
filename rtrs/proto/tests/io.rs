// SPDX-License-Identifier: GPL-2.0

//! Request headers and the small messages.

use proptest::{collection::vec, prelude::*};
use rtrs_proto::io::{Descriptor, Direction, Fence, Header, Layout, Message, NewKey, MAX_MESSAGE};

prop_compose! {
    /// A header and the length of its data.
    fn request()(write: bool, message_len in 0..=288u16, len in prop_oneof![Just(0), 1..1u32 << 20], address: u32, key: u32) -> (Header, u32) {
        let direction = if write { Direction::Write } else { Direction::Read };
        let buffer = (!write && len != 0).then_some(Descriptor { address: address.into(), key, len });
        (Header { direction, message_len, buffer }, len)
    }
}

proptest! {
    #[test]
    fn headers_round_trip((header, len) in request(), after: Vec<u8>) {
        let (bytes, used) = header.encode();
        let offset = len + u32::from(header.message_len);
        let layout = Layout { data_len: len, message_at: len };
        prop_assert_eq!(Header::decode(&[&bytes[..used], &after].concat(), offset), Ok((header, layout)));
        for cut in 0..used {
            prop_assert!(Header::decode(&bytes[..cut], offset).is_err());
        }
    }

    #[test]
    fn a_read_buffer_must_match_the_data((header, len) in request(), more in 1..100u32) {
        let offset = len + u32::from(header.message_len) + more;
        prop_assert_eq!(Header::decode(&header.encode().0, offset).is_err(), header.buffer.is_some());
    }

    #[test]
    fn data_and_message_always_lie_before_the_header(
        (kind, message_len, flags, count) in (0..5u16, 0..40u16, any::<u16>(), 0..3u16),
        len in 0..40u32,
        offset in 0..60u32,
    ) {
        let fields = [kind, message_len, flags, count].map(u16::to_le_bytes).concat();
        let bytes = [&fields[..], &Descriptor { address: 0, key: 0, len }.encode()].concat();
        if let Ok((header, layout)) = Header::decode(&bytes, offset) {
            prop_assert!(kind == 2 || kind == 3 && count < 2);
            prop_assert_eq!(layout.message_at + u32::from(header.message_len), offset);
            prop_assert!(layout.data_len <= layout.message_at);
        }
    }

    #[test]
    fn a_message_is_replaced_only_by_one_that_fits(first in vec(any::<u8>(), 0..=MAX_MESSAGE), second in vec(any::<u8>(), 270..300)) {
        let mut message = Message::default();
        message.set(&first).unwrap();
        let fits = second.len() <= MAX_MESSAGE;
        prop_assert_eq!(message.set(&second).is_ok(), fits);
        prop_assert_eq!(message.as_bytes(), if fits { second } else { first });
    }

    #[test]
    fn a_new_key_is_only_for_its_own_chunk(id: u16, key: u32, bit in 0..19u32) {
        let mut bytes = NewKey { id, key }.encode();
        prop_assert_eq!(NewKey::decode(&bytes, id.into()), Ok(NewKey { id, key }));
        prop_assert!(NewKey::decode(&bytes, u32::from(id) ^ (1u32 << bit)).is_err());
        prop_assert!(NewKey::decode(&bytes[..NewKey::LEN - 1], id.into()).is_err());
        bytes[0] ^= 1;
        prop_assert!(NewKey::decode(&bytes, id.into()).is_err());
    }

    #[test]
    fn a_fence_covers_the_past_of_one_path(path: [u8; 16], attempt: u16, distance in 1..0x8000u16) {
        let fence = Fence { path, attempt };
        prop_assert_eq!(Fence::decode(&fence.encode()), Ok(fence));
        prop_assert!(Fence::decode(&fence.encode()[1..]).is_err());
        prop_assert!(fence.covers(&path, attempt) && fence.covers(&path, attempt.wrapping_sub(distance)));
        prop_assert!(!fence.covers(&path, attempt.wrapping_add(distance)));
        prop_assert!(!fence.covers(&path.map(|byte| !byte), attempt));
    }
}
