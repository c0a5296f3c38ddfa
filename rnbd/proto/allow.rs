// SPDX-License-Identifier: GPL-2.0

//! The server's allow-list. The order of its rules does not matter.

use super::{
    access::AccessMode,
    clients::{Client, Who},
    name::Name,
    text,
};
use core::fmt;

/// What a client may do. The greater includes the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    /// Nothing. A rule with it cuts its subject out of wider rules.
    None,
    /// Map `ro`.
    Read,
    /// Map `rw` or `migration`.
    Write,
    /// Map `shared`.
    Share,
}

impl Right {
    /// Every right, the least first.
    pub const ALL: [Self; 4] = [Self::None, Self::Read, Self::Write, Self::Share];

    /// The right that a mapping in `mode` needs.
    pub fn needed_for(mode: AccessMode) -> Self {
        match mode {
            AccessMode::ReadOnly => Self::Read,
            AccessMode::ReadWrite | AccessMode::Migration => Self::Write,
            AccessMode::Shared => Self::Share,
        }
    }

    /// The right's name in a rule.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Read => "ro",
            Self::Write => "rw",
            Self::Share => "shared",
        }
    }
}

/// The best right that `rules` give `client` on the device called `name`.
///
/// A rule with [`Right::None`] cancels each grant but those that lie within its own subject.
pub fn right<'a>(
    rules: impl IntoIterator<Item = &'a Rule> + Clone,
    client: &Client,
    name: &Name,
) -> Right {
    let matching = || {
        (rules.clone().into_iter())
            .filter(|rule| rule.subject.clients.includes(client) && rule.subject.covers(name))
    };
    let stands = |grant: &&Rule| {
        matching()
            .filter(|rule| rule.right == Right::None)
            .all(|cut| cut.subject.contains(&grant.subject) && cut.subject != grant.subject)
    };
    let rights = matching().filter(stands).map(|rule| rule.right);
    rights.max().unwrap_or(Right::None)
}

/// What is wrong with a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadRule {
    /// Too few or too many words.
    Words,
    /// The first word.
    Clients,
    /// The second word.
    Device,
    /// The second word, which has a `*` and more.
    Pattern,
    /// The third word.
    Right,
}

impl BadRule {
    /// The cause in words.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Words => "wrong number of words",
            Self::Clients => "the client is not *, a host, an address or an exact prefix",
            Self::Device => "the device name is too long or contains \"..\"",
            Self::Pattern => "a rule takes no pattern: name one device, or all by * alone",
            Self::Right => "the right is not ro, rw, shared or none",
        }
    }
}

/// Whom and what a rule is about. A list has one rule for each.
#[derive(Clone, Debug)]
pub struct Subject {
    /// The clients.
    pub clients: Who,
    /// The device's name as clients send it. `None` stands for every name.
    pub device: Option<Name>,
}

impl Subject {
    /// Parses `<client> <device>`.
    pub fn parse(line: &[u8]) -> Result<Self, BadRule> {
        let mut words = text::words(line);
        match [words.next(), words.next(), words.next()] {
            [Some(clients), Some(device), None] => Self::new(clients, device),
            _ => Err(BadRule::Words),
        }
    }

    fn new(clients: &[u8], device: &[u8]) -> Result<Self, BadRule> {
        Ok(Self {
            clients: Who::parse(clients).ok_or(BadRule::Clients)?,
            device: match device {
                b"*" => None,
                _ if device.contains(&b'*') => return Err(BadRule::Pattern),
                _ if device.windows(2).any(|pair| pair == b"..") => return Err(BadRule::Device),
                _ => Some(Name::new(device).ok_or(BadRule::Device)?),
            },
        })
    }

    /// Whether it is about the device called `name`.
    pub fn covers(&self, name: &Name) -> bool {
        self.device.as_ref().is_none_or(|own| own.same_path(name))
    }

    /// Whether it is about every client and name that `other` is about.
    pub fn contains(&self, other: &Self) -> bool {
        self.clients.contains(&other.clients) && self.has_names_of(other)
    }

    /// Whether both are about some one client and name.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.clients.overlaps(&other.clients)
            && (self.has_names_of(other) || other.has_names_of(self))
    }

    fn has_names_of(&self, other: &Self) -> bool {
        (other.device.as_ref()).map_or(self.device.is_none(), |name| self.covers(name))
    }
}

impl PartialEq for Subject {
    fn eq(&self, other: &Self) -> bool {
        self.clients == other.clients
            && match (&self.device, &other.device) {
                (Some(own), Some(other)) => own.same_path(other),
                (own, other) => own == other,
            }
    }
}

/// One line of the list.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// Whom and what it is about.
    pub subject: Subject,
    /// What it grants.
    pub right: Right,
}

impl Rule {
    /// Parses `<client> <device> <ro|rw|shared|none>`.
    pub fn parse(line: &[u8]) -> Result<Self, BadRule> {
        let mut words = text::words(line);
        let [Some(clients), Some(device), Some(right), None] = [(); 4].map(|()| words.next())
        else {
            return Err(BadRule::Words);
        };
        Ok(Self {
            subject: Subject::new(clients, device)?,
            right: Right::ALL
                .into_iter()
                .find(|known| right.eq_ignore_ascii_case(known.keyword().as_bytes()))
                .ok_or(BadRule::Right)?,
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (clients, right) = (self.subject.clients, self.right.keyword());
        match &self.subject.device {
            Some(device) => write!(f, "{clients} {device} {right}"),
            None => write!(f, "{clients} * {right}"),
        }
    }
}
