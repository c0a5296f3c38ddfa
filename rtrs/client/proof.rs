// SPDX-License-Identifier: GPL-2.0

//! The client's half of the proof, which comes before it opens any memory to the server.

use crate::{
    conn::Phase,
    connect::{self, Connections, Plan, UNPROVED},
};
use base::prelude::*;
use rdma::{Direction, DmaBuffer};
use rtrs::{
    proto::{
        proof::{Claim, Nonce, Role, Verdict},
        Millis,
    },
    Cause, Key,
};

/// How often the connections without interrupts are looked at.
const POLL: Millis = 1;

const FALSE_PROOF: Cause = Cause::with_text(EBADE, UNPROVED, "it does not know this host's secret");
const SILENCE: Cause = Cause::with_text(EBADE, UNPROVED, "it stays silent");

impl Connections {
    /// Proves every connection, and has the server do the same. Returns the key that it has used.
    pub(crate) fn prove<'k>(
        &self,
        plan: &Plan<'_>,
        keys: &'k [Arc<Key>; 2],
    ) -> Result<&'k Key, Cause> {
        let (count, [first, second]) = (self.list.len(), keys);
        let (host, ends) = (first.host, [self.ends.client, self.ends.server]);
        let mut nonces = KVVec::from_elem(Nonce::default(), count, GFP_KERNEL)?;
        let buffers = DmaBuffer::many(&self.domain, count, Claim::LEN, Direction::Outgoing)?;
        let each = self.list.iter().zip(&self.exchanges);
        for (((connection, exchange), nonce), buffer) in each.zip(&mut *nonces).zip(buffers) {
            base::random::fill_seeded(nonce)?;
            let statement = exchange.statement(Role::Client, &host, ends, nonce);
            let macs = [
                first.secret.sign(&statement)?,
                second.secret.sign(&statement)?,
            ];
            let nonce = *nonce;
            buffer
                .whole()
                .write(&Claim { host, nonce, macs }.encode())?;
            (self.health).post(connection.queue_pair(), 1, plan.timeout.into(), |queue| {
                queue.send(buffer.whole(), None)
            })?;
        }

        let deadline = now_ms().saturating_add(plan.timeout.into());
        let mut used = first;
        for (cid, (exchange, nonce)) in self.exchanges.iter().zip(&nonces).enumerate() {
            let mac = match self.await_verdict(plan, cid, deadline)? {
                Verdict::Proved(mac) => mac,
                Verdict::Refused(errno) => return Err(connect::refusal(errno)),
            };
            let statement = exchange.statement(Role::Server, &host, ends, nonce);
            if cid == 0 && !first.secret.has_signed(&statement, &mac) {
                used = second;
            }
            if !used.secret.has_signed(&statement, &mac) {
                return Err(FALSE_PROOF);
            }
        }
        Ok(used)
    }

    fn await_verdict(
        &self,
        plan: &Plan<'_>,
        cid: usize,
        deadline: Millis,
    ) -> Result<Verdict, Cause> {
        let queue_pair = self.list.get(cid).ok_or(EINVAL)?.queue_pair();
        loop {
            // A server that refuses then closes, and its reason is the better one.
            let health = self.health.check();
            queue_pair.poll(1);
            let verdict = queue_pair.with(|_, state| match state.phase {
                Phase::Proof(verdict) => verdict,
                Phase::Handshake(_) | Phase::Up(_) => None,
            });
            if let Some(verdict @ Verdict::Refused(_)) = verdict.flatten() {
                return Ok(verdict);
            }
            health?;
            match (verdict.flatten(), deadline.saturating_sub(now_ms())) {
                (Some(verdict), _) => return Ok(verdict),
                (None, 0) => return Err(SILENCE),
                (None, left) => {
                    (self.health.bell).wait(Some(if cid > plan.cpus { POLL } else { left }))
                }
            };
        }
    }
}
