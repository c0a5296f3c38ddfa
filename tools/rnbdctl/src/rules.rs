// SPDX-License-Identifier: GPL-2.0

//! Lists of rules as values, wherever they are kept.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
};

use rnbd_proto::{
    allow::{self, Right, Rule, Subject},
    clients::{Client, Clients, Who},
};

use crate::{
    error::{bail, Result},
    name::Name,
    values::{host_name, normal, Access, DeviceName},
};

/// Parses an address or a prefix, for which `ip:` is optional.
pub fn addresses(text: &str) -> Option<Clients> {
    let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let with_kind = || Clients::parse(format!("ip:{}", bare.unwrap_or(text)).as_bytes());
    Clients::parse(text.as_bytes()).or_else(with_kind)
}

/// Parses the clients of a rule.
pub fn clients(text: &str) -> Result<Who> {
    if text.to_ascii_lowercase().starts_with("host:") {
        return host_name(text).map(Who::Host);
    }
    match addresses(text) {
        Some(clients) => Ok(Who::Addresses(clients)),
        None if text.contains('%') => bail!("a rule holds on every interface; leave out the %"),
        None => bail!(
            "'{}' is not host:NAME, an address, a prefix without host bits, or '*'",
            Name::new(text)
        ),
    }
}

pub fn subject(clients: Who, device: &DeviceName) -> Subject {
    let device = Some(device.0.as_bytes()).filter(|name| *name != b"*");
    Subject {
        clients,
        // A `DeviceName` is neither too long nor has a NUL.
        device: device.map(|name| rnbd_proto::name::Name::new(name).expect("a checked name")),
    }
}

pub fn rule(clients: Who, device: &DeviceName, access: Access) -> Rule {
    Rule {
        subject: subject(clients, device),
        right: match access {
            Access::None => Right::None,
            Access::Ro => Right::Read,
            Access::Rw => Right::Write,
            Access::Shared => Right::Share,
        },
    }
}

/// Fails if the subject's device looks like a pattern, which no rule takes it for.
pub fn check_literal(subject: &Subject) -> Result {
    if (subject.device.as_ref()).is_some_and(|name| name.as_bytes().contains(&b'*')) {
        bail!("a rule takes no pattern; write one for each device, or * alone for all");
    }
    Ok(())
}

/// The rules that the kernel takes. An earlier one took the others too, and never matched them.
pub fn literal(rules: &[Rule]) -> Vec<Rule> {
    let is_literal = |rule: &&Rule| check_literal(&rule.subject).is_ok();
    rules.iter().filter(is_literal).cloned().collect()
}

pub fn everybody() -> Rule {
    rule(Who::ALL, &DeviceName(Name::new("*")), Access::Shared)
}

pub fn device_of(subject: &Subject) -> Name {
    let name = subject.device.as_ref().map(|name| name.as_bytes());
    Name::new(name.unwrap_or(b"*"))
}

/// The client, the device and the access, safe to print.
pub fn words(Rule { subject, right }: &Rule) -> [String; 3] {
    [
        subject.clients.to_string(),
        device_of(subject).to_string(),
        right.keyword().into(),
    ]
}

pub fn label(subject: &Subject) -> String {
    format!("{} {}", subject.clients, device_of(subject))
}

/// Equal for equal subjects, and ordered, so that two long lists are quick to compare.
pub type Key = (String, Option<Name>);

fn path(subject: &Subject) -> Option<Name> {
    subject.device.as_ref().map(|_| normal(&device_of(subject)))
}

pub fn key(subject: &Subject) -> Key {
    (subject.clients.to_string(), path(subject))
}

pub fn index(rules: &[Rule]) -> BTreeMap<Key, Right> {
    let entries = rules.iter().map(|rule| (key(&rule.subject), rule.right));
    entries.collect()
}

/// A list in which a client's right is found without a look at the rules for others.
pub struct Lookup<'a> {
    rules: HashMap<Option<Name>, BTreeMap<Who, Vec<&'a Rule>>>,
    prefix_lens: BTreeSet<u8>,
}

impl<'a> Lookup<'a> {
    pub fn new(list: &'a [Rule]) -> Self {
        let mut rules = HashMap::<_, BTreeMap<_, Vec<_>>>::new();
        for rule in list {
            let by_clients = rules.entry(path(&rule.subject)).or_default();
            by_clients
                .entry(rule.subject.clients)
                .or_default()
                .push(rule);
        }
        let prefix_lens = list.iter().filter_map(|rule| match rule.subject.clients {
            Who::Addresses(set) => Some(set.prefix_len()),
            Who::Host(_) => None,
        });
        Self {
            rules,
            prefix_lens: prefix_lens.collect(),
        }
    }

    /// What [`allow::right`] says of the whole list.
    pub fn right(&self, client: &Client, device: &rnbd_proto::name::Name) -> Right {
        let mut matching = Vec::new();
        let paths = [None, Some(normal(&Name::new(device.as_bytes())))];
        for by_clients in paths.iter().filter_map(|path| self.rules.get(path)) {
            let wider = self
                .prefix_lens
                .iter()
                .filter_map(|&len| client.address.widened(len));
            let sets = wider.map(Who::Addresses).chain([Who::ALL]);
            let sets = sets.chain(client.host.map(Who::Host));
            matching.extend(sets.filter_map(|set| by_clients.get(&set)).flatten());
        }
        allow::right(matching.iter().copied(), client, device)
    }
}

/// The list with `rule`, in the place of one that has the same subject.
pub fn with(rules: &[Rule], rule: &Rule) -> Vec<Rule> {
    let mut rules = rules.to_vec();
    match rules.iter_mut().find(|old| old.subject == rule.subject) {
        Some(old) => old.right = rule.right,
        None => rules.push(rule.clone()),
    }
    rules
}

/// The rule that cuts `subject` out of wider ones.
pub fn denial(subject: &Subject) -> Rule {
    Rule {
        subject: subject.clone(),
        right: Right::None,
    }
}

/// The list that grants nothing within `subject`, and the same as `rules` outside it.
pub fn without(rules: &[Rule], subject: &Subject) -> Vec<Rule> {
    let outside = |rule: &&Rule| !subject.contains(&rule.subject);
    let mut rules: Vec<_> = rules.iter().filter(outside).cloned().collect();
    let reaches_in = |rule: &Rule| rule.right != Right::None && rule.subject.overlaps(subject);
    if rules.iter().any(reaches_in) {
        rules.push(denial(subject));
    }
    rules
}

pub enum Change<'a> {
    Put(&'a Rule),
    Remove(&'a Subject),
}

impl fmt::Display for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Put(rule) if rule.right == Right::None => {
                write!(f, "deny {}", label(&rule.subject))
            }
            Self::Put(rule) => write!(f, "allow {}", words(rule).join(" ")),
            Self::Remove(subject) => write!(f, "revoke {}", label(subject)),
        }
    }
}

/// What turns `old` into `new`. A denial comes before the grants that it narrows.
pub fn changes<'a>(old: &'a [Rule], new: &'a [Rule]) -> Vec<Change<'a>> {
    let (before, after) = (index(old), index(new));
    let differs = |rule: &&Rule| before.get(&key(&rule.subject)) != Some(&rule.right);
    let mut put: Vec<_> = new.iter().filter(differs).collect();
    put.sort_by_key(|rule| rule.right != Right::None);
    let subjects = old.iter().map(|rule| &rule.subject);
    let gone = subjects.filter(|subject| !after.contains_key(&key(subject)));
    let put = put.into_iter().map(Change::Put);
    put.chain(gone.map(Change::Remove)).collect()
}

#[cfg(test)]
mod tests {
    use rnbd_proto::{allow::right, name::Name};

    use super::*;

    /// Over every list of up to three rules from a small world.
    #[test]
    fn a_revoke_takes_all_rights_within_its_subject_and_changes_no_other() {
        let clients = ["*", "ip:192.0.2.0/24", "ip:192.0.2.1"];
        let subjects = clients.map(|c| ["*", "a"].map(|device| format!("{c} {device}")));
        let subjects = subjects.as_flattened();
        let lines =
            (subjects.iter()).flat_map(|s| ["none", "ro", "rw"].map(|r| format!("{s} {r}")));
        let all: Vec<_> = lines.map(|l| Rule::parse(l.as_bytes()).unwrap()).collect();
        let hosts = [[192, 0, 2, 1], [192, 0, 2, 2], [198, 51, 100, 1]];
        let hosts = hosts.map(|address| Client::from(Clients::v4(address)));
        let names = [b"a", b"b"].map(|name| Name::new(name).unwrap());

        for n in 0..all.len().pow(3) {
            let picks = [0, 1, 2].map(|digit| &all[n / all.len().pow(digit) % all.len()]);
            let list = picks
                .iter()
                .fold(Vec::new(), |list, rule| with(&list, rule));
            let lookup = Lookup::new(&list);
            for (host, name) in hosts.iter().flat_map(|h| names.iter().map(move |n| (h, n))) {
                assert_eq!(
                    lookup.right(host, name),
                    right(&list, host, name),
                    "{list:?}"
                );
            }
            for line in subjects {
                let subject = Subject::parse(line.as_bytes()).unwrap();
                let after = without(&list, &subject);
                for (host, name) in hosts.iter().flat_map(|h| names.iter().map(move |n| (h, n))) {
                    let wanted = match subject.clients.includes(host) && subject.covers(name) {
                        true => Right::None,
                        false => right(&list, host, name),
                    };
                    assert_eq!(right(&after, host, name), wanted, "{line} from {list:?}");
                }
            }
        }
    }
}
