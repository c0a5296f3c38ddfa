// SPDX-License-Identifier: GPL-2.0

//! The names of hosts, and their keys as text.

use proptest::prelude::*;
use rtrs_proto::{
    host::{BadKey, Host, KeyText},
    info::check_room,
};

fn host(name: &str) -> Option<Host> {
    Host::new(name.as_bytes())
}

#[test]
fn a_name_is_safe_in_a_path_a_rule_and_a_key() {
    for good in ["a", "0", "hv-1_b.example.org", &"x".repeat(63)] {
        assert_eq!(host(good).unwrap().to_string(), good);
    }
    let long = "x".repeat(64);
    for bad in [
        "", ".", "..", "-a", "_a", "a/b", "a:b", "a b", "a\n", "a\0", "*", "é", &long,
    ] {
        assert_eq!(host(bad), None, "{bad:?}");
    }
}

#[test]
fn a_sessions_name_ends_in_its_host() {
    for (name, own, expected) in [
        ("vm1", "vm1", None),
        ("vm1.hv1", "vm1", host("hv1")),
        ("vm1.hv1.example.org", "vm1", host("hv1.example.org")),
    ] {
        assert_eq!(
            Host::split_session(name.as_bytes()),
            (own.as_bytes(), expected)
        );
    }
}

#[test]
fn session_and_host_have_253_bytes_together() {
    let host = host("hv1").unwrap();
    assert!(check_room(&[b's'; 250], &host).is_ok());
    assert!(check_room(&[b's'; 251], &host).is_err());
}

#[test]
fn a_bad_key_is_refused_for_its_cause() {
    let secret = "ab".repeat(32);
    for (text, cause) in [
        (String::new(), BadKey::Form),
        (secret.clone(), BadKey::Form),
        (format!("rtrs-key-1:{secret}"), BadKey::Form),
        (format!("rtrs-key-1:hv1:{secret}:"), BadKey::Form),
        (format!("\u{feff}rtrs-key-1:hv1:{secret}"), BadKey::Form),
        (format!("rtrs-key-2:hv1:{secret}"), BadKey::Version),
        (format!("rtrs-key-10:hv1:{secret}"), BadKey::Version),
        (format!("rtrs-key-1::{secret}"), BadKey::Host),
        (format!("rtrs-key-1:hv/1:{secret}"), BadKey::Host),
        (format!("rtrs-key-1:hv1:{}", &secret[1..]), BadKey::Secret),
        (format!("rtrs-key-1:hv1:{}g", &secret[1..]), BadKey::Secret),
        (format!("rtrs-key-1:hv1:{secret}00"), BadKey::Secret),
    ] {
        assert_eq!(KeyText::parse(text.as_bytes()), Err(cause), "{text}");
    }
}

proptest! {
    #[test]
    fn a_key_reads_the_same_in_any_letter_case(name in "[a-z0-9][a-z0-9._-]{0,62}", secret: [u8; 32]) {
        let digits = secret.map(|byte| format!("{byte:02x}")).concat();
        let lower = format!("rtrs-key-1:{name}:{digits}");
        for text in [lower.to_uppercase(), lower] {
            let (key, mut read) = (KeyText::parse(text.as_bytes()).unwrap(), [0; 32]);
            key.read_secret(&mut read);
            prop_assert_eq!((key.host.as_bytes(), read), (name.as_bytes(), secret));
            prop_assert_eq!(format!("{key:?}"), format!("the key of {name}"));
        }
    }
}
