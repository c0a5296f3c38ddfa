// SPDX-License-Identifier: GPL-2.0

//! The ways in which clients may still write a device after their rule for it has gone.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use rnbd_proto::{
    allow::{right, Clients, Right, Rule, Subject},
    name::Name,
};
use rustix::fs::{major, minor};

use super::cuts::addresses;
use crate::{
    rules,
    state::{Host, Server},
};

/// How many entries of the search path are looked at before giving up, as in a loop of links.
const MAX_ENTRIES: usize = 100_000;
const MAX_DEPTH: usize = 8;

/// Stands for the names that only a rule for `*` covers, since no other can have it.
fn unlisted() -> Name {
    Name::new(b"..").expect("a short name")
}

/// Whether `grant` lets any of `clients` write `name`, and no denial cancels that.
fn lets_write(rules: &[Rule], grant: &Rule, clients: &Clients, name: &Name) -> bool {
    let own = &grant.subject.clients;
    let both = if own.contains(clients) { clients } else { own };
    grant.right == Right::Write
        && own.overlaps(clients)
        && grant.subject.covers(name)
        && right(rules, both, name) == Right::Write
}

/// The directories in which the server looks names up.
struct SearchPath<'a> {
    host: &'a Host,
    roots: Vec<PathBuf>,
}

impl<'a> SearchPath<'a> {
    fn new(host: &'a Host, server: &Server) -> Self {
        let (root, by_session) = server.search_root();
        // A client chooses its session's name, and so may use any session's directory.
        let roots = match by_session {
            true => entries(&root).collect(),
            false => vec![root],
        };
        Self { host, roots }
    }

    /// Where `path` ends. For a device that is its directory in sysfs, beneath its disk's.
    fn place(&self, path: &Path) -> Option<PathBuf> {
        let metadata = fs::metadata(path).ok().filter(|found| !found.is_dir())?;
        if !metadata.file_type().is_block_device() {
            return fs::canonicalize(path).ok();
        }
        let number = format!("{}:{}", major(metadata.rdev()), minor(metadata.rdev()));
        self.host.sysfs.join("dev/block").join(number).real_path()
    }

    fn places(&self, name: &Name) -> Vec<PathBuf> {
        let name = Path::new(OsStr::from_bytes(name.as_bytes()));
        let name = name.strip_prefix("/").unwrap_or(name);
        let paths = self.roots.iter().map(|root| root.join(name));
        paths.filter_map(|path| self.place(&path)).collect()
    }

    /// Every name that there is, or `None` if there is no end to them.
    fn names(&self) -> Option<Vec<Name>> {
        let mut names = Vec::new();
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
            let name = crate::name::Name::new(name.as_bytes());
            format!("by the name {name}, through the rule '{rule}'")
        }));
    }
    leaks
}

fn by_address(server: &Server, rules: &[Rule], subject: &Subject) -> Vec<String> {
    let live = server.sessions.iter().map(|session| {
        let sources = session.paths.iter().map(|path| &path.source);
        (&session.name, addresses(sources))
    });
    let claims = server.claims.iter().flatten();
    let away = claims.filter(|claim| claim.awaits_its_client());
    let away = away.map(|claim| (&claim.session, addresses(&claim.addresses)));
    let may_write = |address: &Clients| {
        rules.iter().any(|grant| {
            let name = subject.device.as_ref().or(grant.subject.device.as_ref());
            lets_write(rules, grant, address, name.unwrap_or(&unlisted()))
        })
    };
    let mut leaks = Vec::new();
    for (session, addresses) in live.chain(away) {
        let (named, others): (Vec<_>, Vec<_>) =
            (addresses.into_iter()).partition(|address| subject.clients.contains(address));
        if !named.is_empty() {
            let others = others.into_iter().filter(may_write);
            leaks.extend(others.map(|a| format!("from {a}, another address of session {session}")));
        }
    }
    leaks
}

/// How the clients of `subject` may write its device under `rules`, by way of other subjects.
///
/// `server` is from before the change, which closes the paths that show whose address is whose.
pub fn find(host: &Host, server: &Server, rules: &[Rule], subject: &Subject) -> BTreeSet<String> {
    let by_name = by_name(&SearchPath::new(host, server), rules, subject);
    let by_address = by_address(server, rules, subject);
    by_name.into_iter().chain(by_address).collect()
}
