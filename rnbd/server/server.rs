// SPDX-License-Identifier: GPL-2.0

//! The sessions, and the changes of the allow-list that all of them must obey.

use crate::{
    acl::{AllowList, Enforcement, Rules},
    endings::{Endings, Of},
    exporter::Exporter,
    hosts::{Hosts, PathCounts},
    proto::{
        allow::{Right, Rule, Subject},
        clients::Client,
        name::Name,
        record::Writer,
    },
    session::Session,
};
use base::{prelude::*, sysfs::Lines};

#[pin_data]
pub(crate) struct Server {
    pub(crate) exporter: Arc<Exporter>,
    pub(crate) endings: Arc<Endings>,
    /// The list that `load_rules` has been given so far. The lock is also held from any change of
    /// the allow-list until every session obeys it, but not while its old I/O is waited for.
    #[pin]
    staged: Mutex<Option<Rules>>,
    /// By address, since a name can be reused while its old session closes.
    #[pin]
    sessions: Mutex<RBTree<usize, Arc<Session>>>,
    /// With its port, from the end of the module's load to the start of its removal.
    #[pin]
    pub(crate) listener: Mutex<Option<(u16, rtrs_server::Server)>>,
}

/// A line of `load_rules`.
pub(crate) enum Loading<'a> {
    Begin,
    Add(&'a Rule),
    Commit,
    /// It was bad, so the list would be incomplete.
    Abandon,
}

impl Server {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let endings = Endings::new()?;
        let this = pin_init!(Self {
            exporter: endings.exporter.clone(),
            endings,
            staged <- new_mutex!(None),
            sessions <- new_mutex!(RBTree::new()),
            listener <- new_mutex!(None),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn add_session(&self, session: &Arc<Session>) -> Result {
        let key = Arc::as_ptr(session).addr();
        (self.sessions.lock()).try_create_and_insert(key, session.clone(), GFP_KERNEL)?;
        Ok(())
    }

    pub(crate) fn forget(&self, session: &Arc<Session>) {
        self.sessions.lock().remove(&Arc::as_ptr(session).addr());
    }

    /// Catches up with the devices. It reads sysfs: see [`crate::backing`].
    pub(crate) fn rescan(&self) -> Result {
        self.each_session(Session::rescan);
        for (session, name) in &self.exporter.claims.rescan()? {
            if let Ok(backing) = self.exporter.find(session, name, false) {
                // `ctl/claims` shows what is still not held.
                let _ = self.exporter.claims.reclaim(&backing);
            }
        }
        Ok(())
    }

    pub(crate) fn set_port(&self, new: u16) -> Result {
        let mut listener = self.listener.lock();
        let (port, listener) = (*listener).as_mut().ok_or(EAGAIN)?;
        if *port != new {
            listener.move_to(new)?;
            *port = new;
        }
        Ok(())
    }

    /// Changes the hosts, and closes the paths whose keys are no longer valid.
    pub(crate) fn change_hosts(&self, change: impl FnOnce(&mut Hosts) -> Result) -> Result {
        change(&mut self.exporter.hosts.lock())?;
        self.each_session(Session::expire_paths);
        Ok(())
    }

    /// The content of `ctl/hosts`.
    pub(crate) fn list_hosts(&self, lines: &mut Lines) -> Result {
        let mut counts = Ok(PathCounts::new());
        self.each_session(|session| {
            let paths = session.paths.lock();
            let up = paths.iter().filter(|path| path.is_up());
            for key in up.filter_map(|path| session.host.zip(path.fingerprint())) {
                let Ok(all) = &mut counts else { return };
                let count = all.get(&key).unwrap_or(&0) + 1;
                if all.try_create_and_insert(key, count, GFP_KERNEL).is_err() {
                    counts = Err(ENOMEM);
                }
            }
        });
        self.exporter.hosts.lock().list(&counts?, lines)
    }

    pub(crate) fn set_enforcement(&self, enforcement: Enforcement) -> Result {
        let changing = self.staged.lock();
        self.exporter.acl.lock().enforcement = enforcement;
        self.endings.wait(self.enforce(changing, None, true))
    }

    /// Adds or changes a rule, and switches the list on if it is off.
    pub(crate) fn allow(&self, rule: &Rule) -> Result {
        let changing = self.staged.lock();
        let mut acl = self.exporter.acl.lock();
        acl.rules.set(rule)?;
        let was = acl.enforcement;
        if was == Enforcement::Off {
            acl.enforcement = Enforcement::On;
        }
        drop(acl);
        let stopped = match was {
            Enforcement::Off => self.enforce(changing, None, true),
            // A later rule may yet give an absent writer its right.
            Enforcement::Pending => {
                self.enforce(changing, Some(&rule.subject), rule.right == Right::None)
            }
            Enforcement::On => self.enforce(changing, Some(&rule.subject), true),
        };
        self.endings.wait(stopped)
    }

    /// Takes one step towards a whole new list. `EINVAL` if none has been begun.
    pub(crate) fn load(&self, step: Loading<'_>) -> Result {
        let mut staged = self.staged.lock();
        match (step, staged.take()) {
            (Loading::Begin, _) => *staged = Some(Rules::default()),
            (Loading::Abandon, _) => {}
            (Loading::Add(rule), Some(mut rules)) => {
                rules.push(rule)?;
                *staged = Some(rules);
            }
            (Loading::Commit, Some(rules)) => {
                let enforcement = Enforcement::On;
                *self.exporter.acl.lock() = AllowList { enforcement, rules };
                self.endings.wait(self.enforce(staged, None, true))?;
            }
            (Loading::Add(_) | Loading::Commit, None) => {
                base::err_limited!("load_rules: no list has been begun\n");
                return Err(EINVAL);
            }
        }
        Ok(())
    }

    /// Removes a rule. Success means that its clients have stopped writing its device.
    pub(crate) fn revoke(&self, subject: &Subject) -> Result {
        let (changing, acl) = (self.staged.lock(), &self.exporter.acl);
        acl.lock().rules.remove(subject)?;
        self.endings
            .wait(self.enforce(changing, Some(subject), true))?;

        if acl.lock().enforcement == Enforcement::Off {
            pr_warn!("revoke: the rule is gone, but access_control is off\n");
            return Err(EBUSY);
        }
        // Look-ups can be slow, so opens are not kept waiting for the allow-list meanwhile.
        let first_from = |place| acl.lock().rules.first_from(place).cloned();
        for (_, rule) in core::iter::successors(first_from(0), |(at, _)| first_from(at + 1)) {
            if rule.right >= Right::Write
                && rule.subject.clients.overlaps(&subject.clients)
                && self.exporter.may_be_same(&rule.subject, subject)
            {
                pr_warn!("revoke: the rule is gone, but \"{rule}\" still allows writes\n");
                return Err(EBUSY);
            }
        }
        // Only the record shows which host has which address, and so two ways to one writer.
        let still_writes = |writer: &Writer| {
            let may_write =
                |client: Client| acl.lock().right(&client, &writer.device) >= Right::Write;
            let mut meant = (writer.clients()).filter(|client| subject.clients.includes(client));
            subject.covers(&writer.device)
                && meant.any(|client| may_write(client) || may_write(client.address.into()))
        };
        if self.exporter.claims.any_writer(still_writes) {
            pr_warn!("revoke: the rule is gone, but one for its host or address allows writes\n");
            return Err(EBUSY);
        }
        Ok(())
    }

    /// Makes a change about `subject`, or about everything, hold for the sessions, and returns the
    /// I/O that must end for it to hold for the devices.
    ///
    /// With `absent_too`, it ends the claims of absent writers that have lost their right.
    fn enforce(
        &self,
        _changing: MutexGuard<'_, Option<Rules>>,
        subject: Option<&Subject>,
        absent_too: bool,
    ) -> Of {
        let covers = |name: &Name| subject.is_none_or(|subject| subject.covers(name));
        self.each_session(|session| session.enforce(covers));
        let acl = &self.exporter.acl;
        let is_revoked = |writer: &Writer| {
            let meant = |client| subject.is_none_or(|subject| subject.clients.includes(&client));
            covers(&writer.device) && writer.clients().any(meant) && acl.lock().has_revoked(writer)
        };
        if absent_too {
            self.exporter.claims.end_claims(is_revoked);
        }
        self.endings.note_change(subject)
    }

    fn each_session(&self, mut f: impl FnMut(&Session)) {
        let first_from = |key| {
            let sessions = self.sessions.lock();
            let cursor = sessions.cursor_lower_bound(&key)?;
            Some((*cursor.current().0, cursor.current().1.clone()))
        };
        let all = core::iter::successors(first_from(0), |(key, _)| first_from(key + 1));
        all.for_each(|(_, session)| f(&session));
    }
}
