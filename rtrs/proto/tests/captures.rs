// SPDX-License-Identifier: GPL-2.0

//! Messages captured from the C modules; `selftests/captures/README.md` says how.

use rtrs_proto::{
    connect::{self, Accept, Features},
    imm::{Geometry, Imm},
    info,
    io::{Descriptor, Direction, Header, NewKey},
};
use std::fs;

/// The directory of each capture, and whether `always_invalidate` was on.
const MODES: [(&str, bool); 2] = [("y", true), ("n", false)];
const DEPTH: u16 = 8;
const CHUNK: u32 = 128 << 10;

fn captured(mode: &str, name: &str) -> Vec<u8> {
    let root = env!("CARGO_MANIFEST_DIR");
    let path = format!("{root}/../../selftests/captures/{mode}/{name}.hex");
    let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let bytes = lines.flat_map(str::split_whitespace);
    bytes
        .map(|byte| u8::from_str_radix(byte, 16).unwrap())
        .collect()
}

fn immediate(mode: &str, name: &str) -> u32 {
    u32::from_be_bytes(captured(mode, &format!("{name}.imm")).try_into().unwrap())
}

fn terms(new_keys: bool) -> Accept {
    Accept {
        geometry: Geometry::new(DEPTH.into(), CHUNK).unwrap(),
        max_header_size: 4096,
        new_keys,
        features: Features::all(false),
    }
}

#[test]
fn connect_requests() {
    for (mode, _) in MODES {
        let first = connect::Request::decode(&captured(mode, "connect-request-0")).unwrap();
        assert_ne!(first.path, first.session);
        for cid in 0..3 {
            let bytes = captured(mode, &format!("connect-request-{cid}"));
            let request = connect::Request {
                cid,
                connections: 3,
                attempt: 1,
                may_create: true,
                features: Features::all(false),
                ..first
            };
            assert_eq!(connect::Request::decode(&bytes), Ok(request));
            assert_eq!(request.encode()[..], bytes);
        }
    }
}

#[test]
fn accept_and_reject() {
    const ENXIO: u16 = 6;
    for (mode, new_keys) in MODES {
        let accept = captured(mode, "connect-accept");
        assert_eq!(Accept::decode(&accept), Ok(terms(new_keys)));
        assert_eq!(terms(new_keys).encode()[..], accept);
        let reject = captured(mode, "connect-reject");
        assert_eq!(connect::decode_reject(&reject), Ok(ENXIO));
        assert_eq!(connect::encode_reject(ENXIO)[..], reject);
    }
}

#[test]
fn handshake() {
    for (mode, new_keys) in MODES {
        let request = captured(mode, "info-request");
        assert_eq!(info::Request::decode(&request, 0).unwrap().name, b"lab");
        assert_eq!(info::Request::encode(b"lab").unwrap()[..], request);

        let reply = captured(mode, "info-reply");
        let chunks: Vec<_> = info::Reply::decode(&reply, &terms(new_keys), 0)
            .unwrap()
            .chunks()
            .collect();
        assert_eq!(chunks.len(), DEPTH.into());
        // With new keys each chunk has a region of its own; without, all share one.
        let (regions, len) = match new_keys {
            true => (DEPTH, CHUNK),
            false => (1, CHUNK * u32::from(DEPTH)),
        };
        let mut ours = info::Reply::encode(regions).to_vec();
        for chunk in &chunks[..regions.into()] {
            ours.extend(Descriptor { len, ..*chunk }.encode());
        }
        assert_eq!(ours, reply);
    }
}

#[test]
fn heartbeats() {
    for (mode, _) in MODES {
        for (name, imm) in [
            ("heartbeat", Imm::Heartbeat),
            ("heartbeat-answer", Imm::HeartbeatAck),
        ] {
            assert_eq!(Imm::decode(immediate(mode, name)), Ok(imm));
            assert_eq!(imm.encode(), immediate(mode, name));
        }
    }
}

#[test]
fn requests_and_replies() {
    use Direction::{Read, Write};
    for (mode, new_keys) in MODES {
        for (name, direction, data_len) in [
            ("session-info", Read, 36),
            ("open", Read, 56),
            ("close", Write, 0),
            ("write", Write, 512),
            ("write-fua", Write, 512),
            ("read", Read, 512),
            ("flush", Read, 0),
            ("discard", Write, 0),
            ("write-zeroes", Write, 0),
        ] {
            println!("{mode}/{name}");
            let geometry = terms(new_keys).geometry;
            let place = immediate(mode, &format!("{name}.request"));
            assert_eq!(Imm::decode(place), Ok(Imm::Request(place)));
            let (id, offset) = geometry.locate(place).unwrap();
            assert_eq!(geometry.announce(id, offset).encode(), place);

            // A read leaves the data's part of the chunk alone.
            let skipped = if direction == Read { data_len } else { 0 };
            let chunk = [
                vec![0; skipped as usize],
                captured(mode, &format!("{name}.request")),
            ]
            .concat();
            let (front, raw) = chunk.split_at(offset as usize);
            let (header, layout) = Header::decode(raw, offset).unwrap();
            assert_eq!((header.direction, layout.data_len), (direction, data_len));
            assert_eq!(
                front[layout.message_at as usize..],
                captured(mode, &format!("{name}.message"))
            );

            // C asks the server to invalidate its buffer's key, and we never do.
            let invalidates = header.buffer.is_some();
            let (mut ours, len) = header.encode();
            ours[4] |= u8::from(invalidates);
            assert_eq!(&ours[..len], raw);

            let answer = immediate(mode, &format!("{name}.reply"));
            let reply = Imm::Reply {
                id: id.into(),
                errno: 0,
            };
            assert_eq!(Imm::decode(answer), Ok(reply));
            assert_eq!(reply.encode() + (u32::from(invalidates) << 28), answer);
            if new_keys {
                let body = captured(mode, &format!("{name}.reply"));
                assert_eq!(NewKey::decode(&body, id.into()).unwrap().encode()[..], body);
            }
        }
    }
}
