// SPDX-License-Identifier: GPL-2.0

//! The run's one source of chance.

use core::cell::RefCell;

#[thread_local]
static RANDOM: RefCell<fastrand::Rng> = RefCell::new(fastrand::Rng::with_seed(0));

pub(super) fn seed(seed: u64) {
    RANDOM.borrow_mut().seed(seed);
}

/// A number below `limit`.
pub fn below(limit: u64) -> u64 {
    RANDOM.borrow_mut().u64(..limit)
}

/// True once in `odds` times.
pub fn one_in(odds: u64) -> bool {
    below(odds) == 0
}

/// A number up to `most`, as likely to be a thousandth of that as to be near it.
pub fn spread(most: u64) -> u64 {
    below(most + 1) >> below(11)
}

/// One of `choices`.
pub fn pick<T: Clone>(choices: &[T]) -> T {
    choices[below(choices.len() as u64) as usize].clone()
}
