// SPDX-License-Identifier: GPL-2.0

//! The server's half of the proof. Until it is over, a link belongs to no session.

use crate::{conn::Conn, directory::Service, evidence::Evidence, link::Link, setup::Connections};
use base::prelude::*;
use rdma::{Connection, Direction, DmaBuffer};
use rtrs::{
    proto::proof::{Role, Verdict},
    Cause, Key,
};

impl Evidence {
    /// Finds the one key that every connection has proved.
    pub(crate) fn judge(&self, link: &Link, service: &dyn Service) -> Result<Arc<Key>, Cause> {
        let host = self.host().ok_or(EINVAL)?;
        let keys = service.keys(host.as_bytes()).map_err(|error| match error {
            EAGAIN => Cause::new(error, "its host is not known yet"),
            _ => Cause::new(ENOKEY, "its host is not known"),
        })?;
        let proves = |key: &Key, choice: usize| {
            self.claims().all(|(exchange, claim)| {
                let statement =
                    exchange.statement(Role::Client, &host, link.addresses(), &claim.nonce);
                claim.host == host && key.secret.has_signed(&statement, &claim.macs[choice])
            })
        };
        let proved =
            (0..2).find_map(|choice| keys.iter().flatten().find(|key| proves(key, choice)));
        (proved.cloned()).ok_or(Cause::new(EKEYREJECTED, "it has not proved its host's key"))
    }

    /// Proves this end on every connection.
    pub(crate) fn answer(&self, link: &Link, key: &Key, to: &Connections) -> Result<(), Cause> {
        let buffers = DmaBuffer::many(&to.domain, to.all.len(), Verdict::LEN, Direction::Outgoing)?;
        let each = self.claims().zip(to.all.iter().flatten());
        for (((exchange, claim), connection), buffer) in each.zip(buffers) {
            let statement =
                exchange.statement(Role::Server, &key.host, link.addresses(), &claim.nonce);
            send(
                connection,
                &buffer,
                Verdict::Proved(key.secret.sign(&statement)?),
            )?;
        }
        Ok(())
    }
}

/// Tells the client why its path is not let in.
pub(crate) fn refuse(to: &Connections, error: Error) -> Result {
    let buffer = DmaBuffer::new(&to.domain, Verdict::LEN, Direction::Outgoing)?;
    let first = to.all.iter().flatten().next().ok_or(EINVAL)?;
    send(first, &buffer, Verdict::Refused(-error.to_errno() as u16))
}

/// It is the connection's first message, so there is room.
fn send(connection: &Connection<Conn>, buffer: &DmaBuffer, verdict: Verdict) -> Result {
    buffer.whole().write(&verdict.encode())?;
    let sent = (connection.queue_pair()).with(|queue, _| queue.send(buffer.whole(), None));
    sent.ok_or(ENOTCONN)?
}
