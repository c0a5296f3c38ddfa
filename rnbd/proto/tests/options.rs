// SPDX-License-Identifier: GPL-2.0

//! Lines for `map_device`, as people type them.

use proptest::prelude::*;
use rnbd_proto::{
    access::AccessMode,
    options::{MapOptions, Problem},
    outage::NoPathTimeout,
    text::{number, word_and_rest, BadNumber},
};

const CLEAN: &str = "dest_port=99 sessname=s path=ip:10.0.0.1 device_path=/dev/A \
    access_mode=ro nr_poll_queues=-1 no_path_timeout=forever heartbeat_timeout_ms=900 \
    takeover=no \
    retry_delay_ms=50 tos=0x60";

const SECRET: &str = "5ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e70000";

fn parse(line: &str) -> MapOptions<'_> {
    MapOptions::parse(line.as_bytes(), 4).unwrap()
}

fn refusal(extra: &str) -> (String, Problem) {
    let line = format!("sessname=s device_path=d {extra}");
    let bad = MapOptions::parse(line.as_bytes(), 4).unwrap_err();
    (String::from_utf8_lossy(bad.option).into(), bad.problem)
}

#[test]
fn every_option_is_read() {
    let options = parse(CLEAN);
    assert_eq!(options.session.as_bytes(), b"s");
    assert_eq!(options.device.as_bytes(), b"/dev/A");
    assert_eq!((options.port, options.poll_queues), (99, 4));
    assert_eq!(options.mode, AccessMode::ReadOnly);
    assert_eq!(options.no_path_timeout, NoPathTimeout::Forever);
    assert_eq!(options.heartbeat_timeout_ms, Some(900));
    assert!(!options.takeover);
    assert_eq!((options.retry_delay_ms, options.tos), (Some(50), Some(96)));
}

#[test]
fn the_defaults_are_those_of_c() {
    let options = parse("sessname=s device_path=d");
    assert_eq!((options.port, options.poll_queues), (1234, 0));
    assert_eq!(options.mode, AccessMode::ReadWrite);
    assert_eq!(options.no_path_timeout, NoPathTimeout::Seconds(600));
    assert!(options.takeover);
}

#[test]
fn a_port_applies_to_later_paths_or_else_to_all() {
    for (words, ports) in [
        ("path=a dest_port=5 path=b", [1234, 5]),
        ("dest_port=4 path=a dest_port=5 path=b", [4, 5]),
        ("path=a path=b dest_port=5", [5, 5]),
    ] {
        let line = format!("sessname=s device_path=d {words}");
        let found: Vec<_> = parse(&line).paths().map(|path| path.port).collect();
        assert_eq!(found, ports, "{words}");
    }
}

#[test]
fn a_refusal_names_its_option() {
    for (extra, option, problem) in [
        ("colour=red", "colour", Problem::Unknown),
        ("path=", "path", Problem::Empty),
        ("tos", "tos", Problem::Empty),
        ("sessname=t", "sessname", Problem::Conflict),
        (
            "dest_port=1 path=a dest_port=2",
            "dest_port",
            Problem::Conflict,
        ),
        (
            "dest_port=1 dest_port=2 path=a",
            "dest_port",
            Problem::Conflict,
        ),
        (&"path=a ".repeat(7), "path", Problem::TooMany),
        (&" ".repeat(4096), "", Problem::LineTooLong),
    ] {
        assert_eq!(refusal(extra), (option.into(), problem), "{extra}");
    }
    for extra in [
        "dest_port=65536",
        "tos=256",
        "nr_poll_queues=5",
        "nr_poll_queues=-2",
        "access_mode=r",
        "no_path_timeout=2147484",
        "no_path_timeout=-1",
        "takeover=1",
        "sessname=a.b",
        "device_path=a\0b",
        &format!("device_path={}", "x".repeat(255)),
    ] {
        let (option, problem) = refusal(extra);
        assert!(extra.starts_with(&option) && matches!(problem, Problem::Value(_)));
    }
    let bad = MapOptions::parse(b"sessname=s", 4).unwrap_err();
    assert_eq!(bad.to_string(), "option 'device_path' is missing");
}

#[test]
fn a_key_and_the_shared_mode_are_read() {
    let key = format!("rtrs-key-1:HV1:{SECRET}");
    let line = format!("sessname=s device_path=d access_mode=Shared key={key}\r\n");
    let options = parse(&line);
    assert_eq!(options.mode, AccessMode::Shared);
    assert_eq!(options.key.unwrap().host.as_bytes(), b"hv1");
    assert_eq!(options.key.unwrap().reveal(), key.as_bytes());
    assert!(!format!("{options:?}").contains("5ec2e7"));
    assert_eq!(parse(CLEAN).key, None);
}

#[test]
fn a_misplaced_key_is_refused_and_not_repeated() {
    let key = format!("rtrs-key-1:hv1:{SECRET}");
    for (extra, expected) in [
        (key.clone(), "a key must follow 'key='"),
        (key.to_uppercase(), "a key must follow 'key='"),
        (format!("Key={key}"), "a key must follow 'key='"),
        (format!("key:{key}"), "a key must follow 'key='"),
        (
            format!("path=ip:10.0.0.1key={key}"),
            "a key must follow 'key='",
        ),
        (format!("key= {key}"), "option 'key' has no value"),
        (format!("key={SECRET}"), "option 'key' must be"),
        (format!("key={key}0"), "option 'key' must be"),
        (
            format!("key={key} key=rtrs-key-1:hv2:{SECRET}"),
            "different values",
        ),
    ] {
        let line = format!("sessname=s device_path=d {extra}");
        let logged = MapOptions::parse(line.as_bytes(), 4)
            .unwrap_err()
            .to_string();
        assert!(logged.contains(expected), "{extra}: {logged}");
        assert!(!logged.to_lowercase().contains("5ec2e7"), "{logged}");
    }
}

#[test]
fn only_discover_needs_no_device() {
    let discover = |line: &'static str| MapOptions::parse_discover(line.as_bytes(), 4);
    assert_eq!(discover("sessname=s").unwrap().device.as_bytes(), b"");
    assert_eq!(discover(CLEAN), Ok(parse(CLEAN)));
    assert_eq!(discover("path=a").unwrap_err().problem, Problem::Missing);
}

#[test]
fn the_rest_of_a_line_keeps_its_inner_spaces() {
    for (line, word, rest) in [
        (" vm1 \t/dev/my  disk \r\n\0", "vm1", "/dev/my  disk"),
        ("vm1\n", "vm1", ""),
        ("\n", "", ""),
    ] {
        let expected = (word.as_bytes(), rest.as_bytes());
        assert_eq!(word_and_rest(line.as_bytes()), expected);
    }
}

proptest! {
    #[test]
    fn order_spacing_and_keyword_case_do_not_matter(
        words in Just(CLEAN.split(' ').collect::<Vec<_>>()).prop_shuffle(),
        gap in "[ \t]{1,3}",
        end in "(\r?\n)?",
    ) {
        let line = format!("{gap}{}{end}", words.join(&gap))
            .replace("=ro", "=Ro")
            .replace("forever", "FOREVER");
        prop_assert_eq!(parse(&line), parse(CLEAN));
    }

    #[test]
    fn a_refusal_is_one_printable_line(junk in prop::collection::vec(any::<u8>(), 0..200)) {
        let text = MapOptions::parse(&junk, 4).unwrap_err().to_string();
        prop_assert!(text.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
    }

    #[test]
    fn numbers_have_three_bases(n: u64) {
        for text in [format!("{n}"), format!("0{n:o}"), format!("0x{n:X}")] {
            prop_assert_eq!(number(text.as_bytes()), Ok(n));
        }
        let large = (u128::from(n) + (1 << 64)).to_string();
        prop_assert_eq!(number(large.as_bytes()), Err(BadNumber::Range));
    }
}
