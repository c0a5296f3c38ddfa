// SPDX-License-Identifier: GPL-2.0

//! Changing the rules in the text of the configuration file, and nothing else there.

use rnbd_proto::allow::{Right, Rule};
use toml_edit::{
    value, Array, ArrayOfTables, Decor, DocumentMut, Item, RawString, Table, TableLike,
};

use crate::rules;

const BOM: &str = "\u{feff}";

fn raw(text: Option<&RawString>) -> &str {
    text.and_then(RawString::as_str).unwrap_or_default()
}

fn fields(rule: &Rule) -> Table {
    let [client, device, access] = rules::words(rule);
    let client = client.strip_prefix("ip:").unwrap_or(&client);
    Table::from_iter([("client", client), ("device", &device), ("access", &access)])
}

fn set_right(rule: &mut dyn TableLike, right: Right) -> Option<()> {
    let access = rule.get_mut("access")?;
    let old = access.as_value()?.clone();
    if !old.as_str()?.eq_ignore_ascii_case(right.keyword()) {
        *access = value(right.keyword());
        *access.as_value_mut()?.decor_mut() = old.decor().clone();
    }
    Some(())
}

/// The comments in `decor`, as whole lines.
fn comments(decor: &Decor) -> String {
    let lines = [decor.prefix(), decor.suffix()].map(|text| raw(text).lines());
    let lines = lines.into_iter().flatten().map(str::trim);
    let lines = lines.filter(|line| !line.is_empty());
    lines.map(|line| format!("{line}\n")).collect()
}

/// The comments on the lines of a rule, and between those.
fn comments_in(rule: &dyn TableLike) -> String {
    let keys = rule.iter().filter_map(|(name, _)| rule.get_key_value(name));
    let decors =
        keys.flat_map(|(key, item)| [Some(key.leaf_decor()), item.as_value().map(|v| v.decor())]);
    decors.flatten().map(comments).collect()
}

/// What stays of a `[[server.allow]]` table that goes: the text above it, and its comments.
fn remains(rule: &Table) -> String {
    let beside = Decor::new("", raw(rule.decor().suffix()));
    let text = raw(rule.decor().prefix()).to_owned() + &comments(&beside) + &comments_in(rule);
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

fn tables(document: &mut DocumentMut) -> Option<&mut ArrayOfTables> {
    let server = document.get_mut("server")?.as_table_mut()?;
    let allow = server.entry("allow").or_insert(ArrayOfTables::new().into());
    allow.as_array_of_tables_mut()
}

/// For rules that are written as `[[server.allow]]`.
fn edit_tables(document: &mut DocumentMut, fates: &[Option<Right>], new: &[&Rule]) -> Option<()> {
    if !document.contains_key("server") {
        let server = place_last(document, Table::new());
        document.insert("server", server.into());
    }
    // From the end, so that what several leave behind keeps its order.
    for (index, fate) in fates.iter().enumerate().rev() {
        let rules = tables(document)?;
        let rule = rules.get_mut(index)?;
        if let Some(right) = fate {
            set_right(rule, *right)?;
            continue;
        }
        let (position, text) = (rule.position()?, remains(rule));
        rules.remove(index);
        let was_last = rules.is_empty() && new.is_empty();
        let server = document.get_mut("server")?.as_table_mut()?;
        if was_last && server.is_implicit() {
            // Without its header, the file would seem to have lost the table.
            server.set_implicit(false);
            server.set_position(Some(position));
            if !text.is_empty() {
                server.decor_mut().set_prefix(text);
            }
        } else if !text.is_empty() {
            leave(document, position, &text);
        }
    }
    for rule in new {
        let table = place_last(document, fields(rule));
        tables(document)?.push(table);
    }
    Some(())
}

/// For rules that are written as `allow = [{ ... }]`.
fn edit_array(array: &mut Array, fates: &[Option<Right>], new: &[&Rule]) -> Option<()> {
    for (index, fate) in fates.iter().enumerate().rev() {
        if let Some(right) = fate {
            set_right(array.get_mut(index)?.as_inline_table_mut()?, *right)?;
            continue;
        }
        let gone = array.remove(index);
        let table = gone.as_inline_table()?;
        let within = Decor::new(raw(Some(table.trailing())), raw(gone.decor().suffix()));
        let text = raw(gone.decor().prefix()).to_owned() + &comments_in(table) + &comments(&within);
        if !text.contains('#') {
            continue;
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
    }
    for rule in new {
        // The end of the last line, with any comment, goes before the new rule.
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
        let mut table = fields(rule).into_inline_table();
        *table.decor_mut() = Decor::new(prefix, "");
        array.push_formatted(table.into());
        array.set_trailing(trailing);
    }
    Some(())
}

/// Returns `text`, whose rules are `old` in that order, with the rules `wanted`.
pub fn rewrite(text: &str, old: &[Rule], wanted: &[Rule]) -> Option<String> {
    let (before, after) = (rules::index(old), rules::index(wanted));
    let fate = |rule: &Rule| after.get(&rules::key(&rule.subject)).copied();
    let fates: Vec<_> = old.iter().map(fate).collect();
    let is_new = |rule: &&Rule| !before.contains_key(&rules::key(&rule.subject));
    let new: Vec<_> = wanted.iter().filter(is_new).collect();

    // The library writes neither a BOM nor CRLF back.
    let (bom, body) = text.strip_prefix(BOM).map_or(("", text), |b| (BOM, b));
    let mut document: DocumentMut = body.replace("\r\n", "\n").parse().ok()?;
    if let Some(server) = document
        .get_mut("server")
        .and_then(Item::as_inline_table_mut)
    {
        server.get_or_insert("allow", Array::new());
    }
    let server = document.get_mut("server").and_then(Item::as_table_like_mut);
    match server.and_then(|server| server.get_mut("allow")?.as_array_mut()) {
        Some(array) => edit_array(array, &fates, &new)?,
        None => edit_tables(&mut document, &fates, &new)?,
    }
    let newline = if body.contains("\r\n") { "\r\n" } else { "\n" };
    Some(format!("{bom}{document}").replace('\n', newline))
}
