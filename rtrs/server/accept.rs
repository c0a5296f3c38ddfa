// SPDX-License-Identifier: GPL-2.0

//! Listening, and the answer to each connection request.

use crate::{
    directory::{Directory, Service},
    limits,
    link::{Link, BARRED},
    owner, params,
    setup::Setup,
};
use base::{prelude::*, thread::without_io};
use core::net::Ipv6Addr;
use rdma::{Acceptor, ConnectRequest, Listener, SocketAddress};
use rtrs::{
    proto::{
        connect::{self, Accept, Features, Request},
        Violation,
    },
    Cause, Ends,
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
            let listening = Listener::new(address, server.directory.clone())
                .inspect_err(|error| pr_err!("cannot listen on port {}: {:?}\n", port, error));
            *listener = Some(listening?);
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
    let addresses = [client, server].map(Ends::address);
    if request.cid == 0 {
        let handler = directory.begin_attempt(&request);
        if handler.is_some_and(|handler| !handler.admits(Ends::address(client))) {
            return Err(BARRED);
        }
    }
    let terms = Accept {
        geometry: limits::geometry()?,
        max_header_size: PAGE_SIZE as u32,
        new_keys: params::always_invalidate.get(),
        features: (request.features).shared_with(Features::all(params::extensions.get())),
    };
    let create = || {
        let domain = incoming.new_domain()?;
        let link = Link::new(request, terms, Ends::new(client, server, &domain))?;
        Setup::new(link, domain)
    };
    let spawn = |setup| owner::spawn(directory.clone(), setup);
    let setup = directory.link_for(&request, &terms, addresses, create, spawn)?;
    let link = &setup.link;
    if request.connections != link.request.connections {
        return Err(Violation("the number of connections has changed").into());
    }
    // Access is granted by the path's address, so all of its connections must come from there.
    if addresses != link.addresses() {
        return Err(Violation("connections of one path between different addresses").into());
    }
    setup.accept(incoming, request.cid)
}
