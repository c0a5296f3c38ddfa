// SPDX-License-Identifier: GPL-2.0

//! What all sessions share: the search path and the allow-list.

use block::device::{BlockDevice, Number};
use kernel::{
    alloc::AllocError,
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};
use rtrs_server::SessionHandler;

use crate::{
    params,
    policy::{Enforcement, Policy, Rights},
    proto::{
        allow::{Clients, Right, Rule, Subject},
        identity::BootId,
        message::Open,
        name::Name,
        search_path::{SearchPath, PATH_MAX},
    },
    session::{Handler, Session},
    shares::Shares,
};

/// An errno for the client, and its cause for the log.
pub(crate) struct Refused(pub(crate) Error, pub(crate) &'static str);

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Self(error, "the server is out of resources")
    }
}

impl From<AllocError> for Refused {
    fn from(_: AllocError) -> Self {
        ENOMEM.into()
    }
}

/// Locks are taken in this order: `changing`, a session's exports, then any one of the others.
#[pin_data]
pub(crate) struct Server {
    pub(crate) boot: Option<BootId>,
    pub(crate) shares: Arc<Shares>,
    search_path: SearchPath<'static>,
    /// Held from a change of the policy until every session obeys it.
    #[pin]
    changing: Mutex<()>,
    #[pin]
    pub(crate) policy: Mutex<Policy>,
    /// By address, since a name can be reused while its old session closes.
    #[pin]
    sessions: Mutex<RBTree<usize, Arc<Session>>>,
}

impl Server {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let search_path = SearchPath::new(params::dev_search_path.get());
        if search_path.has_ignored_text() {
            pr_warn!("dev_search_path: what follows %SESSNAME% is ignored\n");
        }
        let boot = block::fs::read_attribute(c"/proc/sys/kernel/random/boot_id", &mut [0; 64])
            .ok()
            .and_then(BootId::parse);
        if boot.is_none() {
            pr_warn!("no boot id in /proc: clients cannot recognise disks after an outage\n");
        }
        let policy = Policy::new(match params::access_control.get() {
            true => Enforcement::Pending,
            false => Enforcement::Off,
        });
        Arc::pin_init(
            try_pin_init!(Self {
                boot,
                shares: Shares::new()?,
                search_path,
                changing <- new_mutex!(()),
                policy <- new_mutex!(policy),
                sessions <- new_mutex!(RBTree::new()),
            }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn forget(&self, session: &Arc<Session>) {
        self.sessions.lock().remove(&Arc::as_ptr(session).addr());
    }

    pub(crate) fn rights_on(&self, name: &Name) -> Result<Rights> {
        self.policy.lock().rights_on(name)
    }

    /// Returns the rights on the device, if they let `client` make this open.
    pub(crate) fn authorize(&self, client: &Clients, open: &Open) -> Result<Rights, Refused> {
        let policy = self.policy.lock();
        let rights = policy.rights_on(&open.name)?;
        match (rights.of(client), policy.enforcement) {
            (Some(Right::Write), _) => Ok(rights),
            (Some(Right::Read), _) if !open.mode.writes() => Ok(rights),
            (_, Enforcement::Pending) => Err(Refused(EAGAIN, "the allow-list is pending")),
            (Some(Right::Read), _) => Err(Refused(EACCES, "the allow-list grants only ro")),
            (None, _) => Err(Refused(EACCES, "the allow-list has no rule for it")),
        }
    }

    pub(crate) fn open_device(
        &self,
        session: &Name,
        open: &Open,
    ) -> Result<Arc<BlockDevice>, Refused> {
        let mut buffer = KVec::from_elem(0, PATH_MAX, GFP_KERNEL)?;
        let path = self
            .search_path
            .resolve(session.as_bytes(), open.name.as_bytes(), &mut buffer)
            .map_err(|bad| Refused(EINVAL, bad.reason()))?;
        let device = BlockDevice::open(path, open.mode.writes())
            .map_err(|error| Refused(error, "no such block device, or it refuses"))?;
        Ok(Arc::new(device, GFP_KERNEL)?)
    }

    pub(crate) fn set_enforcement(&self, enforcement: Enforcement) {
        let _changing = self.changing.lock();
        self.policy.lock().enforcement = enforcement;
        self.enforce(|_| true);
    }

    /// Adds or changes a rule, and switches the list on.
    pub(crate) fn allow(&self, rule: &Rule) -> Result {
        let _changing = self.changing.lock();
        let mut policy = self.policy.lock();
        policy.allow(rule.clone())?;
        let was_off = policy.enforcement == Enforcement::Off;
        if was_off {
            policy.enforcement = Enforcement::On;
        }
        drop(policy);
        self.enforce(|name| was_off || rule.subject.covers(name));
        Ok(())
    }

    /// Removes a rule. Success means that its clients have stopped writing its device.
    pub(crate) fn revoke(&self, subject: &Subject) -> Result {
        let _changing = self.changing.lock();
        self.policy.lock().revoke(subject)?;
        self.enforce(|name| subject.covers(name));

        if self.policy.lock().enforcement == Enforcement::Off {
            pr_warn!("revoke: the rule is gone, but access_control is off\n");
            return Err(EBUSY);
        }
        // Look-ups can be slow, so opens are not kept waiting for the policy meanwhile.
        for rule in (0..).map_while(|index| self.policy.lock().rules().get(index).cloned()) {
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

    fn enforce(&self, affected: impl Fn(&Name) -> bool) {
        let mut from = 0;
        while let Some((key, session)) = self.session_from(from) {
            session.enforce(&affected);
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

/// The server as RTRS sees it.
pub(crate) struct Service(pub(crate) Arc<Server>);

impl rtrs_server::Service for Service {
    fn open_session(&self, name: &[u8], queue_depth: usize) -> Result<Arc<dyn SessionHandler>> {
        let name = Name::new(name).ok_or(EINVAL)?;
        let session = Session::new(self.0.clone(), name, queue_depth)?;
        let handler = Arc::new(Handler(session.clone()), GFP_KERNEL)?;
        let key = Arc::as_ptr(&session).addr();
        let mut sessions = self.0.sessions.lock();
        sessions.try_create_and_insert(key, session.clone(), GFP_KERNEL)?;
        session.tracer.created(&session.name);
        Ok(handler)
    }
}
