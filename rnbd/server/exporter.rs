// SPDX-License-Identifier: GPL-2.0

//! What all sessions share: the search path, the allow-list, the claims and the like.

use crate::{
    acl::{AllowList, Enforcement, Rules},
    backing::{boot_id, BackingDevice},
    catalog::Catalog,
    claims::Claims,
    hosts::Hosts,
    params,
    proto::{
        allow::Subject,
        digest::Digest,
        host::Host,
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
    #[pin]
    pub(crate) hosts: Mutex<Hosts>,
    #[pin]
    pub(crate) catalog: Mutex<Catalog>,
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
            hosts <- new_mutex!(Hosts::default()),
            catalog <- new_mutex!(Catalog::default()),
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
        let path = self.resolve(session, name, &mut buffer)?;
        BackingDevice::open(path, writable, self.boot).map_err(|error| match error {
            ENOMEM => error.into(),
            _ => Refused::new(error, "no such block device, or it refuses"),
        })
    }

    /// Builds in `buffer` the path of an export, or else that of `name` beneath the search path.
    fn resolve<'b>(
        &self,
        session: &Name,
        name: &Name,
        buffer: &'b mut [u8],
    ) -> Result<&'b CStr, Refused> {
        if let Some(path) = self.catalog.lock().path_of(name) {
            let terminated = Iterator::chain(path.as_bytes().iter(), &[0]);
            (buffer.iter_mut().zip(terminated)).for_each(|(to, from)| *to = *from);
            return Ok(CStr::from_bytes_until_nul(buffer).map_err(|_| EINVAL)?);
        }
        let (session, _) = Host::split_session(session.as_bytes());
        (self.search_path.resolve(session, name.as_bytes(), buffer))
            .map_err(|bad| Refused::new(EINVAL, bad.reason()))
    }

    pub(crate) fn is_write_through(&self, name: &Name) -> bool {
        self.write_through.lock().get(&name.path_digest()).is_some()
    }

    /// Takes hold of the device at `path` if a claim on it stands. It reads sysfs too.
    pub(crate) fn reclaim(&self, path: &CStr) -> Result {
        (self.claims).reclaim(&BackingDevice::open(path, false, self.boot)?.settled())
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
        let path = self.resolve(&Name::default(), name, &mut buffer);
        Number::look_up(path.ok()?).ok()
    }
}
