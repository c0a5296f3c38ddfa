// SPDX-License-Identifier: GPL-2.0

//! Changing the lists in the text of the configuration file, and nothing else there.

use toml_edit::{
    Array, ArrayOfTables, Decor, DocumentMut, Item, RawString, Table, TableLike, Value,
};

const BOM: &str = "\u{feff}";

fn raw(text: Option<&RawString>) -> &str {
    text.and_then(RawString::as_str).unwrap_or_default()
}

/// The comments in `decor`, as whole lines.
fn comments(decor: &Decor) -> String {
    let lines = [decor.prefix(), decor.suffix()].map(|text| raw(text).lines());
    let lines = lines.into_iter().flatten().map(str::trim);
    let lines = lines.filter(|line| !line.is_empty());
    lines.map(|line| format!("{line}\n")).collect()
}

/// The comments on the lines of an entry, and between those.
fn comments_in(entry: &dyn TableLike) -> String {
    let keys = entry
        .iter()
        .filter_map(|(name, _)| entry.get_key_value(name));
    let decors =
        keys.flat_map(|(key, item)| [Some(key.leaf_decor()), item.as_value().map(|v| v.decor())]);
    decors.flatten().map(comments).collect()
}

/// What stays of a table that goes: the text above it, and its comments.
fn remains(entry: &Table) -> String {
    let beside = Decor::new("", raw(entry.decor().suffix()));
    let text = raw(entry.decor().prefix()).to_owned() + &comments(&beside) + &comments_in(entry);
    match text.contains('#') {
        true => text,
        false => String::new(),
    }
}

/// Calls `visit` for each table that has a header.
fn each_header(table: &mut Table, visit: &mut impl FnMut(&mut Table)) {
    if !table.is_implicit() && !table.is_dotted() {
        visit(table);
    }
    for (_, item) in table.iter_mut() {
        match item {
            Item::Table(table) => each_header(table, visit),
            Item::ArrayOfTables(tables) => tables.iter_mut().for_each(|t| each_header(t, visit)),
            Item::None | Item::Value(_) => {}
        }
    }
}

fn last_position(document: &mut DocumentMut) -> isize {
    let mut last = 0;
    each_header(document, &mut |table| {
        last = last.max(table.position().unwrap_or(0));
    });
    last
}

/// Puts `text` where the table at `position` was: above the next one, or at the end.
fn leave(document: &mut DocumentMut, position: isize, text: &str) {
    let mut next = isize::MAX;
    each_header(document, &mut |table| {
        let later = table.position().filter(|&own| own > position);
        next = next.min(later.unwrap_or(next));
    });
    if next == isize::MAX {
        let trailing = format!("{text}{}", raw(Some(document.trailing())));
        return document.set_trailing(trailing);
    }
    each_header(document, &mut |table| {
        if table.position() == Some(next) {
            let prefix = format!("{text}{}", raw(table.decor().prefix()));
            table.decor_mut().set_prefix(prefix);
        }
    });
}

/// Readies `table` for the end of the file, below the comments that are there.
fn place_last(document: &mut DocumentMut, mut table: Table) -> Table {
    let mut above = raw(Some(document.trailing())).to_owned();
    document.set_trailing("");
    if !above.is_empty() && !above.ends_with('\n') {
        above.push('\n');
    }
    let is_first = above.is_empty() && document.is_empty();
    let has_gap = above.lines().last().is_some_and(|l| l.trim().is_empty());
    if !is_first && !has_gap {
        above.push('\n');
    }
    table.decor_mut().set_prefix(above);
    table.set_position(Some(last_position(document) + 1));
    table
}

/// For a list that is written as `name = [{ ... }]`.
fn remove_inline(array: &mut Array, index: usize) -> Option<()> {
    let gone = array.remove(index);
    let table = gone.as_inline_table()?;
    let within = Decor::new(raw(Some(table.trailing())), raw(gone.decor().suffix()));
    let text = raw(gone.decor().prefix()).to_owned() + &comments_in(table) + &comments(&within);
    if !text.contains('#') {
        return Some(());
    }
    // What follows a comment must begin on a new line.
    let join = |rest: &str| match rest.trim_start_matches([' ', '\t']).starts_with('\n') {
        true => format!("{}{rest}", text.trim_end()),
        false => format!("{}\n{rest}", text.trim_end()),
    };
    match array.get_mut(index).map(|next| next.decor_mut()) {
        Some(decor) => decor.set_prefix(join(raw(decor.prefix()))),
        None => array.set_trailing(join(raw(Some(array.trailing())))),
    }
    Some(())
}

fn push_inline(array: &mut Array, entry: Table) {
    // The end of the last line, with any comment, goes before the new entry.
    let mut end = raw(Some(array.trailing())).to_owned();
    let mut indent = String::from("    ");
    if let Some(last) = array.iter_mut().last().map(|last| last.decor_mut()) {
        end.insert_str(0, raw(last.suffix()));
        last.set_suffix("");
        if let Some((_, own)) = raw(last.prefix()).rsplit_once('\n') {
            indent = own.into();
        }
    }
    let (prefix, trailing) = match end.rsplit_once('\n') {
        Some((lines, rest)) => (format!("{lines}\n{indent}"), format!("\n{rest}")),
        None => (if array.is_empty() { "" } else { " " }.into(), end),
    };
    let mut table = entry.into_inline_table();
    *table.decor_mut() = Decor::new(prefix, "");
    array.push_formatted(table.into());
    array.set_trailing(trailing);
}

/// A list of tables.
#[derive(Clone, Copy)]
pub enum List {
    /// The one of that name in `[server]`.
    Server(&'static str),
    Sessions,
    /// That of the session with this index.
    Disks(usize),
}

/// Each method gives `None` if the text has a form that it cannot keep.
pub struct Text {
    document: DocumentMut,
    // The library writes neither a BOM nor CRLF back.
    bom: &'static str,
    newline: &'static str,
}

impl Text {
    pub fn parse(text: &str) -> Option<Self> {
        let (bom, body) = text.strip_prefix(BOM).map_or(("", text), |b| (BOM, b));
        Some(Self {
            document: body.replace("\r\n", "\n").parse().ok()?,
            bom,
            newline: if body.contains("\r\n") { "\r\n" } else { "\n" },
        })
    }

    pub fn render(&self) -> String {
        format!("{}{}", self.bom, self.document).replace('\n', self.newline)
    }

    /// Makes an empty one if need be, in the form that its place allows.
    fn list(&mut self, list: List) -> Option<&mut Item> {
        let (name, parent, is_inline): (_, &mut dyn TableLike, _) = match list {
            List::Sessions => ("session", self.document.as_table_mut(), false),
            List::Disks(index) => {
                let is_inline = self.list(List::Sessions)?.is_array();
                ("disk", self.entry(List::Sessions, index)?, is_inline)
            }
            List::Server(name) => {
                if !self.document.contains_key("server") {
                    let server = place_last(&mut self.document, Table::new());
                    self.document.insert("server", server.into());
                }
                let server = self.document.get_mut("server")?;
                let is_inline = server.is_inline_table();
                (name, server.as_table_like_mut()?, is_inline)
            }
        };
        Some(parent.entry(name).or_insert(match is_inline {
            true => Item::Value(Array::new().into()),
            false => ArrayOfTables::new().into(),
        }))
    }

    pub fn entry(&mut self, list: List, index: usize) -> Option<&mut dyn TableLike> {
        match self.list(list)? {
            Item::ArrayOfTables(tables) => Some(tables.get_mut(index)?),
            other => Some(
                other
                    .as_array_mut()?
                    .get_mut(index)?
                    .as_inline_table_mut()?,
            ),
        }
    }

    pub fn set(&mut self, list: List, index: usize, name: &str, mut value: Value) -> Option<()> {
        let entry = self.entry(list, index)?;
        match entry.get_mut(name).and_then(Item::as_value_mut) {
            Some(old) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            None => _ = entry.insert(name, Item::Value(value)),
        }
        Some(())
    }

    pub fn push(&mut self, list: List, mut entry: Table) -> Option<()> {
        if let Some(array) = self.list(list)?.as_array_mut() {
            push_inline(array, entry);
            return Some(());
        }
        match list {
            // Without a position, it follows the last table of its session.
            List::Disks(_) => entry.decor_mut().set_prefix("\n"),
            _ => entry = place_last(&mut self.document, entry),
        }
        self.list(list)?.as_array_of_tables_mut()?.push(entry);
        Some(())
    }

    pub fn remove(&mut self, list: List, index: usize) -> Option<()> {
        let tables = match self.list(list)? {
            Item::ArrayOfTables(tables) => tables,
            other => return remove_inline(other.as_array_mut()?, index),
        };
        let mut left = Vec::new();
        each_header(tables.get_mut(index)?, &mut |table| {
            left.push((table.position(), remains(table)));
        });
        tables.remove(index);
        for (position, text) in left.into_iter().rev() {
            let server = self.document.get_mut("server").and_then(Item::as_table_mut);
            let is_empty = |item: &Item| item.as_array_of_tables().is_some_and(|it| it.is_empty());
            let is_lost = |it: &&mut Table| it.is_implicit() && it.iter().all(|(_, i)| is_empty(i));
            if let Some(server) = server.filter(is_lost) {
                // Without its header, the file would seem to have lost the table.
                server.set_implicit(false);
                server.set_position(position);
                if !text.is_empty() {
                    server.decor_mut().set_prefix(text);
                }
            } else if !text.is_empty() {
                leave(&mut self.document, position?, &text);
            }
        }
        Some(())
    }
}
