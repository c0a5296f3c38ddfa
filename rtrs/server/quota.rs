// SPDX-License-Identifier: GPL-2.0

//! One limit of a server, of which no client can take all.

use base::prelude::*;
use rtrs::proto::{address::Address, host::Host};

/// How long a client may take again what it has had: the default wait of a disk for its server.
const MEMORY_MS: u64 = 600_000;

/// Whose share something counts against.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Account {
    /// A client that has no name.
    Address(Address),
    /// All paths of one that has proved its name.
    Host(Host),
}

#[derive(Clone, Copy, Default)]
struct Holding {
    now: u64,
    /// The most that it has had lately.
    peak: u64,
    released_at: u64,
}

#[derive(Default)]
struct Holdings {
    total: u64,
    clients: RBTree<Account, Holding>,
    aged_at: u64,
}

impl Holdings {
    /// Forgets what was given back long ago. It looks at every client, so it does that rarely.
    fn age(&mut self, now: u64) {
        if now < self.aged_at + MEMORY_MS / 10 {
            return;
        }
        self.aged_at = now;
        for holding in self.clients.values_mut() {
            if now >= holding.released_at + MEMORY_MS {
                holding.peak = holding.now;
            }
        }
        let mut next = self.clients.keys().next().copied();
        while let Some(cursor) = next.and_then(|client| self.clients.cursor_lower_bound(&client)) {
            let (&client, &Holding { peak, .. }) = cursor.current();
            next = cursor.peek_next().map(|(client, _)| *client);
            if peak == 0 {
                self.clients.remove(&client);
            }
        }
    }
}

/// Counts what each client holds of something.
///
/// The last eighth of the limit goes only to a client that holds less than what is still free,
/// or that takes again what it had before an outage.
#[pin_data]
pub struct Quota {
    #[pin]
    holdings: Mutex<Holdings>,
}

/// Counts against a [`Quota`] until it is dropped. That sleeps, and so do its calls.
pub struct Charge {
    quota: Arc<Quota>,
    client: Account,
    amount: u64,
}

impl Quota {
    /// Makes one of which nothing is taken.
    pub fn new() -> Result<Arc<Self>> {
        let holdings = new_mutex!(Holdings::default());
        Arc::pin_init(pin_init!(Self { holdings <- holdings }), GFP_KERNEL)
    }

    /// A charge of nothing, for `client`.
    pub fn account(self: &Arc<Self>, client: Account) -> Charge {
        Charge {
            quota: self.clone(),
            client,
            amount: 0,
        }
    }
}

impl Charge {
    /// Adds `amount`, of which `credit` takes the place of a charge that is about to end.
    ///
    /// Returns false if that would pass `limit`, or the client's share of it.
    pub fn add(&mut self, amount: u64, credit: u64, limit: u64) -> Result<bool> {
        let holdings = &mut *self.quota.holdings.lock();
        holdings.age(now_ms());
        let Holdings { total, clients, .. } = holdings;
        let mut own = clients.get(&self.client).copied().unwrap_or_default();
        let kept = own.now.saturating_sub(credit);
        let free = limit.saturating_sub(total.saturating_sub(credit));
        let fits = |left| left >= limit / 8 || kept < free || kept + amount <= own.peak;
        if !free.checked_sub(amount).is_some_and(fits) {
            return Ok(false);
        }
        (own.now, own.peak) = (own.now + amount, own.peak.max(kept + amount));
        clients.try_create_and_insert(self.client, own, GFP_KERNEL)?;
        *total += amount;
        self.amount += amount;
        Ok(true)
    }

    /// Gives back all but `amount`.
    pub(crate) fn keep(&mut self, amount: u64) {
        self.subtract(self.amount.saturating_sub(amount));
    }

    /// Gives `amount` back.
    pub fn subtract(&mut self, amount: u64) {
        let amount = amount.min(self.amount);
        let Holdings { total, clients, .. } = &mut *self.quota.holdings.lock();
        (self.amount, *total) = (self.amount - amount, *total - amount);
        if let Some(own) = clients.get_mut(&self.client) {
            (own.now, own.released_at) = (own.now.saturating_sub(amount), now_ms());
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.subtract(self.amount);
    }
}
