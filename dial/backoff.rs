// SPDX-License-Identifier: GPL-2.0

//! The pause between attempts to connect. `rtrs/proto` compiles this file too, also for the host.

const FIRST_PAUSE_MS: u64 = 200;

/// The milliseconds to wait after that many `strikes`: none at first, then twice as long for each
/// further one up to `most`, less up to half by `random`.
pub fn pause(strikes: u32, most: u64, random: u32) -> u64 {
    let Some(doublings) = strikes.checked_sub(1) else {
        return 0;
    };
    let full = (FIRST_PAUSE_MS << doublings.min(20)).min(most);
    full - u64::from(random) % (full / 2 + 1)
}
