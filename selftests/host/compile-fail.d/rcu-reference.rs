// SPDX-License-Identifier: GPL-2.0

//! E0521: a value under RCU cannot be kept beyond its read section

use base::sync::Rcu;

pub fn case(value: &Rcu<u32>) {
    let mut kept = None;
    #[cfg(not(broken))]
    value.read(|value| kept = value.copied());
    #[cfg(broken)]
    value.read(|value| kept = value);
    drop(kept);
}
