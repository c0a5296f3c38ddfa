// SPDX-License-Identifier: GPL-2.0

//! The kernel's log, of both machines.

use std::cell::RefCell;

thread_local! {
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn add(module: &str, text: &str) {
    LINES.with_borrow_mut(|lines| lines.push(format!("{module}: {}", text.trim_end())));
}

pub(crate) fn forget_log() {
    LINES.take();
}

/// Whether some line has the parts of `pattern`, in their order. A `*` separates them.
pub(crate) fn logged(pattern: &str) -> bool {
    let matches = |line: &String| {
        let mut parts = pattern.split('*');
        (parts.try_fold(&line[..], |rest, part| Some(rest.split_once(part)?.1))).is_some()
    };
    LINES.with_borrow(|lines| lines.iter().any(matches))
}

#[track_caller]
pub(crate) fn expect_logged(pattern: &str) {
    assert!(logged(pattern), "no '{pattern}' in {:#?}", LINES.take());
}
