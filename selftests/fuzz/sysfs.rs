// SPDX-License-Identifier: GPL-2.0

//! What an admin writes to sysfs, and the one line that the server reads from the kernel.

use crate::Parser;
use rnbd_proto::{
    access::AccessMode,
    allow::{Rule, Subject},
    catalog::{parse_addresses, parse_export},
    clients::{Clients, Who},
    digest::Digest,
    host::{Host, KeyText, KEY_MARK},
    options::{BadOption, MapOptions, MAX_PATHS},
    outage::NoPathTimeout,
    text,
};
use rtrs_proto::{
    address::{parse_path, Address},
    info,
    policy::Policy,
};

const CPUS: u32 = 4;
const KEY: &str =
    "rtrs-key-1:hv1.example.org:000102030405060708090a0b0c0d0e0f101112131415161718191A1B1C1D1E1F";

/// The parsers.
pub const PARSERS: &[Parser] = &[
    Parser {
        name: "map_device",
        check: map_device,
        sample: || {
            b"sessname=a path=IP:10.0.0.1,ip:10.0.0.2 dest_port=0x4d2 path=gid:fe80::1 \
              device_path=/vm1 access_mode=migration nr_poll_queues=-1 no_path_timeout=forever \
              heartbeat_timeout_ms=2000 retry_delay_ms=0100 tos=8\n"
                .into()
        },
    },
    Parser {
        name: "add_path",
        check: add_path,
        sample: || b"ip:fe80::1%eth0@gid:fe80::2\n".into(),
    },
    Parser {
        name: "mpath_policy",
        check: mpath_policy,
        sample: || b"round-robin\n".into(),
    },
    Parser {
        name: "allow",
        check: allow,
        sample: || b"ip:10.0.0.0/8 pool/vm1 rw\n".into(),
    },
    Parser {
        name: "revoke",
        check: revoke,
        sample: || b"gid:fe80::/64 *\n".into(),
    },
    Parser {
        name: "no_path_timeout",
        check: no_path_timeout,
        sample: || b"120\n".into(),
    },
    Parser {
        name: "resize",
        check: resize,
        sample: || b"0x200000\n".into(),
    },
    Parser {
        name: "boot_id",
        check: boot_id,
        sample: || b"00112233-4455-6677-8899-aabbccddeeff\n".into(),
    },
    Parser {
        name: "discover",
        check: discover,
        sample: || format!("sessname=a path=ip:10.0.0.2 key={KEY} access_mode=shared\n").into(),
    },
    Parser {
        name: "key",
        check: key,
        sample: || format!("{KEY}\n").into(),
    },
    Parser {
        name: "remove_host",
        check: remove_host,
        sample: || b"HV-1.example.org\n".into(),
    },
    Parser {
        name: "allow-host",
        check: allow,
        sample: || b"host:hv1 pool/vm1 shared\n".into(),
    },
    Parser {
        name: "export",
        check: export,
        sample: || b"pool/vm1 /dev/disk/by-label/my disk\n".into(),
    },
    Parser {
        name: "addresses",
        check: addresses,
        sample: || b"ip:10.0.0.2 ip:fd00::2 gid:fe80::2\n".into(),
    },
    Parser {
        name: "access_mode",
        check: access_mode,
        sample: || b"Shared\n".into(),
    },
];

fn has_key(text: &[u8]) -> bool {
    (String::from_utf8_lossy(text).to_ascii_lowercase()).contains(KEY_MARK)
}

fn check_refusal(bad: &BadOption<'_>) {
    let logged = bad.to_string();
    assert!(logged.len() < 400 && logged.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    assert!(!has_key(bad.option));
}

fn map_device(input: &[u8]) -> Option<()> {
    let options = MapOptions::parse(input, CPUS)
        .inspect_err(check_refusal)
        .ok()?;
    assert!(!options.device.as_bytes().is_empty());
    assert_eq!(MapOptions::parse_discover(input, CPUS), Ok(options));
    discover(input)
}

fn discover(input: &[u8]) -> Option<()> {
    let options = MapOptions::parse_discover(input, CPUS)
        .inspect_err(check_refusal)
        .ok()?;
    assert_eq!(info::check_name(options.session.as_bytes()), Ok(()));
    // These are logged, and shown in sysfs.
    assert!(!has_key(options.session.as_bytes()) && !has_key(options.device.as_bytes()));
    assert!(!options.paths().any(|path| has_key(path.text)));
    assert!(options.key.is_none_or(|it| key(it.reveal()).is_some()));
    assert!(options.poll_queues <= CPUS && options.tos.is_none_or(|tos| tos <= 255));
    assert!(options.paths().count() <= MAX_PATHS);
    for path in options.paths() {
        add_path(path.text)?;
    }
    Some(())
}

/// A session's `key`, and each word of `set_host`.
fn key(input: &[u8]) -> Option<()> {
    let word = text::only_word(input)?;
    let (key, mut secret) = (KeyText::parse(word).ok()?, [0; 32]);
    key.read_secret(&mut secret);
    let digits = secret.map(|byte| format!("{byte:02x}")).concat();
    let again = format!("rtrs-key-1:{}:{digits}", key.host);
    assert_eq!(word.to_ascii_lowercase(), again.as_bytes());
    Some(())
}

fn remove_host(input: &[u8]) -> Option<()> {
    let word = text::only_word(input)?;
    let host = Host::new(word)?;
    assert_eq!(host.to_string().as_bytes(), word.to_ascii_lowercase());
    assert_eq!(host.padded().last(), Some(&0));
    Some(())
}

fn export(input: &[u8]) -> Option<()> {
    let (name, path) = parse_export(input)?;
    assert_eq!(text::words(input).next(), Some(name.as_bytes()));
    assert!(path.as_bytes().starts_with(b"/"));
    // A rule can name it.
    let subject = Subject::parse(&[b"* ", name.as_bytes()].concat()).unwrap();
    assert!(subject.device.is_some() && subject.covers(&name));
    Some(())
}

fn addresses(input: &[u8]) -> Option<()> {
    for address in parse_addresses(input)?.into_iter().flatten() {
        let shown = address.to_string();
        assert!(!shown.contains(['/', '*']));
        assert_eq!(Clients::parse(shown.as_bytes()), Some(address));
    }
    Some(())
}

fn access_mode(input: &[u8]) -> Option<()> {
    let mode = AccessMode::parse(text::only_word(input)?)?;
    assert!(text::is_word(input, mode.keyword()));
    Some(())
}

fn add_path(input: &[u8]) -> Option<()> {
    let (source, destination) = parse_path(input).ok()?;
    for end in source.into_iter().chain([destination]) {
        assert!(end.interface.is_none() || matches!(end.address, Address::V6(_)));
        let shown = end.address.to_string();
        assert_eq!(Address::parse(shown.as_bytes()), Some(end.address));
    }
    Some(())
}

fn mpath_policy(input: &[u8]) -> Option<()> {
    let policy = Policy::parse(input)?;
    assert_eq!(Policy::parse(policy.names().0.as_bytes()), Some(policy));
    Some(())
}

fn check_subject(subject: &Subject) {
    let clients = subject.clients;
    let shown = clients.to_string();
    assert_eq!(Who::parse(shown.as_bytes()), Some(clients));
    assert!(clients.contains(&clients) && Who::ALL.contains(&clients));
    if let Some(device) = &subject.device {
        assert!(subject.covers(device) && !device.as_bytes().contains(&b'*'));
        assert!(!device.as_bytes().windows(2).any(|pair| pair == b".."));
    }
}

fn allow(input: &[u8]) -> Option<()> {
    let rule = Rule::parse(input).ok()?;
    check_subject(&rule.subject);
    // The list shows a name with escapes, which are not read back.
    let shown = rule.to_string();
    assert!(shown.contains('\\') || Rule::parse(shown.as_bytes()) == Ok(rule));
    Some(())
}

fn revoke(input: &[u8]) -> Option<()> {
    check_subject(&Subject::parse(input).ok()?);
    Some(())
}

fn no_path_timeout(input: &[u8]) -> Option<()> {
    let timeout = NoPathTimeout::parse(text::only_word(input)?)?;
    let shown = timeout.to_string();
    assert_eq!(NoPathTimeout::parse(shown.as_bytes()), Some(timeout));
    Some(())
}

fn resize(input: &[u8]) -> Option<()> {
    let word = text::only_word(input)?;
    let number = text::number(word).ok()?;
    let word = std::str::from_utf8(word).unwrap().to_ascii_lowercase();
    let word = word.trim_start_matches('+');
    let expected = match word.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None if word.starts_with('0') => u64::from_str_radix(word, 8),
        None => word.parse(),
    };
    assert_eq!(expected, Ok(number));
    Some(())
}

fn boot_id(input: &[u8]) -> Option<()> {
    let Digest(bytes) = Digest::parse(input)?;
    let digits = std::str::from_utf8(input).unwrap().trim().replace('-', "");
    let shown = format!("{:032x}", u128::from_be_bytes(bytes));
    assert_eq!(shown, digits.to_ascii_lowercase());
    Some(())
}
