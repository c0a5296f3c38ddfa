// SPDX-License-Identifier: GPL-2.0

//! What the admin has given names to, and where the server says that it can be reached.

use crate::proto::{
    catalog::{parse_addresses, parse_export, Addresses},
    digest::Digest,
    name::Name,
    text,
};
use base::{prelude::*, sysfs::Lines};

#[derive(Default)]
pub(crate) struct Catalog {
    /// Each name with its device's path, by [`Name::path_digest`].
    exports: RBTree<Digest, (Name, Name)>,
    pub(crate) addresses: Addresses,
}

fn refuse(error: Error, why: &str) -> Error {
    base::err_limited!("{why}\n");
    error
}

impl Catalog {
    pub(crate) fn path_of(&self, name: &Name) -> Option<&Name> {
        Some(&self.exports.get(&name.path_digest())?.1)
    }

    /// The first name whose digest is at least `from`.
    pub(crate) fn first_from(&self, from: &Digest) -> Option<Name> {
        let cursor = self.exports.cursor_lower_bound(from)?;
        let (_, (name, _)) = cursor.current();
        Some(name.clone())
    }

    /// Takes a write to `export`.
    pub(crate) fn add(&mut self, input: &[u8]) -> Result {
        const FORM: &str = "export takes a name without * or .., and an absolute path on the same \
                            line, each of at most 254 bytes";
        let (name, path) = parse_export(input).ok_or_else(|| refuse(EINVAL, FORM))?;
        if self.path_of(&name).is_some_and(|old| !old.same_path(&path)) {
            return Err(refuse(EEXIST, "export: the name has another path"));
        }
        (self.exports).try_create_and_insert(name.path_digest(), (name, path), GFP_KERNEL)?;
        Ok(())
    }

    /// Takes a write to `unexport`.
    pub(crate) fn remove(&mut self, input: &[u8]) -> Result {
        let name = text::only_word(input).and_then(Name::new);
        let name = name.ok_or_else(|| refuse(EINVAL, "unexport takes a name"))?;
        let removed = self.exports.remove(&name.path_digest()).map(drop);
        removed.ok_or_else(|| refuse(ENOENT, "unexport: there is no such export"))
    }

    /// Takes a write to `addresses`.
    pub(crate) fn set_addresses(&mut self, input: &[u8]) -> Result {
        const FORM: &str = "addresses takes up to 16, each ip: or gid:, or none";
        self.addresses = parse_addresses(input).ok_or_else(|| refuse(EINVAL, FORM))?;
        Ok(())
    }

    /// The content of `ctl/exports`.
    pub(crate) fn list(&self, lines: &mut Lines) -> Result {
        (self.exports.values())
            .try_for_each(|(name, path)| writeln!(lines, "{} {}", name.word(), path.word()))
    }
}
