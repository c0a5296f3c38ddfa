// SPDX-License-Identifier: GPL-2.0

//! The thread that owns a link's connections, from the first accept to the teardown.

use crate::{
    conn::Conn,
    directory::Directory,
    handshake::{self, Stock},
    link::{Link, Parts},
    params,
    session::Session,
    slot::Phase,
    sysfs::PathDirs,
    worker::Worker,
};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Acquire, Release},
        rcu, Arc,
    },
};
use base::{
    text::Escaped,
    thread::{without_io, Thread},
};
use rdma::{Connection, QueuePair};
use rtrs::{
    proto::{connect::Features, imm::Imm, Violation},
    Cause,
};

/// What a link has gathered by the time it fails.
#[derive(Default)]
struct Owned {
    dirs: Option<PathDirs>,
    /// The session, once its handler knows of the link.
    told: Option<Arc<Session>>,
    worker: Option<Thread>,
    parts: Option<Parts>,
}

/// The thread.
pub(crate) fn run(directory: &Arc<Directory>, link: &Arc<Link>) {
    let mut owned = Owned::default();
    // A client on this very host may need the link to write its dirty pages out.
    let cause = without_io(|| serve(directory, link, &mut owned).unwrap_or_else(|cause| cause));
    link.health.fail(cause);
    if cause.error != ECANCELED {
        let name = Escaped(link.ready().map_or(&b"-"[..], |ready| &ready.session.name));
        match link.ready() {
            // Ordinary closes must not drown this one.
            Ok(_) if [ENOBUFS, ENOMEM, EACCES].contains(&cause.error) => {
                base::warn_limited!("{}: path {} closed: {}\n", name, link.ends, cause)
            }
            Ok(_) => base::info_limited!("{}: path {} closed: {}\n", name, link.ends, cause),
            Err(_) => base::warn_limited!("path {} refused: {}\n", link.ends, cause),
        }
    }
    tear_down(directory, link, owned);
    directory.remove(link);
}

/// Returns why the link ended, either way.
fn serve(directory: &Arc<Directory>, link: &Arc<Link>, owned: &mut Owned) -> Result<Cause, Cause> {
    let health = &link.health;
    let request = health.wait_for(handshake::timeout(), "the handshake", || {
        Ok(link.wishes.lock().handshake.take())
    })?;
    owned.parts = link.parts.lock().take();
    let parts = owned.parts.as_ref().ok_or(EINVAL)?;
    let queue_pairs = queue_pairs(parts)?;
    let admin = queue_pairs.first().ok_or(EINVAL)?;

    let mut stock = Stock::new(link, &parts.domain, &queue_pairs);
    stock.shake_hands(directory, &request, &mut owned.dirs, &mut owned.told)?;
    let worker = Worker {
        directory: directory.clone(),
        link: link.clone(),
        queue_pairs: self::queue_pairs(parts)?,
    };
    let work = move || without_io(|| worker.run());
    owned.worker = Some(Thread::spawn(fmt!("rtrs_worker"), work)?);

    let signal = |signal| Conn::drive(admin, |state| state.signals.raise(signal));
    let mut fence = None;
    let tend = || {
        if link.path.take_news() && link.terms.features != Features::default() {
            signal(Imm::News);
        }
        let wanted = {
            let mut wishes = link.wishes.lock();
            fence = wishes.fence.take().or(fence);
            wishes.chunks.min(link.depth())
        };
        if let Some(lost) = fence {
            let cause = Cause::new(ECONNRESET, "the client has moved to another path");
            if directory.fail_links(cause, |other| {
                other.id != link.id
                    && other.request.session == link.request.session
                    && lost.covers(&other.request.path, other.request.attempt)
            }) {
                fence = None;
                signal(Imm::Fenced);
            }
        }
        if stock.chunks < wanted {
            directory.grow(link, stock.chunks + 1)?;
            stock.grow()?;
            // One at a time, with the heartbeat in between.
            health.bell.ring();
        }
        Ok(())
    };
    let timeout = || params::heartbeat_timeout_ms.get();
    Ok(health.supervise(timeout, || signal(Imm::Heartbeat), tend))
}

fn queue_pairs(parts: &Parts) -> Result<KVec<Arc<QueuePair<Conn>>>, Cause> {
    let mut all = KVec::with_capacity(parts.connections.len(), GFP_KERNEL)?;
    for connection in &parts.connections {
        let connection = connection
            .as_ref()
            .ok_or(Violation("handshake before all connections"))?;
        all.push(connection.queue_pair().clone(), GFP_KERNEL)?;
    }
    Ok(all)
}

fn tear_down(directory: &Directory, link: &Link, mut owned: Owned) {
    owned.dirs = None;
    let Some(mut parts) = owned.parts.or_else(|| link.parts.lock().take()) else {
        return;
    };
    (parts.connections.iter_mut().flatten()).for_each(Connection::close);
    link.work.ring();
    drop(owned.worker);

    // Requests that hold their gate but were never served.
    if let Ok(ready) = link.ready() {
        for slot in &ready.slots {
            let unserved = (slot.state.lock().request)
                .take_if(|(phase, _)| matches!(phase, Phase::Invalidating | Phase::Queued));
            unserved.inspect(|(_, arrival)| ready.session.leave(arrival.id));
        }
    }
    link.quiet.store(true, Release);
    directory.wake_siblings(link);
    if let Some(session) = owned.told {
        session.handler.path_down(&link.path);
    }

    for connection in parts.connections.iter().flatten() {
        while connection.queue_pair().handler().serving.load(Acquire) != 0 {
            link.health.bell.wait(None);
        }
    }
    // The last answers may still be on their way out of `Request::respond`.
    rcu::synchronize_rcu();
}
