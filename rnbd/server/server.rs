// SPDX-License-Identifier: GPL-2.0

//! The sessions, and the changes of the allow-list that all of them must obey.

use crate::{
    acl::{AllowList, Enforcement, Rules},
    endings::{Endings, Of},
    exporter::Exporter,
    proto::{
        allow::{Right, Rule, Subject},
        name::Name,
        record::Writer,
    },
    session::Session,
};
use base::prelude::*;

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
            if rule.right == Right::Write
                && rule.subject.clients.overlaps(&subject.clients)
                && self.exporter.may_be_same(&rule.subject, subject)
            {
                pr_warn!("revoke: the rule is gone, but \"{rule}\" still allows writes\n");
                return Err(EBUSY);
            }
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
            let right = |address| acl.lock().right(address, &writer.device);
            let meant = |address| subject.is_none_or(|subject| subject.clients.contains(address));
            covers(&writer.device)
                && writer.addresses().any(meant)
                && writer
                    .addresses()
                    .all(|address| right(address) < Right::Write)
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
