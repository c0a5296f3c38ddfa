// SPDX-License-Identifier: GPL-2.0

//! Words and numbers in what an admin writes to sysfs.

/// Why a word is not a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadNumber {
    /// It holds something other than digits.
    Syntax,
    /// It does not fit 64 bits.
    Range,
}

/// Some programs also write their string's final NUL.
fn trim(mut line: &[u8]) -> &[u8] {
    while let [rest @ .., 0] = line {
        line = rest;
    }
    line.trim_ascii()
}

/// Splits a line at runs of white space.
pub fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    (trim(line).split(u8::is_ascii_whitespace)).filter(|word| !word.is_empty())
}

/// Returns the first word of a line and what follows it, either of which may be empty.
pub fn word_and_rest(line: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = trim(line).splitn(2, u8::is_ascii_whitespace);
    (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default().trim_ascii(),
    )
}

/// Returns the word of a line that has exactly one.
pub fn only_word(line: &[u8]) -> Option<&[u8]> {
    let mut words = words(line);
    words.next().filter(|_| words.next().is_none())
}

/// Whether `line` holds just `word`, in any letter case.
pub fn is_word(line: &[u8], word: &str) -> bool {
    only_word(line).is_some_and(|only| only.eq_ignore_ascii_case(word.as_bytes()))
}

/// Whether `line` holds just the word `yes`, or else just `no`, in any letter case.
pub fn either(line: &[u8], yes: &str, no: &str) -> Option<bool> {
    (is_word(line, yes) || is_word(line, no)).then(|| is_word(line, yes))
}

/// Splits at the first `separator`.
pub fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let mut parts = text.splitn(2, |&byte| byte == separator);
    Some((parts.next()?, parts.next()?))
}

/// Removes `prefix`, in any letter case, from the start of `text`.
pub fn strip_keyword<'a>(text: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// Parses a decimal number.
pub fn decimal(word: &[u8]) -> Result<u64, BadNumber> {
    digits(word, 10)
}

/// Parses a number as C writes it: decimal, octal after `0`, or hexadecimal after `0x`.
pub fn number(word: &[u8]) -> Result<u64, BadNumber> {
    match word.strip_prefix(b"+").unwrap_or(word) {
        [b'0', b'x' | b'X', rest @ ..] => digits(rest, 16),
        word @ [b'0', ..] => digits(word, 8),
        word => digits(word, 10),
    }
}

fn digits(word: &[u8], radix: u32) -> Result<u64, BadNumber> {
    if word.is_empty() {
        return Err(BadNumber::Syntax);
    }
    word.iter().try_fold(0u64, |value, &byte| {
        let digit = char::from(byte).to_digit(radix).ok_or(BadNumber::Syntax)?;
        value
            .checked_mul(radix.into())
            .and_then(|value| value.checked_add(digit.into()))
            .ok_or(BadNumber::Range)
    })
}
