// SPDX-License-Identifier: GPL-2.0

//! One transport, as SUNRPC calls it.

use crate::{
    dial::Cause,
    owner::{self, Conn},
    params, pool,
    proto::{terms::Terms, PLAIN_HEADER},
    shared::Shared,
};
use base::{
    prelude::*,
    thread::{without_io, Thread},
};
use kernel::seq_file::SeqFile;
use sunrpc::{Call, Connecting, Outgoing, Statistics, Transport, Xprt};

pub(crate) struct Rdma {
    shared: Arc<Shared<Conn>>,
    _owner: Thread,
}

impl Transport for Rdma {
    const IDENT: i32 = 256;
    const NETIDS: [&'static CStr; 2] = [c"rdma", c"rdma6"];
    const MAX_PAYLOAD: usize = pool::MAX_PAYLOAD;

    fn slots() -> usize {
        params::slots.get() as usize
    }

    fn new(xprt: Arc<Xprt>) -> Result<Self> {
        let shared = Shared::<Conn>::new(xprt)?;
        let owned = shared.clone();
        // Writeback may be waiting for the connection.
        let run = move || without_io(|| owner::run(&owned));
        Ok(Self {
            shared,
            _owner: Thread::spawn(fmt!("rpcrdma"), run)?,
        })
    }

    fn connect(&self, connecting: Connecting) {
        self.shared.commands.lock().connect = Some(connecting);
        self.shared.bell.ring();
    }

    fn close(&self) {
        let cause = Cause::new(ECANCELED, "closed by request");
        self.shared.with(|exchange| exchange.health.fail(cause));
    }

    fn send(&self, call: Call<'_>) -> Result {
        // The call is dropped under the lock, so its reply can always be claimed.
        let sent = self.shared.with(|exchange| exchange.send(call));
        sent.unwrap_or(Err(ENOTCONN))
    }

    fn answer(&self, answer: Outgoing<'_>) -> Result {
        let sent = self.shared.with(|exchange| exchange.answer(&answer));
        sent.unwrap_or(Err(ENOTCONN))
    }

    fn recall(&self, slot: usize) {
        // A connection that has failed gives everything back by itself.
        self.shared.with(|exchange| exchange.invalidate(slot));
    }

    fn callback_limit(&self) -> usize {
        let terms = self.shared.with(|exchange| exchange.terms);
        let terms = terms.unwrap_or(Terms::LEAST);
        terms.send.min(terms.receive) - PLAIN_HEADER
    }

    fn show(&self, statistics: &Statistics, file: &SeqFile) {
        self.shared.counters.show(statistics, file);
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        // No attempt is under way, since that holds off the transport's destruction.
        self.shared.commands.lock().stop = true;
        self.close();
        self.shared.bell.ring();
    }
}
