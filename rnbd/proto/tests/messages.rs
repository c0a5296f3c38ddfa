// SPDX-License-Identifier: GPL-2.0

//! The codecs, on their own output and on what a hostile peer could send.

use proptest::prelude::*;
use rnbd_proto::{
    access::AccessMode,
    attach::{Attach, AttachReply, Bar, Intent},
    digest::Digest,
    identity::Marks,
    io::{flag, Io, Operation},
    message::*,
    name::Name,
    wire::*,
};

fn operation() -> impl Strategy<Value = Operation> {
    use Operation::*;
    prop::sample::select(vec![Read, Write, Flush, Discard, SecureErase, WriteZeroes])
}

prop_compose! {
    fn io()(
        operation in operation(),
        flags in 0..16u32,
        bytes in prop_oneof![Just(0), Just(4096), any::<u32>()],
        (device, sector, priority) in any::<(u32, u64, u16)>(),
    ) -> Io {
        Io { device, operation, flags: flags << 8, sector, bytes, priority }
    }
}

prop_compose! {
    fn open_reply()(
        (device, sectors, limits, small, switches) in
            any::<(u32, u64, [u32; 5], [u16; 2], [bool; 3])>(),
        shift in 9..16u32,
    ) -> OpenReply {
        OpenReply {
            device,
            sectors,
            max_hw_sectors: limits[0],
            max_write_zeroes_sectors: limits[1],
            max_discard_sectors: limits[2],
            discard_granularity: limits[3],
            discard_alignment: limits[4],
            physical_block_size: small[0],
            logical_block_size: 1u16 << shift,
            max_segments: small[1],
            secure_erase: switches[0],
            write_cache: switches[1],
            fua: switches[2],
        }
    }
}

proptest! {
    #[test]
    fn io_round_trips_and_survives_a_missing_tail(io in io(), len in 0..=32usize) {
        let expected = match len {
            ..24 => Err(Malformed::Short),
            24..26 => Ok(Io { priority: 0, ..io }),
            _ => Ok(io),
        };
        prop_assert_eq!(Io::decode(&io.encode()[..len]), expected);
    }

    #[test]
    fn accepted_io_matches_its_transfer(
        io in io(),
        write: bool,
        data_len in prop_oneof![Just(0usize), Just(512), Just(4096)],
    ) {
        if io.check(write, data_len).is_ok() {
            let reads = matches!(io.operation, Operation::Read | Operation::Flush);
            prop_assert_eq!(write, !reads);
            let has_data = matches!(io.operation, Operation::Read | Operation::Write);
            prop_assert_eq!(data_len, if has_data { io.bytes as usize } else { 0 });
            let flushes = io.operation == Operation::Flush || io.flags & flag::PREFLUSH != 0;
            prop_assert!(io.bytes > 0 || flushes);
            if io.flags & (flag::FUA | flag::PREFLUSH) != 0 {
                prop_assert!(matches!(io.operation, Operation::Write | Operation::Flush));
            }
        }
    }

    #[test]
    fn open_ignores_what_c_leaves_uninitialised(
        name in prop::collection::vec(1..=255u8, 0..=254),
        mode in 0..3u8,
        junk: u8,
    ) {
        let open = Open {
            mode: AccessMode::from_wire(mode).unwrap(),
            name: Name::new(&name).unwrap(),
        };
        let mut bytes = open.encode();
        bytes[2..4].fill(junk);
        bytes[5] = junk;
        bytes[7 + name.len()..].fill(junk);
        prop_assert_eq!(Open::decode(&bytes), Ok(open));
    }

    #[test]
    fn replies_round_trip(reply in open_reply(), version: u8, extended: bool) {
        prop_assert_eq!(OpenReply::decode(&reply.encode()), Ok(reply));
        let info = SessionInfoReply { version, extended };
        prop_assert_eq!(SessionInfoReply::decode(&info.encode()), Ok(info));
    }

    #[test]
    fn the_extension_round_trips(
        open in open_reply(),
        (boot, instance, identity) in any::<([u8; 16], [u8; 16], Option<u8>)>(),
        (failed_flushes, keeps_record, shared) in any::<(u32, bool, bool)>(),
        bar in prop::option::of(prop::sample::select(
            vec![Bar::AnotherWriter, Bar::LocalWriter, Bar::NoRecord],
        )),
        intent in prop::sample::select(
            vec![Intent::Map, Intent::MapIfFree, Intent::Force, Intent::Resume, Intent::Adopt],
        ),
    ) {
        let identity = identity.map(|byte| Digest([byte | 1; 16]));
        let (boot, instance) = (Digest(boot), Digest(instance));
        let marks = Marks { boot, instance, identity, failed_flushes };
        let reply = AttachReply { open, marks, keeps_record, shared, bar };
        prop_assert_eq!(AttachReply::decode(&reply.encode()), Ok(reply));

        let (mode, name) = (AccessMode::Migration, Name::new(b"vm1").unwrap());
        let attach = Attach { open: Open { mode, name }, intent };
        let mut bytes = attach.encode();
        prop_assert_eq!(Open::decode(&bytes), Err(Malformed::Kind));
        prop_assert_eq!(Attach::decode(&bytes), Ok(attach));
        bytes[5] = 5;
        prop_assert_eq!(Attach::decode(&bytes), Err(Malformed::Intent));
    }

    #[test]
    fn a_message_decodes_only_as_its_own_kind(
        kind in 0..8u8,
        rest in prop::collection::vec(any::<u8>(), 0..300),
    ) {
        let bytes = [&[kind, 0][..], &rest].concat();
        let accepted = [
            (0, SessionInfo::decode(&bytes).is_ok()),
            (1, SessionInfoReply::decode(&bytes).is_ok()),
            (2, Open::decode(&bytes).is_ok()),
            (3, OpenReply::decode(&bytes).is_ok()),
            (5, Close::decode(&bytes).is_ok()),
        ];
        prop_assert!(accepted.iter().all(|&(own, ok)| !ok || own == kind));
    }
}

#[test]
fn an_open_needs_a_terminator_and_a_known_mode() {
    let name = Name::new(&[b'a'; 254]).unwrap();
    let mode = AccessMode::ReadWrite;
    let good = Open { mode, name }.encode();
    for (offset, value, error) in [(260, b'a', Malformed::Name), (4, 3, Malformed::Mode)] {
        let mut bytes = good;
        bytes[offset] = value;
        assert_eq!(Open::decode(&bytes), Err(error));
    }
    assert_eq!(Open::decode(&good[..263]), Err(Malformed::Short));
}

#[test]
fn an_impossible_block_size_still_tells_the_id() {
    for logical_block_size in [0, 256, 513] {
        let reply = OpenReply {
            device: 7,
            logical_block_size,
            ..OpenReply::default()
        };
        assert_eq!(
            OpenReply::decode(&reply.encode()),
            Err(Malformed::BlockSize)
        );
        assert_eq!(OpenReply::device_of(&reply.encode()), Some(7));
    }
}

#[test]
fn an_unknown_operation_is_not_a_read() {
    let mut bytes = [0; 32];
    (bytes[0], bytes[16]) = (4, 6);
    assert_eq!(Io::decode(&bytes), Err(Malformed::Operation));
}

#[test]
fn writers_exclude_each_other_by_mode() {
    use AccessMode::*;
    for (writers, expected) in [
        (&[][..], [true, true, true, true]),
        (&[ReadWrite], [true, false, true, false]),
        (&[Migration], [true, false, true, false]),
        (&[ReadWrite, Migration], [true, false, false, false]),
        (&[Shared], [true, false, false, true]),
        (&[Shared; 3], [true, false, false, true]),
    ] {
        let modes = [ReadOnly, ReadWrite, Migration, Shared];
        let admitted = modes.map(|mode| mode.admits(writers.iter().copied()));
        assert_eq!(admitted, expected, "{writers:?}");
    }
    assert!(ReadWrite.goes_with(Migration) && Shared.goes_with(Shared));
    assert!(!ReadWrite.goes_with(ReadWrite) && !Migration.goes_with(Shared));
}

#[test]
fn only_this_version_of_the_extension_counts() {
    let (version, extended) = (VERSION, true);
    let mut bytes = SessionInfoReply { version, extended }.encode();
    assert_eq!(&bytes[12..20], b"RNBD-ID3");
    bytes[19] = b'2';
    assert!(!SessionInfoReply::decode(&bytes).unwrap().extended);
}

#[test]
fn only_an_attach_may_ask_to_share() {
    let (mode, name) = (AccessMode::Shared, Name::new(b"vm1").unwrap());
    let (open, intent) = (Open { mode, name }, Intent::Map);
    assert_eq!(Open::decode(&open.encode()), Err(Malformed::Mode));
    let attach = Attach { open, intent };
    assert_eq!(attach.encode()[4], 3);
    assert_eq!(Attach::decode(&attach.encode()), Ok(attach));
}

#[test]
fn a_check_is_answered_with_a_standing_and_a_size() {
    let (device, consents) = (7, true);
    let check = Check { device, consents };
    assert_eq!(check.encode(), [3, 1, 0, 0, 7, 0, 0, 0, 1, 0, 0, 0]);
    let bytes = |code| [3, 1, 0, 0, code, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0];
    let reply = |standing| CheckReply {
        sectors: (2 << 32) + 1,
        standing,
    };
    for (code, standing) in (0..).zip([Standing::Alone, Standing::Shared, Standing::ReadOnly]) {
        assert_eq!(reply(standing).encode(), bytes(code));
        assert_eq!(CheckReply::decode(&bytes(code)), Ok(reply(standing)));
    }
    assert_eq!(CheckReply::decode(&bytes(3)), Ok(reply(Standing::Shared)));
    assert_eq!(CheckReply::decode(&bytes(0)[..15]), Err(Malformed::Short));
}

#[test]
fn set_mode_takes_only_modes_that_write() {
    use AccessMode::*;
    let bytes = |code| [4, 1, 0, 0, 7, 0, 0, 0, code, 0, 0, 0];
    for (code, mode) in (1..).zip([ReadWrite, Migration, Shared]) {
        let call = SetMode { device: 7, mode };
        assert_eq!(call.encode(), bytes(code));
        assert_eq!(SetMode::decode(&bytes(code)), Ok(call));
    }
    for code in [0, 4] {
        assert_eq!(SetMode::decode(&bytes(code)), Err(Malformed::Mode));
    }
    assert_eq!(SetMode::decode(&bytes(1)[..11]), Err(Malformed::Short));
    assert_eq!(Check::decode(&bytes(1)), Err(Malformed::Kind));
}
