// SPDX-License-Identifier: GPL-2.0

//! What `bindings/trace/event.rs` needs to put the drivers' events into the trace of a run.

use core::fmt::Display;

pub use kernel::trace::if_on;

pub const RTRS_CLT_CONNECTING: u32 = 0;
pub const RTRS_CLT_RECONNECTING: u32 = 2;
pub const RTRS_CLT_CONNECTED: u32 = 3;
pub const RTRS_CLT_CLOSING: u32 = 4;
pub const RTRS_CLT_CLOSED: u32 = 5;
pub const RTRS_CLT_DEAD: u32 = 6;
pub const RTRS_SRV_CONNECTED: u32 = 1;
pub const RTRS_SRV_CLOSING: u32 = 2;

pub fn print(event: &str, texts: &[&dyn Display], numbers: &[(&str, i128)]) {
    let texts = texts.iter().map(|text| text.to_string());
    let numbers = numbers.iter().map(|(name, n)| format!("{name}={n}"));
    let fields: Vec<_> = texts.chain(numbers).collect();
    kernel::note!("{event}: {}", fields.join(" "));
}
