// SPDX-License-Identifier: GPL-2.0

//! The configuration file.

mod editor;
mod edits;
mod rewrite;
mod server;
mod session;

use std::{
    collections::HashSet,
    fmt::Display,
    fs,
    hash::Hash,
    ops::Range,
    path::{self, Path, PathBuf},
};

use rnbd_proto::allow::Rule;
use serde::Deserialize;
use toml::Spanned;

use crate::{
    error::{Error, Result},
    key,
    name::{plain, shown, Name},
};
pub use editor::Editor;
use server::ServerTable;
pub use server::{Export, Host, Server};
use session::SessionTable;
pub use session::{Disk, Session, UNTIL_UNMAP};

/// That of a file which names none.
const VERSION: i64 = 1;

const NO_SECRETS: &str =
    "a key does not belong in this file, which anybody can read; `key` takes the name of its file";

#[derive(Clone, Default, PartialEq)]
pub struct Config {
    pub sessions: Vec<Session>,
    /// `None` without a `[server]` table.
    pub server: Option<Server>,
}

impl Config {
    pub fn session(&self, name: &Name) -> Option<&Session> {
        self.sessions.iter().find(|session| session.name == *name)
    }

    pub fn rules(&self) -> Option<&[Rule]> {
        Some(&self.server.as_ref()?.rules)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<Spanned<i64>>,
    #[serde(default)]
    session: Vec<SessionTable>,
    server: Option<ServerTable>,
}

/// What every version has.
#[derive(Deserialize)]
struct Versioned {
    version: Option<Spanned<i64>>,
}

/// What is wrong, and at which byte.
struct Mistake(usize, String);

type Checked<T> = std::result::Result<T, Mistake>;

fn mistake<T>(span: Range<usize>, message: impl Display) -> Checked<T> {
    Err(Mistake(span.start, message.to_string()))
}

/// The first item that has the same key as an earlier one.
fn repeated<T, K: Eq + Hash>(items: &[T], key: impl Fn(&T) -> K) -> Option<&T> {
    let mut seen = HashSet::new();
    items.iter().find(|item| !seen.insert(key(item)))
}

fn key_file(value: &Spanned<String>, directory: &Path) -> Checked<PathBuf> {
    match value.get_ref() {
        text if text.is_empty() || key::is_in(text) => mistake(value.span(), NO_SECRETS),
        text => Ok(directory.join(text)),
    }
}

fn check_version(version: Option<Spanned<i64>>) -> Checked<()> {
    match version.filter(|version| *version.get_ref() != VERSION) {
        None => Ok(()),
        Some(other) => mistake(
            other.span(),
            format!("the file has version {other}, and this rnbdctl reads only {VERSION}"),
        ),
    }
}

/// Shows how to make a list of the table or the value at byte `at`.
fn list_form(text: &str, at: usize) -> Option<String> {
    let (before, rest) = text.split_at_checked(at)?;
    let before = before.rsplit(['\n', '{', ',']).next()?;
    if let Some((key, _)) = before.split_once('=') {
        let form = "[\"one\", \"another\"]";
        let form = if rest.starts_with('{') {
            "[{ ... }]"
        } else {
            form
        };
        return Some(format!("this must be a list: {} = {form}", key.trim()));
    }
    let line = format!("{before}{}", rest.lines().next()?);
    let name = line.split(']').next()?.rsplit_once('[')?.1.trim();
    // In a name with a dot, the mistake may be in the part before it.
    let name = match name.split_once('.') {
        Some(("session", _)) if !text.contains("[[session]]") => "session",
        _ => name,
    };
    Some(format!(
        "there can be several of these, so each begins with [[{name}]]"
    ))
}

fn parse(bytes: &[u8], directory: &Path) -> Checked<Config> {
    let text = std::str::from_utf8(bytes).map_err(|error| {
        Mistake(
            error.valid_up_to(),
            "this is not UTF-8; save the file so".into(),
        )
    })?;
    let file: File = toml::from_str(text).or_else(|error| {
        check_version(
            toml::from_str(text)
                .ok()
                .and_then(|it: Versioned| it.version),
        )?;
        let (span, message) = (error.span().unwrap_or_default(), error.message());
        let form = message.ends_with("expected a sequence");
        let form = form.then(|| list_form(text, span.start)).flatten();
        mistake(span, form.as_deref().unwrap_or(message))
    })?;
    check_version(file.version)?;
    let key = |session: &SessionTable| session.name.get_ref().0.clone();
    if let Some(SessionTable { name, .. }) = repeated(&file.session, key) {
        return mistake(
            name.span(),
            format!("the session {} is repeated", name.get_ref().0),
        );
    }
    let sessions = file.session.into_iter().map(|it| it.check(directory));
    Ok(Config {
        sessions: sessions.collect::<Checked<_>>()?,
        server: file.server.map(|it| it.check(directory)).transpose()?,
    })
}

/// Where the names of key files begin. If `path` is a link, the secrets stay beside the link.
fn directory(path: &Path) -> Result<PathBuf> {
    Ok(path::absolute(path)?.with_file_name(""))
}

pub fn read(path: &Path) -> Result<Config> {
    let bytes = fs::read(path).map_err(|error| Error::usage(error).context(shown(path)))?;
    check(path, &bytes)
}

/// Parses what was read from `path`.
fn check(path: &Path, bytes: &[u8]) -> Result<Config> {
    parse(bytes, &directory(path)?).map_err(|Mistake(offset, message)| {
        let line = 1 + bytes
            .iter()
            .take(offset)
            .filter(|&&byte| byte == b'\n')
            .count();
        let message = if key::is_in(&message) {
            NO_SECRETS
        } else {
            &message
        };
        Error::usage(plain(message.as_bytes()))
            .context(format_args!("{}, line {line}", shown(path)))
    })
}
