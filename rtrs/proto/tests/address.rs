// SPDX-License-Identifier: GPL-2.0

//! Addresses and paths as text.

use proptest::prelude::*;
use rtrs_proto::address::{parse_path, Address, AddressError, End};

fn address() -> impl Strategy<Value = Address> {
    // Runs of zeros and 0xff reach the compressed and the IPv4-mapped notations.
    let octet = || prop_oneof![4 => Just(0), 1 => Just(0xff), 1 => any::<u8>()];
    let octets = || prop::collection::vec(octet(), 16).prop_map(|all| all.try_into().unwrap());
    prop_oneof![
        any::<[u8; 4]>().prop_map(Address::V4),
        octets().prop_map(Address::V6),
        octets().prop_map(Address::Gid),
    ]
}

fn plain(address: Address) -> End<'static> {
    End {
        address,
        interface: None,
    }
}

#[test]
fn output_is_that_of_the_c_modules() {
    for (input, output) in [
        ("IP:10.0.0.1", "ip:10.0.0.1"),
        ("ip:FD00:0:0:0:0:0:0:1", "ip:fd00::1"),
        ("gid:fe80::2", "gid:fe80:0000:0000:0000:0000:0000:0000:0002"),
    ] {
        assert_eq!(
            Address::parse(input.as_bytes()).unwrap().to_string(),
            output
        );
    }
}

#[test]
fn only_ipv6_takes_an_interface() {
    let (_, end) = parse_path(b"ip:fe80::1%eth0\n").unwrap();
    assert_eq!(end.interface, Some("eth0"));
    assert_eq!(Address::parse(b"ip:fe80::1%eth0"), None);
    for text in ["ip:10.0.0.1%eth0", "gid:fe80::1%eth0", "ip:fe80::1%"] {
        assert_eq!(
            parse_path(text.as_bytes()),
            Err(AddressError::Malformed),
            "{text}"
        );
    }
}

#[test]
fn only_the_destination_can_have_an_unknown_family() {
    use AddressError::{Malformed, UnknownFamily};
    for (text, error) in [
        ("10.0.0.1", UnknownFamily),
        ("ip:10.0.0.1@tcp:10.0.0.2", UnknownFamily),
        ("10.0.0.1@ip:10.0.0.2", Malformed),
        ("ip:10.0.0.256", Malformed),
        ("gid:10.0.0.1", Malformed),
        ("ip:10.0.0.1,ip:10.0.0.2,ip:10.0.0.3", Malformed),
    ] {
        assert_eq!(parse_path(text.as_bytes()), Err(error), "{text}");
    }
}

proptest! {
    #[test]
    fn what_is_printed_parses(source in address(), target in address(), separator in "[,@]") {
        let alone = target.to_string();
        prop_assert_eq!(parse_path(alone.as_bytes()), Ok((None, plain(target))));
        let both = format!("{source}{separator}{target}\n");
        prop_assert_eq!(parse_path(both.as_bytes()), Ok((Some(plain(source)), plain(target))));
    }

    #[test]
    fn what_parses_prints_as_the_same_address(text in "(ip:|gid:)?[0-9a-f:.%@,é]{0,8}(::1)?") {
        if let Ok((_, end)) = parse_path(text.as_bytes()) {
            prop_assert_eq!(Address::parse(end.address.to_string().as_bytes()), Some(end.address));
        }
    }
}
