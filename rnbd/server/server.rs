// SPDX-License-Identifier: GPL-2.0

//! What all sessions share: the search path, the allow-list and the claims.

use base::linux::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex, MutexGuard},
};
use block::device::Number;

use crate::{
    claims::Claims,
    label::Found,
    params,
    policy::{Enforcement, Policy},
    proto::{
        allow::{Right, Rule, Subject},
        digest::Digest,
        name::Name,
        record::Writer,
        search_path::{SearchPath, PATH_MAX},
    },
    refused::Refused,
    session::Session,
    shares::Shares,
};

/// Locks are taken in this order: `staged`, a session's ids, the claims or that session's paths,
/// `policy`. Those of `shares` and `sessions` come last, and nothing is taken under them.
#[pin_data]
pub(crate) struct Server {
    boot: Digest,
    pub(crate) shares: Arc<Shares>,
    search_path: SearchPath<'static>,
    #[pin]
    pub(crate) claims: Claims,
    /// The list that `load_rules` has been given so far. The lock is also held from any change of
    /// the policy until every session obeys it.
    #[pin]
    staged: Mutex<Option<KVVec<Rule>>>,
    #[pin]
    pub(crate) policy: Mutex<Policy>,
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
        let search_path = SearchPath::new(params::dev_search_path.get());
        if search_path.has_ignored_text() {
            pr_warn!("dev_search_path: what follows %SESSNAME% is ignored\n");
        }
        let boot = boot_id()?;
        let claims = Claims::load(&boot)?;
        let policy = Policy::new(match params::access_control.get() {
            true => Enforcement::Pending,
            false => Enforcement::Off,
        });
        Arc::pin_init(
            try_pin_init!(Self {
                boot,
                shares: Shares::new()?,
                search_path,
                claims <- claims,
                staged <- new_mutex!(None),
                policy <- new_mutex!(policy),
                sessions <- new_mutex!(RBTree::new()),
            }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn add_session(&self, session: &Arc<Session>) -> Result {
        let key = Arc::as_ptr(session).addr();
        (self.sessions.lock()).try_create_and_insert(key, session.clone(), GFP_KERNEL)?;
        Ok(())
    }

    pub(crate) fn forget(&self, session: &Arc<Session>) {
        self.sessions.lock().remove(&Arc::as_ptr(session).addr());
    }

    /// Opens the device that `session` calls `name`. It reads sysfs: see [`crate::label`].
    pub(crate) fn find(
        &self,
        session: &Name,
        name: &Name,
        writable: bool,
    ) -> Result<Found, Refused> {
        let mut buffer = KVec::from_elem(0, PATH_MAX, GFP_KERNEL)?;
        let path = self
            .search_path
            .resolve(session.as_bytes(), name.as_bytes(), &mut buffer)
            .map_err(|bad| Refused::new(EINVAL, bad.reason()))?;
        Found::open(path, writable, self.boot).map_err(|error| match error == ENOMEM {
            true => error.into(),
            false => Refused::new(error, "no such block device, or it refuses"),
        })
    }

    /// Takes hold of the device at `path` if a claim on it stands. It reads sysfs too.
    pub(crate) fn reclaim(&self, path: &CStr) -> Result {
        self.claims.reclaim(&Found::open(path, false, self.boot)?)
    }

    /// Catches up with the devices. It reads sysfs too.
    pub(crate) fn tend(&self) -> Result {
        self.each_session(Session::tend);
        for (session, name) in &self.claims.tend()? {
            if let Ok(found) = self.find(session, name, false) {
                // `ctl/claims` shows what is still not held.
                let _ = self.claims.reclaim(&found);
            }
        }
        Ok(())
    }

    pub(crate) fn set_enforcement(&self, enforcement: Enforcement) {
        let changing = self.staged.lock();
        self.policy.lock().enforcement = enforcement;
        self.enforce(&changing, None, true);
    }

    /// Adds or changes a rule, and switches the list on if it is off.
    pub(crate) fn allow(&self, rule: &Rule) -> Result {
        let changing = self.staged.lock();
        let mut policy = self.policy.lock();
        policy.allow(rule)?;
        let was = policy.enforcement;
        if was == Enforcement::Off {
            policy.enforcement = Enforcement::On;
        }
        drop(policy);
        match was {
            Enforcement::Off => self.enforce(&changing, None, true),
            // A later rule may yet give an absent writer its right.
            Enforcement::Pending => {
                self.enforce(&changing, Some(&rule.subject), rule.right == Right::None)
            }
            Enforcement::On => self.enforce(&changing, Some(&rule.subject), true),
        }
        Ok(())
    }

    /// Takes one step towards a whole new list. `EINVAL` if none has been begun.
    pub(crate) fn load(&self, step: Loading<'_>) -> Result {
        let mut staged = self.staged.lock();
        match (step, staged.take()) {
            (Loading::Begin, _) => *staged = Some(KVVec::new()),
            (Loading::Abandon, _) => {}
            (Loading::Add(rule), Some(mut rules)) => {
                rules.push(rule.clone(), GFP_KERNEL)?;
                *staged = Some(rules);
            }
            (Loading::Commit, Some(rules)) => {
                let enforcement = Enforcement::On;
                *self.policy.lock() = Policy { enforcement, rules };
                self.enforce(&staged, None, true);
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
        let changing = self.staged.lock();
        self.policy.lock().revoke(subject)?;
        self.enforce(&changing, Some(subject), true);

        if self.policy.lock().enforcement == Enforcement::Off {
            pr_warn!("revoke: the rule is gone, but access_control is off\n");
            return Err(EBUSY);
        }
        // Look-ups can be slow, so opens are not kept waiting for the policy meanwhile.
        for rule in (0..).map_while(|index| self.policy.lock().rules.get(index).cloned()) {
            if rule.right == Right::Write
                && rule.subject.clients.overlaps(&subject.clients)
                && self.may_be_same(&rule.subject, subject)
            {
                pr_warn!("revoke: the rule is gone, but \"{rule}\" still allows writes\n");
                return Err(EBUSY);
            }
        }
        Ok(())
    }

    /// Whether two rules reach one device, by whatever names.
    fn may_be_same(&self, a: &Subject, b: &Subject) -> bool {
        let (Some(a), Some(b)) = (&a.device, &b.device) else {
            return true;
        };
        a.same_path(b) || self.look_up(a).is_some_and(|a| Some(a) == self.look_up(b))
    }

    /// Finds a device by name, unless that depends on the session.
    fn look_up(&self, name: &Name) -> Option<Number> {
        let mut buffer = KVec::from_elem(0, PATH_MAX, GFP_KERNEL).ok()?;
        let path = self.search_path.resolve(b"", name.as_bytes(), &mut buffer);
        Number::look_up(path.ok()?).ok()
    }

    /// Makes a change about `subject`, or about everything, hold for the sessions.
    ///
    /// With `absent_too`, it ends the claims of absent writers that have lost their right.
    fn enforce(
        &self,
        _changing: &MutexGuard<'_, Option<KVVec<Rule>>>,
        subject: Option<&Subject>,
        absent_too: bool,
    ) {
        let covers = |name: &Name| subject.is_none_or(|subject| subject.covers(name));
        self.each_session(|session| session.enforce(covers));
        let is_revoked = |writer: &Writer| {
            let right = |address| self.policy.lock().right(address, &writer.device);
            let meant = |address| subject.is_none_or(|subject| subject.clients.contains(address));
            covers(&writer.device)
                && writer.addresses().any(meant)
                && writer
                    .addresses()
                    .all(|address| right(address) < Right::Write)
        };
        if absent_too {
            self.claims.end_claims(is_revoked);
        }
    }

    fn each_session(&self, mut f: impl FnMut(&Session)) {
        let mut from = 0;
        while let Some((key, session)) = self.session_from(from) {
            f(&session);
            from = key + 1;
        }
    }

    fn session_from(&self, key: usize) -> Option<(usize, Arc<Session>)> {
        let sessions = self.sessions.lock();
        let cursor = sessions.cursor_lower_bound(&key)?;
        let (key, session) = cursor.current();
        Some((*key, session.clone()))
    }
}

/// Linux tells its boot id to user space only. Without it, each load counts as a boot.
fn boot_id() -> Result<Digest> {
    let mut boot = Digest::default();
    base::random::fill(&mut boot.0);
    match block::fs::read_attribute(c"/proc/sys/kernel/random/boot_id", &mut [0; 64]) {
        Err(error) if error == ENOMEM => Err(error),
        text => Ok(text.ok().and_then(Digest::parse).unwrap_or(boot)),
    }
}
