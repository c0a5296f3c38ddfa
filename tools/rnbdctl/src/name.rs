// SPDX-License-Identifier: GPL-2.0

//! Names that a peer may have chosen.

use std::{
    convert::Infallible, ffi::OsStr, fmt, os::unix::ffi::OsStrExt, path::Path, str::FromStr,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Any bytes. They are shown as one word of printable ASCII, from which they can be read back.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Vec<u8>);

impl Name {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// As one word for a shell, for a command that the admin may paste.
    pub fn quoted(&self) -> String {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        match self.0.iter().all(is_plain) {
            true => self.to_string(),
            false => format!("'{}'", self.to_string().replace('\'', r"\x27")),
        }
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// Undoes `escape_ascii`, which also has letters for three kinds of white space.
    pub fn from_kernel(text: &str) -> Self {
        let parts = text.split(r"\\").map(|part| {
            let part = part.replace(r"\t", "\t").replace(r"\r", "\r");
            Self::unescape(&part.replace(r"\n", "\n")).0
        });
        Self(parts.collect::<Vec<_>>().join(&b'\\'))
    }

    /// Undoes our escapes, and those of the kernel's allow-list. Any other backslash stays.
    pub fn unescape(text: &str) -> Self {
        let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
        let mut bytes = Vec::new();
        let mut rest = text.as_bytes();
        while let [first, after @ ..] = rest {
            let (byte, tail) = match (first, after) {
                (b'\\', [own @ (b'\\' | b'\'' | b'"'), tail @ ..]) => (*own, tail),
                (b'\\', [b'x', high, low, tail @ ..]) => match digit(high).zip(digit(low)) {
                    Some((high, low)) => ((high << 4) | low, tail),
                    None => (*first, after),
                },
                _ => (*first, after),
            };
            bytes.push(byte);
            rest = tail;
        }
        Self(bytes)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|&byte| match byte {
            b'\\' => f.write_str(r"\\"),
            _ if byte.is_ascii_graphic() => write!(f, "{}", char::from(byte)),
            _ => write!(f, r"\x{byte:02x}"),
        })
    }
}

impl FromStr for Name {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self::unescape(text))
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Self::unescape(&String::deserialize(from)?))
    }
}

/// Makes a sentence safe to print.
pub fn plain(text: &[u8]) -> String {
    text.iter()
        .map(|&byte| match byte {
            b' '..=b'~' => char::from(byte).to_string(),
            _ => format!(r"\x{byte:02x}"),
        })
        .collect()
}

/// Makes a file's name safe to print.
pub fn shown(path: &Path) -> String {
    plain(path.as_os_str().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_are_shown_as_one_word_and_read_back() {
        for byte in 0..=u8::MAX {
            let name = Name::new([b'\\', byte, b'4', b'1', byte]);
            let shown = name.to_string();
            assert!(shown.bytes().all(|byte| byte.is_ascii_graphic()), "{shown}");
            assert_eq!(Name::unescape(&shown), name);
            let escaped = name.as_bytes().escape_ascii().to_string();
            assert_eq!(Name::from_kernel(&escaped), name);
        }
    }

    #[test]
    fn a_shell_finds_nothing_to_run_in_a_quoted_name() {
        assert_eq!(Name::new("host-1").quoted(), "host-1");
        assert_eq!(Name::new("a';$(b)").quoted(), r"'a\x27;$(b)'");
    }

    #[test]
    fn a_stray_backslash_stays() {
        for text in [r"a\", r"\x", r"\x4", r"\xzz", r"\q"] {
            assert_eq!(Name::unescape(text), Name::new(text));
        }
    }
}
