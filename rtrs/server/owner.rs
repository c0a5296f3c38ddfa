// SPDX-License-Identifier: GPL-2.0

//! What owns a link's connections, from the first accept to the teardown.
//!
//! It is a service on a workqueue, so a link that is idle, or waits for a device, has no thread.

use crate::{
    admit,
    conn::{Conn, Established, SessionHandler},
    directory::{Directory, Opened},
    evidence::Evidence,
    grant::Granter,
    limits::{self, LinkCharges},
    link::{Link, Path, BARRED, EXPIRED},
    params, proof,
    quota::Charge,
    session::Lane,
    setup::{Connections, Setup},
    slot::RequestTable,
    sysfs::Dirs,
};
use base::{
    prelude::*,
    thread::without_io,
    work::{Next, WorkQueue},
};
use rdma::{Connection, QueuePair};
use rtrs::{
    proto::{
        connect::Features,
        heartbeat::{Heartbeat, Pulse},
        host::Host,
        imm::Imm,
        info, Millis,
    },
    Cause,
};

/// How long a client whose proof was refused has to read why, and to disconnect.
const FAREWELL: Millis = 1000;

enum Stage {
    /// Until then, the client may take to make its claims.
    Proving(Millis, Arc<Setup>, LinkCharges),
    /// It has been told this cause.
    Refused(Millis, Arc<Setup>, LinkCharges, Cause),
    /// Until then, the client may take to ask for the handshake.
    Greeting(Millis, Arc<Setup>, LinkCharges),
    Serving(Serving),
    /// The link is closed, but these connections may have unanswered requests.
    Lingering(KVec<Arc<QueuePair<Conn>>>, Charge),
}

/// The fields are in the order of their removal.
struct Serving {
    heartbeat: Heartbeat,
    granter: Granter,
    connections: Connections,
    charges: LinkCharges,
}

/// Holds what the teardown must undo. A link may fail at any step, so each option is `None` until
/// its step has succeeded.
struct Owner {
    directory: Arc<Directory>,
    link: Arc<Link>,
    /// The host that the client says it is. Only the log believes that.
    claimed: Option<Host>,
    dirs: Option<Dirs>,
    lane: Option<Lane>,
    /// The session's handler, once it knows of the link.
    handler: Option<Arc<dyn SessionHandler>>,
    established: Option<Arc<Established>>,
}

pub(crate) fn start(
    queue: &WorkQueue,
    directory: Arc<Directory>,
    setup: Arc<Setup>,
    charges: LinkCharges,
) -> Result {
    let bell = setup.link.health.bell.clone();
    let mut owner = Owner {
        directory,
        link: setup.link.clone(),
        claimed: None,
        dirs: None,
        lane: None,
        handler: None,
        established: None,
    };
    let deadline = now_ms().saturating_add(limits::handshake_timeout());
    let mut stage = Some(match setup.link.terms.features.proof {
        true => Stage::Proving(deadline, setup, charges),
        false => Stage::Greeting(deadline, setup, charges),
    });
    queue.serve(bell, move || {
        // A client on this very host may need the link to write its dirty pages out.
        let next = stage.take().and_then(|now| without_io(|| owner.step(now)));
        next.map_or(Next::Done, |(next, timeout)| {
            stage = Some(next);
            Next::Wait(timeout)
        })
    })
}

fn unanswered(queue_pairs: &[Arc<QueuePair<Conn>>]) -> u64 {
    let serving = |qp: &Arc<QueuePair<Conn>>| qp.handler().activity.serving.load(Acquire) as u64;
    queue_pairs.iter().map(serving).sum()
}

impl Owner {
    /// Returns the next stage and how soon to look at it, unless the link has ended.
    fn step(&mut self, stage: Stage) -> Option<(Stage, Option<Millis>)> {
        let next = match stage {
            Stage::Proving(deadline, setup, charges) => {
                let evidence = (self.link.control.lock().evidence).take_if(|it| it.is_complete());
                let left = deadline.saturating_sub(now_ms());
                if evidence.is_none() && left != 0 && !self.link.health.has_failed() {
                    return Some((Stage::Proving(deadline, setup, charges), Some(left)));
                }
                match self.check_proof(&setup, evidence) {
                    Ok(charges) => Stage::Greeting(deadline, setup, charges),
                    Err(cause) => {
                        let connections = setup.connections.lock();
                        // Otherwise the client sees only the close.
                        let _ = (connections.as_ref()).map(|to| proof::refuse(to, cause.error));
                        drop(connections);
                        Stage::Refused(now_ms() + FAREWELL, setup, charges, cause)
                    }
                }
            }
            Stage::Refused(deadline, setup, charges, cause) => {
                let left = deadline.saturating_sub(now_ms());
                if left != 0 && !self.link.health.has_failed() {
                    return Some((Stage::Refused(deadline, setup, charges, cause), Some(left)));
                }
                let connections = setup.connections.lock().take()?;
                self.tear_down(cause, connections, charges)
            }
            Stage::Greeting(deadline, setup, charges) => {
                let request = self.link.control.lock().info_request.take();
                let left = deadline.saturating_sub(now_ms());
                if request.is_none() && left != 0 && !self.link.health.has_failed() {
                    return Some((Stage::Greeting(deadline, setup, charges), Some(left)));
                }
                let connections = setup.connections.lock().take()?;
                match self.shake_hands(&connections, request) {
                    Ok(granter) => Stage::Serving(Serving {
                        heartbeat: Heartbeat::new(now_ms()),
                        granter,
                        connections,
                        charges,
                    }),
                    Err(cause) => self.tear_down(self.first_cause(cause), connections, charges),
                }
            }
            Stage::Serving(mut serving) => match self.tend(&mut serving) {
                Ok(rest) => return Some((Stage::Serving(serving), Some(rest))),
                Err(cause) => {
                    let Serving {
                        granter,
                        connections,
                        charges,
                        ..
                    } = serving;
                    drop(granter);
                    self.tear_down(self.first_cause(cause), connections, charges)
                }
            },
            Stage::Lingering(queue_pairs, charge) => {
                if unanswered(&queue_pairs) != 0 {
                    return Some((Stage::Lingering(queue_pairs, charge), None));
                }
                let tasks = (self.established.as_ref()).map(|it| it.table.tasks.lock().take());
                drop(tasks);
                // The last answers may still be on their way out of `Request::respond`.
                base::sync::await_readers();
                return None;
            }
        };
        Some((next, Some(0)))
    }

    /// Lets the link into its host's session, and proves this end. Returns its new charges.
    fn check_proof(
        &mut self,
        setup: &Arc<Setup>,
        evidence: Option<Evidence>,
    ) -> Result<LinkCharges, Cause> {
        let link = &self.link;
        link.health.check()?;
        let evidence = evidence.ok_or(Cause::with_text(
            ETIMEDOUT,
            "timed out waiting for",
            "the proof",
        ))?;
        self.claimed = evidence.host();
        let key = evidence.judge(link, &*self.directory.service)?;
        link.proved.populate((key.host, key.fingerprint));
        let charges = self.directory.admit(setup)?;
        // A second verdict cannot follow the first, so a failure here is only a close.
        let connections = setup.connections.lock();
        (link.health).require(evidence.answer(link, &key, connections.as_ref().ok_or(EINVAL)?));
        Ok(charges)
    }

    fn shake_hands(
        &mut self,
        connections: &Connections,
        request: Option<KVec<u8>>,
    ) -> Result<Granter, Cause> {
        self.link.health.check()?;
        let late = Cause::with_text(ETIMEDOUT, "timed out waiting for", "the handshake");
        let (request, queue_pairs) = (request.ok_or(late)?, connections.queue_pairs()?);
        let request = info::Request::decode(&request, self.link.mailboxes())?;
        let established = self.establish(request.name, connections)?;
        let mut granter = Granter::new(self.link.clone(), established, queue_pairs);
        granter.reply(&request, &connections.domain)?;
        Ok(granter)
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
        self.lane = Some(Lane::take(&session, link)?);
        (handler.path_up(Path(link.clone()))).map_err(|error| match error {
            EACCES => BARRED,
            EKEYREJECTED => EXPIRED,
            _ => error.into(),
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

    /// Does what is due, and returns how soon more is. An error ends the link.
    fn tend(&self, serving: &mut Serving) -> Result<Millis, Cause> {
        let (directory, link, granter) = (&self.directory, &*self.link, &mut serving.granter);
        link.health.check()?;
        let due = granter.follow(&serving.connections.domain, &mut serving.charges)?;

        let (admin, established) = (granter.admin()?, &*granter.established);
        let signal =
            |signal| Conn::drive(admin, &established.table, |out| out.signals.raise(signal));
        if link.news.xchg(false, Full) && link.terms.features != Features::default() {
            signal(Imm::News);
        }
        let fence_asked = link.control.lock().fence.is_some();
        if fence_asked && directory.with_active(link, |links| links.fence(link)) == Some(true) {
            signal(Imm::Fenced);
        }
        if established.table.holding.xchg(false, Full) {
            for id in 0..link.terms.geometry.queue_depth() {
                if let Some(holder) =
                    admit::retry_gate(link, &granter.queue_pairs, established, id)?
                {
                    directory.with_active(link, |links| links.abandon(holder));
                }
            }
        }
        let timeout = params::heartbeat_timeout_ms.get();
        loop {
            match (serving.heartbeat).poll(now_ms(), timeout, || link.health.take_heard()) {
                Pulse::Rest(time) => return Ok(due.unwrap_or(time).min(time)),
                Pulse::Probe => signal(Imm::Heartbeat),
                Pulse::Dead => return Err(Cause::new(ETIMEDOUT, "heartbeat timeout")),
            }
        }
    }

    /// The link's own failure, which may have led to `cause`.
    fn first_cause(&self, cause: Cause) -> Cause {
        self.link.health.check().err().unwrap_or(cause)
    }

    fn log(&self, cause: Cause) {
        let ends = self.link.ends;
        match (self.established.as_ref()).map(|it| Escaped(&it.table.session.name)) {
            _ if cause.error == ECANCELED => (),
            // Ordinary closes must not drown this one.
            Some(name) if [ENOMEM, EACCES, EKEYREJECTED].contains(&cause.error) => {
                base::warn_limited!("{}: path {} closed: {}\n", name, ends, cause)
            }
            Some(name) => base::info_limited!("{}: path {} closed: {}\n", name, ends, cause),
            None => match self.claimed.as_ref().map(|host| Escaped(host.as_bytes())) {
                Some(host) => base::warn_limited!("path {ends} as host {host} refused: {cause}\n"),
                None => base::warn_limited!("path {} refused: {}\n", ends, cause),
            },
        }
    }

    /// Gives up all but what unanswered requests need, so that they hold up nobody else.
    fn tear_down(
        &mut self,
        cause: Cause,
        mut connections: Connections,
        charges: LinkCharges,
    ) -> Stage {
        let link = &self.link;
        link.health.fail(cause);
        self.log(cause);
        self.dirs = None;
        Connection::<Conn>::close_all(&mut connections.all);
        (self.established.iter()).for_each(|established| established.table.clear(link));
        if let Some(handler) = self.handler.take() {
            handler.path_down(&Path(link.clone()));
        }
        let queue_pairs = connections.into_queue_pairs();
        let charge = charges.linger(&link.terms, unanswered(&queue_pairs));
        self.directory.remove(link);
        Stage::Lingering(queue_pairs, charge)
    }
}
