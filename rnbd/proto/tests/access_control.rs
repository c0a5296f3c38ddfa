// SPDX-License-Identifier: GPL-2.0

//! The search path and the allow-list.

use proptest::prelude::*;
use rnbd_proto::{
    access::AccessMode,
    allow::*,
    clients::{Client, Clients, Who},
    host::Host,
    name::Name,
    search_path::{BadPath, SearchPath, PATH_MAX},
};

fn resolve(root: &str, session: &str, device: &str) -> Result<String, BadPath> {
    SearchPath::new(root.as_bytes())
        .resolve(session.as_bytes(), device.as_bytes(), &mut [1; PATH_MAX])
        .map(|path| path.to_str().unwrap().into())
}

fn clients(text: &str) -> Clients {
    Clients::parse(text.as_bytes()).unwrap()
}

#[test]
fn paths_are_joined_as_by_c() {
    for (root, expected) in [
        ("/", "/dev/a"),
        ("/srv//\n", "/srv/dev/a"),
        ("/srv/%SESSNAME%", "/srv/s/dev/a"),
        ("/srv/x%SESSNAME%/dropped", "/srv/x/s/dev/a"),
    ] {
        assert_eq!(resolve(root, "s", "/dev//a").unwrap(), expected);
    }
    assert!(SearchPath::new(b"/%SESSNAME%/x").has_ignored_text());
    assert!(!SearchPath::new(b"/%SESSNAME%/").has_ignored_text());
}

#[test]
fn a_path_is_never_cut() {
    let root = |len: usize| format!("/{}", "r".repeat(len - 3));
    assert_eq!(resolve(&root(4095), "s", "d").unwrap().len(), 4095);
    assert_eq!(resolve(&root(4096), "s", "d"), Err(BadPath::TooLong));
}

#[test]
fn rules_read_back_as_they_can_be_written() {
    for (typed, shown) in [
        ("IP:10.0.0.0/8\t/dev/a  RW\r\n", "ip:10.0.0.0/8 /dev/a rw"),
        ("ip:FD00:0::1/128 * ro", "ip:fd00::1 * ro"),
        ("gid:fe80::/64 d ro", "gid:fe80::/64 d ro"),
        ("* d rw", "* d rw"),
        ("* d None", "* d none"),
        ("Host:HV1.Example d Shared", "host:hv1.example d shared"),
    ] {
        let rule = Rule::parse(typed.as_bytes()).unwrap();
        assert_eq!(rule.to_string(), shown);
        assert_eq!(Rule::parse(shown.as_bytes()), Ok(rule));
    }
    for (typed, error) in [
        ("* d", BadRule::Words),
        ("* d rw x", BadRule::Words),
        ("10.0.0.1 d rw", BadRule::Clients),
        ("ip:10.0.0.1/24 d rw", BadRule::Clients),
        ("ip:10.0.0.1/33 d rw", BadRule::Clients),
        ("gid:10.0.0.1 d rw", BadRule::Clients),
        ("host: d rw", BadRule::Clients),
        ("host:* d rw", BadRule::Clients),
        ("hv1 d rw", BadRule::Clients),
        ("* ../d rw", BadRule::Device),
        ("* tenant1/* rw", BadRule::Pattern),
        ("* d migration", BadRule::Right),
    ] {
        assert_eq!(Rule::parse(typed.as_bytes()), Err(error), "{typed}");
    }
}

#[test]
fn a_rule_covers_every_spelling_of_its_name() {
    let subject = Subject::parse(b"* /dev/a").unwrap();
    let covers = |name: &[u8]| subject.covers(&Name::new(name).unwrap());
    assert!(covers(b"dev//./a") && !covers(b"/dev/a1") && !covers(b"a"));
    assert_eq!(Subject::parse(b"* dev/a/"), Ok(subject));
}

#[test]
fn families_are_apart_except_for_mapped_addresses() {
    assert!(!clients("ip:::/0").contains(&clients("gid:fe80::1")));
    assert!(!clients("ip:::/0").contains(&clients("ip:10.0.0.1")));
    assert!(!clients("ip:0.0.0.0/0").contains(&Clients::ALL));
    assert_eq!(clients("ip:::ffff:10.0.0.1"), Clients::v4([10, 0, 0, 1]));
}

#[test]
fn none_cuts_its_subject_out_of_all_but_narrower_rules() {
    let right_under = |lines: &[&str], host: u8, device: &str| {
        let rules: Vec<_> = (lines
            .iter()
            .map(|line| Rule::parse(line.as_bytes()).unwrap()))
        .collect();
        let device = Name::new(device.as_bytes()).unwrap();
        right(&rules, &Clients::v4([10, 0, 0, host]).into(), &device)
    };
    let cut = [
        "* * rw",
        "ip:10.0.0.0/30 a none",
        "ip:10.0.0.1 a ro",
        "ip:10.0.0.2 * rw",
    ];
    let on_a = [0, 1, 2, 4].map(|host| right_under(&cut, host, "a"));
    assert_eq!(on_a, [Right::None, Right::Read, Right::None, Right::Write]);
    assert_eq!(right_under(&cut, 0, "b"), Right::Write);
    assert_eq!(right_under(&["* a rw", "* a none"], 0, "a"), Right::None);
    assert_eq!(right_under(&[], 0, "a"), Right::None);
}

/// The right on device `a` of the client at 10.0.0.`octet` that has proved `host`, if any.
fn right_of(lines: &[&str], octet: u8, host: Option<&str>) -> Right {
    let parse = |line: &&str| Rule::parse(line.as_bytes()).unwrap();
    let client = Client {
        address: Clients::v4([10, 0, 0, octet]),
        host: host.map(|name| Host::new(name.as_bytes()).unwrap()),
    };
    let rules: Vec<_> = lines.iter().map(parse).collect();
    right(&rules, &client, &Name::new(b"a").unwrap())
}

#[test]
fn a_rule_for_a_host_holds_at_every_address_and_for_nobody_else() {
    let rules = ["host:hv1 a shared", "ip:10.0.0.2 a ro"];
    for (octet, host, expected) in [
        (1, Some("hv1"), Right::Share),
        (2, Some("hv1"), Right::Share),
        (1, Some("hv10"), Right::None),
        (1, None, Right::None),
        (2, Some("hv2"), Right::Read),
        (2, None, Right::Read),
    ] {
        assert_eq!(right_of(&rules, octet, host), expected, "{octet} {host:?}");
    }
}

#[test]
fn none_cuts_across_hosts_and_addresses() {
    for (rules, expected) in [
        (["* * rw", "host:hv1 a none"], Right::None),
        (["ip:10.0.0.1 a rw", "host:hv1 * none"], Right::None),
        (["host:hv1 a rw", "ip:10.0.0.0/8 * none"], Right::None),
        (["host:hv1 a rw", "host:hv1 * none"], Right::Write),
        (["host:hv1 a rw", "* * none"], Right::Write),
        (["host:hv1 a rw", "host:hv2 a none"], Right::Write),
    ] {
        assert_eq!(right_of(&rules, 1, Some("hv1")), expected, "{rules:?}");
    }
}

#[test]
fn only_everybody_contains_a_host() {
    let who = |text: &str| Who::parse(text.as_bytes()).unwrap();
    let host = who("host:hv1");
    assert!(who("*").contains(&host) && who("host:HV1").contains(&host));
    assert!(!host.contains(&who("*")) && host.overlaps(&who("*")));
    assert!(!host.overlaps(&who("ip:0.0.0.0/0")) && !host.overlaps(&who("host:hv2")));
}

#[test]
fn sharing_takes_more_than_the_right_to_write() {
    use AccessMode::*;
    let allowed = |right| {
        [ReadOnly, ReadWrite, Migration, Shared].map(|mode| right >= Right::needed_for(mode))
    };
    assert_eq!(allowed(Right::Read), [true, false, false, false]);
    assert_eq!(allowed(Right::Write), [true, true, true, false]);
    assert_eq!(allowed(Right::Share), [true; 4]);
}

/// Grants on prefixes of 10.0.0.0/29, with the range of last octets that each stands for.
fn grants() -> impl Strategy<Value = Vec<(Rule, std::ops::Range<u8>)>> {
    let grant = (0..8u8, 0..4u8, "r[ow]").prop_map(|(host, bits, right)| {
        let first = host >> bits << bits;
        let line = format!("ip:10.0.0.{first}/{} d {right}", 32 - bits);
        (
            Rule::parse(line.as_bytes()).unwrap(),
            first..first + (1 << bits),
        )
    });
    prop::collection::vec(grant, 0..5)
}

proptest! {
    #[test]
    fn no_name_leads_out_of_its_directory(session in "[a./]{0,4}", device in "[a./]{0,8}") {
        if let Ok(path) = resolve("/srv/%SESSNAME%", &session, &device) {
            let parts: Vec<_> = path.split('/').filter(|part| *part != ".").collect();
            prop_assert_eq!(&parts[..3], ["", "srv", &session]);
            prop_assert!(!parts.contains(&".."));
        }
    }

    #[test]
    fn a_client_has_the_best_right_of_its_grants(grants in grants()) {
        for ((a, a_hosts), (b, b_hosts)) in grants.iter().zip(grants.iter().rev()) {
            let shared = a_hosts.clone().any(|host| b_hosts.contains(&host));
            prop_assert_eq!(a.subject.overlaps(&b.subject), shared);
        }
        let rules: Vec<_> = grants.iter().map(|entry| entry.0.clone()).collect();
        for host in 0..8 {
            let matching = grants.iter().filter(|entry| entry.1.contains(&host));
            let best = matching.map(|entry| entry.0.right).max().unwrap_or(Right::None);
            let (client, name) = (Clients::v4([10, 0, 0, host]), Name::new(b"d").unwrap());
            prop_assert_eq!(right(&rules, &client.into(), &name), best);
        }
    }
}
