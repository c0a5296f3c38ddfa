// SPDX-License-Identifier: GPL-2.0

//! Values that both the command line and the configuration file take.

use std::{fmt, str::FromStr};

use clap::ValueEnum;
use rnbd_proto::{name::MAX_LEN, outage::NoPathTimeout};
use rtrs_proto::{heartbeat::TIMEOUTS, path::RETRY_DELAYS};
use serde::{de, Deserialize, Deserializer};

use crate::{
    error::{bail, Error, Result},
    name::Name,
};

pub use rnbd_proto::{host::Host as HostName, options::DEFAULT_PORT};

/// Begins the names of the sessions that commands such as `doctor` open for a moment.
pub const PROBE_PREFIX: &str = "rnbdctl-probe-";

/// A name that cannot be taken for more than one word of a line to the kernel.
fn word(what: &str, text: &str) -> Result<Name> {
    let name = Name::unescape(text);
    let bytes = name.as_bytes();
    if bytes.is_empty() || bytes.len() > MAX_LEN {
        bail!("a {what} name has 1 to {MAX_LEN} bytes");
    }
    if bytes
        .iter()
        .any(|byte| *byte == b' ' || byte.is_ascii_control())
    {
        bail!("the {what} name '{name}' has white space or a control character");
    }
    Ok(name)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct SessionName(pub Name);

impl FromStr for SessionName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = word("session", text)?;
        if name.as_bytes().iter().any(|byte| b"/.".contains(byte)) {
            bail!("the session name '{name}' has a '/' or a '.'");
        }
        Ok(Self(name))
    }
}

impl TryFrom<String> for SessionName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// A device's name on the server.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct DeviceName(pub Name);

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = word("device", text)?;
        if name.as_bytes().windows(2).any(|pair| pair == b"..") {
            bail!("the device name '{name}' has '..'");
        }
        Ok(Self(name))
    }
}

impl TryFrom<String> for DeviceName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// Takes a host's name, also as a rule has it.
pub fn host_name(text: &str) -> Result<HostName> {
    let text = text.to_ascii_lowercase();
    match HostName::new(text.strip_prefix("host:").unwrap_or(&text).as_bytes()) {
        Some(name) => Ok(name),
        None => bail!("a host's name has {}", HostName::FORM),
    }
}

/// Splits a server's name for a session into the client's name for it and its host.
pub fn split_session(session: &Name) -> (Name, Option<HostName>) {
    match HostName::split_session(session.as_bytes()) {
        (own, Some(host)) => (Name::new(own), Some(host)),
        (_, None) => (session.clone(), None),
    }
}

/// The parts of a device's name that decide which device it is.
pub fn components(device: &Name) -> Vec<&[u8]> {
    let parts = device.as_bytes().split(|&byte| byte == b'/');
    parts.filter(|part| !matches!(part, [] | [b'.'])).collect()
}

/// The same for all names that have the same [`components`].
pub fn normal(device: &Name) -> Name {
    Name::new(components(device).join(&b'/'))
}

/// Gives an enum the same keywords in the file and for the kernel as on the command line.
macro_rules! keywords {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
                let text = String::deserialize(from)?;
                ValueEnum::from_str(&text, true).map_err(|_| {
                    let all: Vec<_> = Self::value_variants().iter().map(Self::to_string).collect();
                    de::Error::custom(format!("'{text}' is not one of {}", all.join(", ")))
                })
            }
        }
    )*};
}
keywords!(Mode, Access, Policy);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Ro,
    #[default]
    Rw,
    Migration,
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Access {
    Ro,
    Rw,
    Shared,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Policy {
    RoundRobin,
    MinInflight,
    MinLatency,
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Within<const MIN: i64, const MAX: i64>(pub i64);

impl<const MIN: i64, const MAX: i64> TryFrom<i64> for Within<MIN, MAX> {
    type Error = Error;

    fn try_from(number: i64) -> Result<Self> {
        if !(MIN..=MAX).contains(&number) {
            bail!("{number} is not within {MIN} to {MAX}");
        }
        Ok(Self(number))
    }
}

impl<const MIN: i64, const MAX: i64> FromStr for Within<MIN, MAX> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<i64>().map_err(Error::new)?.try_into()
    }
}

impl<'de, const MIN: i64, const MAX: i64> Deserialize<'de> for Within<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        let number = i64::deserialize(from)
            .map_err(|_| Error::new("expected a whole number, without quotes"));
        number.and_then(Self::try_from).map_err(de::Error::custom)
    }
}

pub type HeartbeatTimeout = Within<{ *TIMEOUTS.start() as i64 }, { *TIMEOUTS.end() as i64 }>;
pub type RetryDelay = Within<{ *RETRY_DELAYS.start() as i64 }, { *RETRY_DELAYS.end() as i64 }>;
pub type Tos = Within<0, 255>;
pub type Attempts = Within<-1, 9999>;
pub type PollQueues = Within<-1, 65535>;
pub type Seconds = Within<0, { NoPathTimeout::MAX_SECONDS as i64 }>;

/// How long I/O waits for a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timeout {
    Seconds(i64),
    Forever,
}

impl FromStr for Timeout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.parse::<i64>() {
            Ok(number) => Ok(Self::Seconds(Seconds::try_from(number)?.0)),
            Err(_) if text.eq_ignore_ascii_case("forever") => Ok(Self::Forever),
            Err(_) => bail!("'{text}' is neither a number of seconds nor 'forever'"),
        }
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Seconds(seconds) => seconds.fmt(f),
            Self::Forever => f.write_str("forever"),
        }
    }
}

impl<'de> Deserialize<'de> for Timeout {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a number of seconds, or \"forever\"")]
        enum Written {
            Number(i64),
            Text(String),
        }

        match Written::deserialize(from)? {
            Written::Number(number) => number.to_string().parse(),
            Written::Text(text) => text.parse(),
        }
        .map_err(de::Error::custom)
    }
}

/// Parses bytes, with an optional binary unit: `4096`, `10G`, `10GiB`.
pub fn size(text: &str) -> Result<u64> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let (number, unit) = text.split_at(digits);
    let unit = unit.to_ascii_uppercase();
    let letter = unit.strip_suffix("IB").filter(|letter| !letter.is_empty());
    let units = ["", "K", "M", "G", "T", "P"];
    let power = units
        .iter()
        .position(|known| *known == letter.unwrap_or(&unit));
    let bytes = power
        .zip(number.parse::<u64>().ok())
        .and_then(|(power, number)| number.checked_mul(1 << (10 * power)));
    bytes.ok_or_else(|| Error::new("expected a whole number of bytes, or of K, M, G, T or P"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_unambiguous() {
        assert_eq!(size("4096").unwrap(), 4096);
        assert_eq!(size("3g").unwrap(), 3 << 30);
        assert_eq!(size("2TiB").unwrap(), 2 << 40);
        for text in ["", "G", "1.5G", "+1G", "10GB", "1iB", "99999P"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_name_cannot_carry_another_option() {
        for text in ["", "a access_mode=rw", "a\tb", r"a\x20b", r"a\x00"] {
            assert!(text.parse::<DeviceName>().is_err(), "{text}");
            assert!(text.parse::<SessionName>().is_err(), "{text}");
        }
    }
}
