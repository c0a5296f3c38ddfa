// SPDX-License-Identifier: GPL-2.0

//! The allow-list in force. A look-up costs the same however many rules are about others.

use crate::proto::{
    allow::{self, Right, Rule, Subject},
    clients::{Client, Who},
    digest::Digest,
    name::Name,
    record::Writer,
};
use base::prelude::*;

/// Whether the list applies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Enforcement {
    Off,
    /// It applies, but is still being loaded: a client without a rule is told to try again.
    Pending,
    On,
}

/// The same for equal subjects.
type Key = (Option<Digest>, Who);

fn key_of(subject: &Subject) -> Key {
    (
        subject.device.as_ref().map(Name::path_digest),
        subject.clients,
    )
}

#[derive(Default)]
pub(crate) struct Rules {
    /// Each rule with its place in `order`.
    by_subject: RBTree<Key, KVec<(u64, Rule)>>,
    order: RBTree<u64, Key>,
    added: u64,
    /// The prefix lengths that rules have had.
    lengths: KVec<u8>,
    /// How many rules are about a host.
    pub(crate) for_hosts: usize,
}

impl Rules {
    pub(crate) fn push(&mut self, rule: &Rule) -> Result {
        let key = key_of(&rule.subject);
        if let Who::Addresses(set) = rule.subject.clients {
            if !self.lengths.contains(&set.prefix_len()) {
                self.lengths.push(set.prefix_len(), GFP_KERNEL)?;
            }
        }
        let (place, entry) = (
            RBTreeNodeReservation::new(GFP_KERNEL)?,
            (self.added, rule.clone()),
        );
        match self.by_subject.get_mut(&key) {
            Some(alike) => alike.push(entry, GFP_KERNEL)?,
            None => {
                let alike = KVec::from_elem(entry, 1, GFP_KERNEL)?;
                (self.by_subject).try_create_and_insert(key, alike, GFP_KERNEL)?;
            }
        }
        self.order.insert(place.into_node(self.added, key));
        self.added += 1;
        self.for_hosts += usize::from(matches!(rule.subject.clients, Who::Host(_)));
        Ok(())
    }

    /// Adds `rule`, in place of any with the same subject.
    pub(crate) fn set(&mut self, rule: &Rule) -> Result {
        let (alike, mut replaced) = (self.by_subject.get_mut(&key_of(&rule.subject)), false);
        for (_, old) in alike.into_iter().flat_map(|alike| alike.iter_mut()) {
            if old.subject == rule.subject {
                (*old, replaced) = (rule.clone(), true);
            }
        }
        match replaced {
            true => Ok(()),
            false => self.push(rule),
        }
    }

    /// Removes the rule about `subject`. `ENOENT` if there is none.
    pub(crate) fn remove(&mut self, subject: &Subject) -> Result {
        let key = key_of(subject);
        let alike = self.by_subject.get_mut(&key).ok_or(ENOENT)?;
        let before = alike.len();
        alike
            .retain(|(place, rule)| rule.subject != *subject || self.order.remove(place).is_none());
        let result = (alike.len() < before).then_some(()).ok_or(ENOENT);
        if let Who::Host(_) = subject.clients {
            self.for_hosts -= before - alike.len();
        }
        if alike.is_empty() {
            self.by_subject.remove(&key);
        }
        result
    }

    /// The first rule at or after `place`, with its own place.
    pub(crate) fn first_from(&self, place: u64) -> Option<&(u64, Rule)> {
        let cursor = self.order.cursor_lower_bound(&place)?;
        let (place, key) = cursor.current();
        (self.by_subject.get(key)?.iter()).find(|(own, _)| own == place)
    }

    /// In the order in which they were added.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Rule> {
        let all =
            core::iter::successors(self.first_from(0), |(place, _)| self.first_from(place + 1));
        all.map(|(_, rule)| rule)
    }

    /// The first name in a rule whose [`Name::path_digest`] is at least `from`.
    pub(crate) fn first_name_from(&self, from: Digest) -> Option<Name> {
        let cursor = self
            .by_subject
            .cursor_lower_bound(&(Some(from), Who::ALL))?;
        let (_, rule) = cursor.current().1.first()?;
        rule.subject.device.clone()
    }

    fn right(&self, client: &Client, name: &Name) -> Right {
        let devices = [None, Some(name.path_digest())];
        let clients = |n: usize| match n.checked_sub(self.lengths.len()) {
            None => (client.address.widened(*self.lengths.get(n)?)).map(Who::Addresses),
            Some(0) => Some(Who::ALL),
            Some(_) => client.host.map(Who::Host),
        };
        let alike = |n: usize| self.by_subject.get(&(devices[n % 2], clients(n / 2)?));
        let mut all = (0..2 * (self.lengths.len() + 2))
            .filter_map(alike)
            .flatten();
        // This hides the adapters' types, whose names would make symbols too long for objtool.
        let rules = core::iter::from_fn(move || all.next().map(|(_, rule)| rule));
        allow::right(rules, client, name)
    }
}

pub(crate) struct AllowList {
    pub(crate) enforcement: Enforcement,
    pub(crate) rules: Rules,
}

impl AllowList {
    pub(crate) fn right(&self, client: &Client, name: &Name) -> Right {
        match self.enforcement {
            Enforcement::Off => Right::Share,
            Enforcement::Pending | Enforcement::On => self.rules.right(client, name),
        }
    }

    /// Whether `writer` has the right to its mode from none of its addresses.
    pub(crate) fn has_revoked(&self, writer: &Writer) -> bool {
        let needed = Right::needed_for(writer.mode);
        (writer.clients()).all(|client| self.right(&client, &writer.device) < needed)
    }
}
