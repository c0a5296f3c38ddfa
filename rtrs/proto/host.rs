// SPDX-License-Identifier: GPL-2.0

//! The names of hosts, and their keys as text. `rnbd/proto` compiles this file too.

use core::fmt;

/// The longest name of a host.
pub const MAX_NAME: usize = 63;
/// The bytes in a secret.
pub const SECRET_LEN: usize = 32;
/// What every key begins with.
pub const KEY_MARK: &str = "rtrs-key-";
/// The version of a key's text, which follows the mark.
const KEY_VERSION: &str = "1";

/// The name of a host, in lower case.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host([u8; MAX_NAME + 1]);

impl Host {
    /// What [`Self::new`] takes, in words.
    pub const FORM: &str =
        "up to 63 letters, digits, '-', '_' and '.', beginning with a letter or a digit";

    /// Takes a name of that [form](Self::FORM), in any letter case.
    pub fn new(text: &[u8]) -> Option<Self> {
        let fits = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
        if text.len() > MAX_NAME || !text.first()?.is_ascii_alphanumeric() || !text.iter().all(fits)
        {
            return None;
        }
        let letter = |n| text.get(n).map_or(0, u8::to_ascii_lowercase);
        Some(Self(core::array::from_fn(letter)))
    }

    /// The name.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    /// The name, and then zeros.
    pub fn padded(&self) -> [u8; MAX_NAME + 1] {
        self.0
    }

    /// Splits the name that a server gives a session into the client's name for it and its host.
    ///
    /// A host's session is `SESSION.HOST`. No client can choose that, since its names have no `.`.
    pub fn split_session(name: &[u8]) -> (&[u8], Option<Self>) {
        let mut parts = name.splitn(2, |byte| *byte == b'.');
        let own = parts.next().unwrap_or_default();
        (own, parts.next().and_then(Self::new))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.as_bytes().escape_ascii())
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

/// What is wrong with a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadKey {
    /// It is something else.
    Form,
    /// A later release has made it.
    Version,
    /// Its host's name.
    Host,
    /// Its secret.
    Secret,
}

impl BadKey {
    /// The cause in words.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Form => "a key has the form rtrs-key-1:HOST:SECRET",
            Self::Version => "the key is of a version that this release does not know",
            Self::Host => "the key has no valid name of a host",
            Self::Secret => "the key's secret is not 64 hexadecimal digits",
        }
    }
}

/// A checked `rtrs-key-1:HOST:SECRET`. It has no copy of the secret, and never prints it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeyText<'a> {
    /// Whose key it is.
    pub host: Host,
    text: &'a [u8],
}

impl<'a> KeyText<'a> {
    /// Checks one word, in any letter case.
    pub fn parse(text: &'a [u8]) -> Result<Self, BadKey> {
        let mut parts = text.split(|byte| *byte == b':');
        let version = (parts.next())
            .and_then(|head| head.split_at_checked(KEY_MARK.len()))
            .filter(|(mark, _)| mark.eq_ignore_ascii_case(KEY_MARK.as_bytes()));
        if version.ok_or(BadKey::Form)?.1 != KEY_VERSION.as_bytes() {
            return Err(BadKey::Version);
        }
        let [Some(host), Some(digits), None] = [(); 3].map(|()| parts.next()) else {
            return Err(BadKey::Form);
        };
        let host = Host::new(host).ok_or(BadKey::Host)?;
        match digits.len() == 2 * SECRET_LEN && digits.iter().all(u8::is_ascii_hexdigit) {
            true => Ok(Self { host, text }),
            false => Err(BadKey::Secret),
        }
    }

    /// The word as it was given.
    pub fn reveal(&self) -> &'a [u8] {
        self.text
    }

    /// Decodes the secret into `secret`.
    pub fn read_secret(&self, secret: &mut [u8; SECRET_LEN]) {
        let value = |digit: &u8| char::from(*digit).to_digit(16).unwrap_or(0) as u8;
        for (byte, pair) in secret.iter_mut().rev().zip(self.text.rchunks_exact(2)) {
            *byte = pair
                .iter()
                .fold(0, |high, digit| (high << 4) | value(digit));
        }
    }
}

impl fmt::Debug for KeyText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the key of {}", self.host)
    }
}
