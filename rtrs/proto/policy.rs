// SPDX-License-Identifier: GPL-2.0

//! Chooses the path for a request.

/// A session's multipath policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Each CPU takes the paths in turn.
    RoundRobin = 0,
    /// The path with the fewest requests in flight.
    #[default]
    MinInflight = 1,
    /// The path whose last heartbeat returned soonest.
    MinLatency = 2,
}

impl Policy {
    const ALL: [Self; 3] = [Self::RoundRobin, Self::MinInflight, Self::MinLatency];

    /// The policy with that number.
    pub fn from_number(number: u32) -> Option<Self> {
        Self::ALL.get(number as usize).copied()
    }

    /// Its name and its initials.
    pub const fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::RoundRobin => ("round-robin", "RR"),
            Self::MinInflight => ("min-inflight", "MI"),
            Self::MinLatency => ("min-latency", "ML"),
        }
    }

    /// Parses a number, the initials, or text that starts with the name, in any letter case.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = text.trim_ascii();
        if let Some(number) = core::str::from_utf8(text).ok().and_then(|t| t.parse().ok()) {
            return Self::from_number(number);
        }
        Self::ALL.into_iter().find(|policy| {
            let (name, initials) = policy.names();
            let start = text.get(..name.len()).unwrap_or_default();
            start.eq_ignore_ascii_case(name.as_bytes())
                || text.eq_ignore_ascii_case(initials.as_bytes())
        })
    }

    /// Picks one of the connected `paths`; the earliest wins a tie. `turn` counts this CPU's calls.
    pub fn choose<P>(self, paths: &[P], turn: impl FnOnce() -> usize) -> Option<&P>
    where
        P: core::ops::Deref<Target: Load>,
    {
        match (self, paths) {
            (_, [] | [_]) => paths.first(),
            (Self::RoundRobin, _) => paths.get(turn() % paths.len()),
            (Self::MinInflight, _) => paths.iter().min_by_key(|path| path.inflight()),
            (Self::MinLatency, _) => paths.iter().min_by_key(|path| path.latency()),
        }
    }
}

/// What the policies know of a path.
pub trait Load {
    /// Its requests in flight.
    fn inflight(&self) -> usize;
    /// The round trip of its last heartbeat.
    fn latency(&self) -> u64;
}
