// SPDX-License-Identifier: GPL-2.0

//! Listening, and the answer to each connection request.

use crate::{conn::Conn, directory::Directory, link::Link, params, path::BARRED, Service};
use base::linux::{page::PAGE_SIZE, prelude::*, sync::Arc};
use base::thread::without_io;
use core::net::Ipv6Addr;
use rdma::{Acceptor, Config, ConnectRequest, Listener, Polling, SocketAddress};
use rtrs::{
    proto::{
        connect::{self, Accept, Features, Request},
        info,
        io::{Descriptor, Fence},
        Violation,
    },
    Cause, Ends, SEND_DEPTH,
};

/// Serves RTRS sessions on one port. Dropping it closes them all, and sleeps.
pub struct Server {
    listeners: [Option<Listener<Directory>>; 2],
    directory: Arc<Directory>,
}

impl Server {
    /// Listens on every IP address and GID of the initial network namespace, present or future.
    pub fn listen(port: u16, service: Arc<dyn Service>) -> Result<Self> {
        let mut server = Self {
            listeners: [None, None],
            directory: Directory::new(service)?,
        };
        let any_ip = SocketAddress::Ip((Ipv6Addr::UNSPECIFIED, port).into());
        let addresses = [any_ip, SocketAddress::Gid([0; 16], port)];
        for (listener, address) in server.listeners.iter_mut().zip(addresses) {
            let listening = Listener::new(address, server.directory.clone());
            *listener = Some(listening.inspect_err(|error| {
                pr_err!("cannot listen on port {}: {:?}\n", port, error);
            })?);
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.listeners = [None, None];
        self.directory.close();
    }
}

impl Acceptor for Directory {
    fn request(this: &Arc<Self>, request: &mut ConnectRequest<'_>) {
        let Ok((server, client)) = request.ends() else {
            return;
        };
        // A client on this very host may need the connection to write its dirty pages out.
        if let Err(cause) = without_io(|| answer(this, request, client, server)) {
            base::warn_limited!("refused {}: {}\n", Ends::address(client), cause);
            // A failed accept has rejected already.
            let _ = request.reject(&connect::encode_reject(-cause.error.to_errno() as u16));
        }
    }
}

fn answer(
    directory: &Arc<Directory>,
    incoming: &mut ConnectRequest<'_>,
    client: SocketAddress,
    server: SocketAddress,
) -> Result<(), Cause> {
    let request = Request::decode(incoming.private_data())?;
    let addresses = (Ends::address(client), Ends::address(server));
    if request.cid == 0 {
        let session = directory.begin_attempt(&request);
        if session.is_some_and(|session| !session.handler.admits(addresses.0)) {
            return Err(BARRED);
        }
    }
    let terms = Accept {
        geometry: crate::geometry()?,
        max_header_size: PAGE_SIZE as u32,
        new_keys: params::always_invalidate.get(),
        features: (request.features).shared_with(Features::all(params::extensions.get())),
    };
    let link = Directory::link_for(directory, &request, &terms, addresses, || {
        let domain = incoming.new_domain()?;
        Link::new(request, terms, Ends::new(client, server, &domain), domain)
    })?;
    if request.connections != link.request.connections {
        return Err(Violation("the number of connections has changed").into());
    }
    // Access is granted by the path's address, so all of its connections must come from there.
    if addresses != (link.ends.client, link.ends.server) {
        return Err(Violation("connections of one path between different addresses").into());
    }

    let mut parts = link.parts.lock();
    let parts =
        Option::as_mut(&mut parts).ok_or(Cause::new(ECONNRESET, "the path is past connecting"))?;
    let Some(place @ None) = parts.connections.get_mut(usize::from(request.cid)) else {
        return Err(Violation("connection number is taken").into());
    };
    let mut config = Config::new(&parts.domain, Polling::Workqueue);
    config.send_depth = SEND_DEPTH;
    config.receive_depth = link.depth();
    config.vector = link.id as usize + usize::from(request.cid);
    let accepted = Conn::new(link.clone(), request.cid).and_then(|(conn, state)| {
        let connection =
            incoming.accept(&config, link.clone(), conn, state, &link.terms.encode())?;
        let connection = place.insert(connection);
        match request.cid {
            0 => connection.receive(
                info::REQUEST_LEN + link.mailboxes() * Descriptor::LEN,
                Fence::LEN,
            ),
            _ => connection.receive(0, 0),
        }
    });
    accepted
        .map_err(Cause::from)
        .inspect_err(|cause| link.health.fail(*cause))
}
