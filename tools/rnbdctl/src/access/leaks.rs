// SPDX-License-Identifier: GPL-2.0

//! The ways in which clients may still write a device after their rule for it has gone.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rnbd_proto::{
    allow::{right, Right, Rule, Subject},
    clients::{Client, Clients, Who},
    name::Name,
};

use super::cuts::clients;
use crate::{
    catalog::block_device,
    name, rules,
    state::{Host, Server},
    values::normal,
};

/// How many entries of the search path are looked at before giving up, as in a loop of links.
const MAX_ENTRIES: usize = 100_000;
const MAX_DEPTH: usize = 8;

/// Stands for the names that only a rule for `*` covers, since no other can have it.
fn unlisted() -> Name {
    Name::new(b"..").expect("a short name")
}

/// Whether `grant` lets any of `clients` write `name`, and no denial cancels that.
fn lets_write(rules: &[Rule], grant: &Rule, clients: &Who, name: &Name) -> bool {
    let own = &grant.subject.clients;
    let both = match *if own.contains(clients) { clients } else { own } {
        Who::Addresses(set) => set.into(),
        Who::Host(host) => Client {
            address: Clients::ALL,
            host: Some(host),
        },
    };
    grant.right >= Right::Write
        && own.overlaps(clients)
        && grant.subject.covers(name)
        && right(rules, &both, name) >= Right::Write
}

/// The exports and the directories in which the server looks names up.
struct SearchPath<'a> {
    host: &'a Host,
    /// Each name with its path.
    exports: HashMap<name::Name, &'a Path>,
    roots: Vec<PathBuf>,
}

impl<'a> SearchPath<'a> {
    fn new(host: &'a Host, server: &'a Server) -> Self {
        let (root, by_session) = server.search_root();
        // A client chooses its session's name, and so may use any session's directory.
        let roots = match by_session {
            true => entries(&root).collect(),
            false => vec![root],
        };
        let exports = server.exports.iter().flatten();
        let exports = exports.map(|export| (normal(&export.name), export.path.as_path()));
        Self {
            host,
            exports: exports.collect(),
            roots,
        }
    }

    /// Where `path` ends. For a device that is its directory in sysfs, beneath its disk's.
    fn place(&self, path: &Path) -> Option<PathBuf> {
        match block_device(&self.host.sysfs, path) {
            Some(link) => link.real_path(),
            None => fs::canonicalize(path).ok().filter(|end| !end.is_dir()),
        }
    }

    fn places(&self, name: &Name) -> Vec<PathBuf> {
        if let Some(path) = self.exports.get(&normal(&name::Name::new(name.as_bytes()))) {
            return Vec::from_iter(self.place(path));
        }
        let name = Path::new(OsStr::from_bytes(name.as_bytes()));
        let name = name.strip_prefix("/").unwrap_or(name);
        let paths = self.roots.iter().map(|root| root.join(name));
        paths.filter_map(|path| self.place(&path)).collect()
    }

    /// Every name that there is, or `None` if there is no end to them.
    fn names(&self) -> Option<Vec<Name>> {
        let exported = self.exports.keys().map(|name| Name::new(name.as_bytes()));
        let mut names: Vec<_> = exported.flatten().collect();
        for root in &self.roots {
            let mut directories = vec![(root.clone(), 0)];
            while let Some((directory, depth)) = directories.pop() {
                let has_all = Path::new("/dev").starts_with(fs::canonicalize(&directory).ok()?);
                if has_all || depth > MAX_DEPTH || names.len() > MAX_ENTRIES {
                    return None;
                }
                for path in entries(&directory) {
                    let name = path.strip_prefix(root).ok()?;
                    names.extend(Name::new(name.as_os_str().as_bytes()));
                    directories.extend(path.is_dir().then_some((path, depth + 1)));
                }
            }
        }
        Some(names)
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn by_name(search: &SearchPath<'_>, rules: &[Rule], subject: &Subject) -> Vec<String> {
    let Some(device) = &subject.device else {
        return Vec::new();
    };
    let own = search.places(device);
    let shares_data = |name: &Name| {
        let overlap = |a: &PathBuf| own.iter().any(|b| a.starts_with(b) || b.starts_with(a));
        !name.same_path(device) && search.places(name).iter().any(overlap)
    };
    let clients = &subject.clients;
    let mut leaks = Vec::new();
    for grant in rules.iter().filter(|r| r.subject.clients.overlaps(clients)) {
        let leak = |name: &Name| shares_data(name) && lets_write(rules, grant, clients, name);
        let names = match &grant.subject.device {
            Some(name) => Some(vec![name.clone()]),
            None if lets_write(rules, grant, clients, &unlisted()) => search.names(),
            None => continue,
        };
        let rule = rules::words(grant).join(" ");
        let Some(names) = names else {
            leaks.push(format!("by any other name, through the rule '{rule}'"));
            continue;
        };
        leaks.extend(names.into_iter().filter(leak).map(|name| {
            let name = name::Name::new(name.as_bytes());
            format!("by the name {name}, through the rule '{rule}'")
        }));
    }
    leaks
}

/// The sessions that `subject` is about, each with its client at every address that it has had.
fn sessions<'a>(server: &'a Server, subject: &Subject) -> Vec<(&'a name::Name, Vec<Client>)> {
    let live = server.sessions.iter().map(|session| {
        let sources = session.paths.iter().map(|path| &path.source);
        (&session.name, clients(&session.name, sources))
    });
    let claims = server.claims.iter().flatten();
    let away = claims.filter(|claim| claim.awaits_its_client());
    let away = away.map(|claim| (&claim.session, clients(&claim.session, &claim.addresses)));
    let is_meant = |own: &[Client]| own.iter().any(|client| subject.clients.includes(client));
    live.chain(away).filter(|(_, own)| is_meant(own)).collect()
}

/// Whether `client` may write the device of `subject`, or any if that names none.
fn may_write(rules: &[Rule], client: &Client, subject: &Subject) -> bool {
    let (grants, other) = (
        rules.iter().filter(|rule| rule.right >= Right::Write),
        unlisted(),
    );
    let mut grants = grants.filter(|grant| grant.subject.clients.includes(client));
    grants.any(|grant| {
        let name = subject.device.as_ref().or(grant.subject.device.as_ref());
        right(rules, client, name.unwrap_or(&other)) >= Right::Write
    })
}

/// How the clients of `subject` may write its device under `rules`, by way of other subjects.
///
/// `server` is from before the change, which closes the paths that show whose address is whose.
pub fn find(host: &Host, server: &Server, rules: &[Rule], subject: &Subject) -> BTreeSet<String> {
    let (mut leaks, mut guises) = (BTreeSet::new(), BTreeSet::from([subject.clients]));
    let sessions = sessions(server, subject);
    for (session, own) in &sessions {
        for client @ Client { address, host } in own {
            // A host can leave its key out.
            if may_write(rules, &(*address).into(), subject) {
                leaks.insert(match subject.clients {
                    Who::Host(_) => format!("from {address}, whose rule asks for no key"),
                    Who::Addresses(_) => {
                        format!("from {address}, another address of session {session}")
                    }
                });
            } else if let Some(host) = host.filter(|_| may_write(rules, client, subject)) {
                leaks.insert(format!("as host:{host}, whose rule holds at any address"));
            }
            let both = host.map(|host| [Who::Host(host), Who::Addresses(*address)]);
            guises.extend(both.into_iter().flatten());
        }
    }
    let is_host = matches!(subject.clients, Who::Host(_));
    if is_host && sessions.is_empty() && may_write(rules, &Clients::ALL.into(), subject) {
        leaks.insert("without its key, through a rule for '*'".into());
    }
    let search = SearchPath::new(host, server);
    for clients in guises {
        let device = subject.device.clone();
        leaks.extend(by_name(&search, rules, &Subject { clients, device }));
    }
    leaks
}
