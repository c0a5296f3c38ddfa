// SPDX-License-Identifier: GPL-2.0

//! Claims, verdicts and what they sign, against the manual's test vector.

use hmac::{Hmac, Mac as _};
use rtrs_proto::{
    address::Address,
    connect::{self, Accept, Features, Request},
    host::Host,
    imm::Geometry,
    proof::{Claim, Exchange, Mac, Role, Verdict},
    Violation,
};
use sha2::Sha256;

const MANUAL: &str = include_str!("../../../Documentation/reference/rtrs-extensions.md");
const ENDS: [Address; 2] = [Address::V4([10, 0, 0, 1]), Address::V4([10, 0, 0, 2])];

/// The value that the test vector gives for `name`.
fn vector<const N: usize>(name: &str) -> [u8; N] {
    let (_, section) = MANUAL.split_once("### Test vector").unwrap();
    let (_, rest) = section.split_once(&format!("\n{name} ")).unwrap();
    let digits: String = (rest.lines().enumerate())
        .take_while(|(n, line)| *n == 0 || line.starts_with(' '))
        .map(|(_, line)| line.trim())
        .collect();
    assert_eq!(digits.len(), 2 * N, "{name}");
    std::array::from_fn(|n| u8::from_str_radix(&digits[2 * n..][..2], 16).unwrap())
}

fn sign(message: &[u8]) -> Mac {
    let hmac = Hmac::<Sha256>::new_from_slice(&vector::<32>("secret")).unwrap();
    hmac.chain_update(message).finalize().into_bytes().into()
}

fn exchange() -> Exchange {
    let features = Features::all(true).with_proof(true);
    let request = Request {
        cid: 1,
        connections: 3,
        attempt: 1,
        path: [0x11; 16],
        session: [0x22; 16],
        may_create: true,
        features,
    };
    let accept = Accept {
        geometry: Geometry::new(512, 128 << 10).unwrap(),
        max_header_size: 4096,
        new_keys: true,
        features,
    };
    Exchange {
        request: request.encode(),
        accept: accept.encode_with(std::array::from_fn(|n| 0x40 + n as u8)),
    }
}

#[test]
fn the_manuals_test_vector_holds() {
    let (exchange, host, nonce) = (exchange(), Host::new(b"hv1").unwrap(), vector("nonce"));
    assert_eq!(exchange.request, vector("request"));
    assert_eq!(exchange.accept, vector("accept"));
    let statement = |role| exchange.statement(role, &host, ENDS, &nonce);
    assert_eq!(statement(Role::Client), vector("statement"));

    let macs = [sign(&statement(Role::Client)); 2];
    let claim = Claim { host, nonce, macs };
    assert_eq!(claim.encode(), vector("claim"));
    assert_eq!(Claim::decode(&vector::<168>("claim")), Ok(claim));

    let verdict = Verdict::Proved(sign(&statement(Role::Server)));
    assert_eq!(verdict.encode(), vector("verdict"));
    assert_eq!(Verdict::decode(&vector::<40>("verdict")), Ok(verdict));
    assert_eq!(sign(b"RTRS-FINGERPRINT-1")[..8], vector::<8>("fingerprint"));
}

#[test]
fn an_address_is_signed_with_its_family() {
    let (host, octets) = (Host::new(b"hv1").unwrap(), [7; 16]);
    let ends = [Address::V6(octets), Address::Gid(octets)];
    let statement = exchange().statement(Role::Client, &host, ends, &[0; 32]);
    assert_eq!(
        statement[189..223],
        [&[2][..], &octets, &[3], &octets].concat()
    );
}

#[test]
fn the_connection_managers_padding_is_not_signed() {
    let request = exchange().request;
    assert_eq!(connect::unpadded(&[request, [9; 56]].concat()), Ok(request));
    assert!(connect::unpadded(&request[..55]).is_err());
}

#[test]
fn short_and_reflected_messages_are_refused() {
    let (claim, verdict) = (vector::<168>("claim"), vector::<40>("verdict"));
    assert!((0..168).all(|len| Claim::decode(&claim[..len]) == Err(Violation("short proof"))));
    assert!((0..40).all(|len| Verdict::decode(&verdict[..len]) == Err(Violation("short proof"))));
    let early = Violation("message before the proof");
    assert_eq!(Verdict::decode(&claim), Err(early));
    assert_eq!(Claim::decode(&verdict.repeat(5)), Err(early));
}

#[test]
fn a_claim_has_one_spelling_of_its_host() {
    for name in [
        &b"\0\0\0"[..],
        b"HV1",
        b"hv1\0x",
        b"hv/",
        b".v1",
        &[b'a'; 64],
    ] {
        let mut bytes = vector::<168>("claim");
        bytes[8..][..name.len()].copy_from_slice(name);
        assert_eq!(Claim::decode(&bytes), Err(Violation("bad name of a host")));
    }
}

#[test]
fn a_refusal_has_no_proof() {
    let mut bytes = Verdict::Refused(129).encode();
    assert_eq!(
        (&bytes[..4], &bytes[4..]),
        (&[1, 1, 129, 0][..], &[0; 36][..])
    );
    bytes[8..].copy_from_slice(&vector::<40>("verdict")[8..]);
    assert_eq!(Verdict::decode(&bytes), Ok(Verdict::Refused(129)));
}
