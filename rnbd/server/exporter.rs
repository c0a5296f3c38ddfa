// SPDX-License-Identifier: GPL-2.0

//! What all sessions share: the search path, the allow-list, the claims and the like.

use crate::{
    acl::{AllowList, Enforcement, Rules},
    backing::{boot_id, BackingDevice},
    claims::Claims,
    params,
    proto::{
        allow::Subject,
        digest::Digest,
        name::Name,
        search_path::{SearchPath, PATH_MAX},
    },
    refused::Refused,
};
use base::prelude::*;
use block::device::Number;
use rtrs_server::Quota;

#[pin_data]
pub(crate) struct Exporter {
    boot: Digest,
    search_path: SearchPath<'static>,
    /// The device ids that clients hold.
    pub(crate) devices: Arc<Quota>,
    #[pin]
    pub(crate) claims: Claims,
    #[pin]
    pub(crate) acl: Mutex<AllowList>,
    /// The names whose devices are exported without their cache, by [`Name::path_digest`].
    #[pin]
    pub(crate) write_through: Mutex<RBTree<Digest, Name>>,
}

impl Exporter {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let search_path = SearchPath::new(params::dev_search_path.get());
        if search_path.has_ignored_text() {
            pr_warn!("dev_search_path: what follows %SESSNAME% is ignored\n");
        }
        let boot = boot_id()?;
        let claims = Claims::load(&boot)?;
        let enforcement = match params::access_control.get() {
            true => Enforcement::Pending,
            false => Enforcement::Off,
        };
        let (rules, devices) = (Rules::default(), Quota::new()?);
        let this = pin_init!(Self {
            boot,
            search_path,
            devices,
            claims <- claims,
            acl <- new_mutex!(AllowList { enforcement, rules }),
            write_through <- new_mutex!(RBTree::new()),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Opens the device that `session` calls `name`. It reads sysfs: see [`crate::backing`].
    pub(crate) fn find(
        &self,
        session: &Name,
        name: &Name,
        writable: bool,
    ) -> Result<BackingDevice, Refused> {
        let mut buffer = KVec::from_elem(0, PATH_MAX, GFP_KERNEL)?;
        let path = self
            .search_path
            .resolve(session.as_bytes(), name.as_bytes(), &mut buffer)
            .map_err(|bad| Refused::new(EINVAL, bad.reason()))?;
        BackingDevice::open(path, writable, self.boot).map_err(|error| match error {
            ENOMEM => error.into(),
            _ => Refused::new(error, "no such block device, or it refuses"),
        })
    }

    pub(crate) fn is_write_through(&self, name: &Name) -> bool {
        self.write_through.lock().get(&name.path_digest()).is_some()
    }

    /// Takes hold of the device at `path` if a claim on it stands. It reads sysfs too.
    pub(crate) fn reclaim(&self, path: &CStr) -> Result {
        (self.claims).reclaim(&BackingDevice::open(path, false, self.boot)?)
    }

    /// Whether two rules reach one device, by whatever names.
    pub(crate) fn may_be_same(&self, a: &Subject, b: &Subject) -> bool {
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
}
