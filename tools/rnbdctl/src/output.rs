// SPDX-License-Identifier: GPL-2.0

//! Printing. Unlike `println!`, nothing here panics when the reader has gone.

use std::{
    fmt::Display,
    io::{self, Write},
};

use serde::Serialize;

use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

pub fn bytes(bytes: impl AsRef<[u8]>) -> Result {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes.as_ref())?;
    Ok(stdout.flush()?)
}

pub fn line(text: impl Display) -> Result {
    bytes(format!("{text}\n"))
}

/// Prints one document on one line.
pub fn json(value: &impl Serialize) -> Result {
    line(serde_json::to_string(value).map_err(Error::new)?)
}

pub fn complain(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "rnbdctl: {text}");
}

pub fn size(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    let value = bytes as f64 / (1u64 << (10 * power)) as f64;
    let digits = usize::from(value.fract() != 0.0);
    format!("{value:.digits$} {}", units[power as usize])
}

pub fn duration(ns: u64) -> String {
    match ns {
        ..1_000_000 => format!("{:.1} us", ns as f64 / 1e3),
        _ => format!("{:.1} ms", ns as f64 / 1e6),
    }
}

/// Lines up columns: the first `left` on the left, and the others on the right.
pub fn table(rows: &[Vec<String>], left: usize) -> Vec<String> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column).map(String::len))
            .max()
    };
    let widths: Vec<_> = (0..columns)
        .map(|column| width(column).unwrap_or(0))
        .collect();
    let pad = |(column, (cell, &width)): (usize, (&String, &usize))| match column < left {
        true => format!("{cell:<width$}"),
        false => format!("{cell:>width$}"),
    };
    rows.iter()
        .map(|row| {
            let cells: Vec<_> = row.iter().zip(&widths).enumerate().map(pad).collect();
            cells.join("  ").trim_end().to_owned()
        })
        .collect()
}
