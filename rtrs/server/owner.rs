// SPDX-License-Identifier: GPL-2.0

//! The thread that owns a link's connections, from the first accept to the teardown.

use crate::{
    conn::{Conn, Established, SessionHandler},
    directory::{Directory, Opened},
    grant::Granter,
    limits,
    link::{Link, Path, BARRED},
    params,
    setup::{Connections, Setup},
    slot::RequestTable,
    sysfs::Dirs,
    worker::Worker,
};
use base::{
    prelude::*,
    thread::{without_io, Thread},
};
use rdma::Connection;
use rtrs::{
    proto::{connect::Features, imm::Imm, info},
    Cause,
};

/// Holds what the teardown must undo. A link may fail at any step, so each field is `None` until
/// its step has succeeded.
struct Owner {
    directory: Arc<Directory>,
    link: Arc<Link>,
    dirs: Option<Dirs>,
    /// The session's handler, once it knows of the link.
    handler: Option<Arc<dyn SessionHandler>>,
    established: Option<Arc<Established>>,
    worker: Option<Thread>,
}

pub(crate) fn spawn(directory: Arc<Directory>, setup: Arc<Setup>) -> Result<Thread> {
    let owner = Owner {
        directory,
        link: setup.link.clone(),
        dirs: None,
        handler: None,
        established: None,
        worker: None,
    };
    Thread::spawn(fmt!("rtrs_link"), move || owner.run(&setup))
}

impl Owner {
    fn run(mut self, setup: &Setup) {
        let (link, timeout) = (&setup.link, limits::handshake_timeout());
        let info_request = link.health.wait_for(timeout, "the handshake", || {
            Ok(link.control.lock().info_request.take())
        });
        let connections = setup.connections.lock().take();
        if let Some(connections) = connections {
            // A client on this very host may need the link to write its dirty pages out.
            let (Ok(cause) | Err(cause)) = without_io(|| self.serve(&connections, &info_request?));
            link.health.fail(cause);
            self.log(cause);
            self.tear_down(connections);
        }
        self.directory.remove(link);
    }

    /// Joins the session called `name`, and lets the link take requests.
    fn establish(
        &mut self,
        name: &[u8],
        connections: &Connections,
    ) -> Result<Arc<Established>, Cause> {
        let (link, timeout) = (&self.link, limits::handshake_timeout());
        let enrol = || self.directory.enrol(link, name);
        let (Opened { session, handler }, dirs) =
            (link.health).wait_for(timeout, "an earlier path to close", enrol)?;
        self.dirs = Some(dirs);
        (handler.path_up(Path(link.clone()))).map_err(|error| match error == EACCES {
            true => BARRED,
            false => error.into(),
        })?;
        self.handler = Some(handler.clone());

        let table = RequestTable::new(link, session, &connections.domain)?;
        let established = Arc::new(Established { table, handler }, GFP_KERNEL)?;
        for connection in connections.all.iter().flatten() {
            let conn = connection.queue_pair().handler();
            conn.established.populate(established.clone());
        }
        Ok(self.established.insert(established).clone())
    }

    /// Returns why the link ended, either way.
    fn serve(&mut self, connections: &Connections, info_request: &[u8]) -> Result<Cause, Cause> {
        let queue_pairs = connections.queue_pairs()?;
        let admin = queue_pairs.first().ok_or(EINVAL)?.clone();
        let request = info::Request::decode(info_request, self.link.mailboxes())?;
        let established = self.establish(request.name, connections)?;
        let (directory, link, table) = (&self.directory, &self.link, &established.table);
        let mut granter = Granter::new(&admin, table, &connections.domain);
        granter.reply(&request, &queue_pairs)?;

        let worker = Worker {
            directory: directory.clone(),
            link: link.clone(),
            established: established.clone(),
            queue_pairs,
        };
        let work = move || without_io(|| worker.run());
        self.worker = Some(Thread::spawn(fmt!("rtrs_worker"), work)?);

        let signal = |signal| Conn::drive(&admin, table, |outbox| outbox.signals.raise(signal));
        let tend = || {
            if link.news.xchg(false, Full) && link.terms.features != Features::default() {
                signal(Imm::News);
            }
            let fence_asked = link.control.lock().fence.is_some();
            if fence_asked && directory.with_active(link, |links| links.fence(link)) == Some(true) {
                signal(Imm::Fenced);
            }
            if granter.granted < link.control.lock().chunks.min(link.depth()) {
                directory.grow(link, granter.granted + 1)?;
                granter.grow()?;
                // One at a time, with the heartbeat in between.
                link.health.bell.ring();
            }
            Ok(())
        };
        let timeout = || params::heartbeat_timeout_ms.get();
        Ok((link.health).supervise(timeout, || signal(Imm::Heartbeat), tend))
    }

    fn log(&self, cause: Cause) {
        let ends = self.link.ends;
        match (self.established.as_ref()).map(|it| Escaped(&it.table.session.name)) {
            _ if cause.error == ECANCELED => (),
            // Ordinary closes must not drown this one.
            Some(name) if [ENOBUFS, ENOMEM, EACCES].contains(&cause.error) => {
                base::warn_limited!("{}: path {} closed: {}\n", name, ends, cause)
            }
            Some(name) => base::info_limited!("{}: path {} closed: {}\n", name, ends, cause),
            None => base::warn_limited!("path {} refused: {}\n", ends, cause),
        }
    }

    fn tear_down(&mut self, mut connections: Connections) {
        let link = &self.link;
        self.dirs = None;
        (connections.all.iter_mut().flatten()).for_each(Connection::close);
        if let Some(established) = self.established.take() {
            established.table.work.ring();
            self.worker = None;
            established.table.drop_unserved();
        }
        (self.directory).with_active(link, |links| links.remove(link));
        if let Some(handler) = self.handler.take() {
            handler.path_down(&Path(link.clone()));
        }

        for connection in connections.all.iter().flatten() {
            let serving = &connection.queue_pair().handler().activity.serving;
            while serving.load(Acquire) != 0 {
                link.health.bell.wait(None);
            }
        }
        // The last answers may still be on their way out of `Request::respond`.
        rcu::synchronize_rcu();
    }
}
