// SPDX-License-Identifier: GPL-2.0

//! From a client's device name to a path on the server.

use core::ffi::CStr;

/// The size of the longest path, with its NUL.
pub const PATH_MAX: usize = 4096;

const TOKEN: &[u8] = b"%SESSNAME%";

/// Why a name has no path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadPath {
    /// The device name could lead out of the search path.
    Device,
    /// The session name is not the name of one directory.
    Session,
    /// The path does not fit.
    TooLong,
}

impl BadPath {
    /// The cause in words.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Device => "the device name contains \"..\"",
            Self::Session => "the session name cannot name a directory",
            Self::TooLong => "the path is too long",
        }
    }
}

/// The value of `dev_search_path`.
#[derive(Clone, Copy, Debug)]
pub struct SearchPath<'a> {
    root: &'a [u8],
    /// What follows the token, if there is one.
    after_token: Option<&'a [u8]>,
}

impl<'a> SearchPath<'a> {
    /// Interprets the parameter's text.
    pub fn new(text: &'a [u8]) -> Self {
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let split = text
            .windows(TOKEN.len())
            .position(|window| window == TOKEN)
            .and_then(|at| text.split_at_checked(at));
        Self {
            root: split.map_or(text, |(root, _)| root),
            after_token: split.and_then(|(_, rest)| rest.strip_prefix(TOKEN)),
        }
    }

    /// Whether text follows `%SESSNAME%`. It has no effect, as in the C server.
    pub fn has_ignored_text(&self) -> bool {
        self.after_token
            .is_some_and(|rest| rest.iter().any(|&byte| byte != b'/'))
    }

    /// Builds in `buffer` the absolute path of `device` for `session`.
    ///
    /// Only a symbolic link beneath the search path can make it lead elsewhere.
    pub fn resolve<'b>(
        &self,
        session: &[u8],
        device: &[u8],
        buffer: &'b mut [u8],
    ) -> Result<&'b CStr, BadPath> {
        if device.contains(&0) || device.windows(2).any(|pair| pair == b"..") {
            return Err(BadPath::Device);
        }
        let session = self.after_token.map(|_| session);
        if session.is_some_and(|name| {
            matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0)
        }) {
            return Err(BadPath::Session);
        }

        let parts = [Some(self.root), session, Some(device)];
        let bytes = parts
            .into_iter()
            .flatten()
            .flat_map(|part| b"/".iter().chain(part));
        let mut slots = buffer.iter_mut().take(PATH_MAX);
        let mut previous = 0;
        for &byte in bytes.chain(&[0]) {
            if byte != b'/' || previous != b'/' {
                *slots.next().ok_or(BadPath::TooLong)? = byte;
            }
            previous = byte;
        }
        CStr::from_bytes_until_nul(buffer).map_err(|_| BadPath::TooLong)
    }
}
