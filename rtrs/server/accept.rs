// SPDX-License-Identifier: GPL-2.0

//! Listening, and the answer to each connection request.

use crate::{
    directory::{Directory, Service},
    limits,
    link::Link,
    owner, params,
    setup::Setup,
};
use base::{prelude::*, thread::without_io, work::WorkQueue};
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
    /// For IP addresses and for GIDs.
    listeners: Option<[Listener<Reception>; 2]>,
    reception: Arc<Reception>,
}

/// What the listeners share.
struct Reception {
    directory: Arc<Directory>,
    /// Runs the links' owners. Dropping it waits for them.
    owners: WorkQueue,
}

impl Server {
    /// Listens on every IP address and GID of the initial network namespace, present or future.
    pub fn listen(port: u16, service: Arc<dyn Service>) -> Result<Self> {
        let (directory, owners) = (
            Directory::new(service)?,
            WorkQueue::new(c"rtrs_link", 2048)?,
        );
        let mut server = Self {
            listeners: None,
            reception: Arc::new(Reception { directory, owners }, GFP_KERNEL)?,
        };
        server.move_to(port)?;
        Ok(server)
    }

    /// Listens on another `port` instead, unless that fails. Links that are up stay so. Sleeps.
    pub fn move_to(&mut self, port: u16) -> Result {
        let listen = |address| {
            Listener::new(address, self.reception.clone())
                .inspect_err(|error| pr_err!("cannot listen on port {}: {:?}\n", port, error))
        };
        let by_ip = listen(SocketAddress::Ip((Ipv6Addr::UNSPECIFIED, port).into()))?;
        self.listeners = Some([by_ip, listen(SocketAddress::Gid([0; 16], port))?]);
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.listeners = None;
        self.reception.directory.close();
    }
}

impl Acceptor for Reception {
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
    Reception { directory, owners }: &Reception,
    incoming: &mut ConnectRequest<'_>,
    client: SocketAddress,
    server: SocketAddress,
) -> Result<(), Cause> {
    let request = Request::decode(incoming.private_data())?;
    let addresses = [client, server].map(Ends::address);
    let ours = Features::all(params::extensions.get()).with_proof(request.features.proof);
    let create = || {
        let domain = incoming.new_domain()?;
        let terms = Accept {
            geometry: limits::geometry_for(domain.limits().region_pages)?,
            max_header_size: PAGE_SIZE as u32,
            new_keys: params::always_invalidate.get(),
            features: request.features.shared_with(ours),
        };
        let link = Link::new(request, terms, Ends::new(client, server, &domain))?;
        Setup::new(link, domain)
    };
    let start = |setup, charges| owner::start(owners, directory.clone(), setup, charges);
    let setup = match request.features.proof {
        true => directory.unproved_link_for(&request, addresses, create, start)?,
        false => directory.link_for(None, &request, addresses, create, start)?,
    };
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
