// SPDX-License-Identifier: GPL-2.0

//! The lines by which an admin names an export, and the server's addresses.

use super::{clients::Clients, list::MAX_SERVER_ADDRESSES, name::Name, text};

/// Where a server can be reached.
pub type Addresses = [Option<Clients>; MAX_SERVER_ADDRESSES];

/// Parses a name without `*` or `..`, and then an absolute path, which may hold spaces.
pub fn parse_export(line: &[u8]) -> Option<(Name, Name)> {
    let (name, path) = text::word_and_rest(line);
    let is_plain = !name.contains(&b'*') && !name.windows(2).any(|pair| pair == b"..");
    let name = Name::new(name).filter(|name| is_plain && !name.same_path(&Name::default()))?;
    let path = Name::new(path).filter(|_| path.starts_with(b"/") && !path.contains(&b'\n'))?;
    Some((name, path))
}

/// Parses `none`, or at least one address.
pub fn parse_addresses(line: &[u8]) -> Option<Addresses> {
    let mut addresses = [None; MAX_SERVER_ADDRESSES];
    if !text::is_word(line, "none") {
        text::words(line).next()?;
        for (n, word) in text::words(line).enumerate() {
            *addresses.get_mut(n)? = Some(Clients::parse(word).filter(Clients::is_one)?);
        }
    }
    Some(addresses)
}
