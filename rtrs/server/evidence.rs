// SPDX-License-Identifier: GPL-2.0

//! What a link gathers for its proof, connection by connection.

use base::prelude::*;
use rtrs::proto::{
    host::Host,
    proof::{Claim, Exchange},
    Violation,
};

pub(crate) struct Evidence {
    /// By connection number.
    exchanges: KVVec<Option<(Exchange, Option<Claim>)>>,
    claims: usize,
}

impl Evidence {
    pub(crate) fn new(connections: usize) -> Result<Self> {
        Ok(Self {
            exchanges: KVVec::from_elem(None, connections, GFP_KERNEL)?,
            claims: 0,
        })
    }

    /// Connection `cid` is about to be accepted.
    pub(crate) fn open(&mut self, cid: u16, exchange: Exchange) {
        if let Some(place) = self.exchanges.get_mut(usize::from(cid)) {
            *place = Some((exchange, None));
        }
    }

    /// Takes the one message that connection `cid` may send before the verdict.
    pub(crate) fn add(&mut self, cid: u16, message: &[u8]) -> Result<(), Violation> {
        let Some(Some((_, place @ None))) = self.exchanges.get_mut(usize::from(cid)) else {
            return Err(Violation("message before the proof"));
        };
        *place = Some(Claim::decode(message)?);
        self.claims += 1;
        Ok(())
    }

    /// Whether every connection has made its claim.
    pub(crate) fn is_complete(&self) -> bool {
        self.claims == self.exchanges.len()
    }

    /// The host that the first claim names.
    pub(crate) fn host(&self) -> Option<Host> {
        self.claims().next().map(|(_, claim)| claim.host)
    }

    pub(crate) fn claims(&self) -> impl Iterator<Item = (&Exchange, &Claim)> {
        let all = self.exchanges.iter().flatten();
        all.filter_map(|(exchange, claim)| Some((exchange, claim.as_ref()?)))
    }
}
