// SPDX-License-Identifier: GPL-2.0

//! Tells a client what it may map, and nothing else.

use crate::{
    acl::Enforcement,
    backing::BackingDevice,
    proto::{
        allow::Right,
        digest::Digest,
        list::{List, Listed},
        name::Name,
    },
    session::{Asker, Session},
};
use base::prelude::*;

impl Session {
    pub(crate) fn list(&self, list: &List, asker: &Asker) -> Result<Listed> {
        let acl = &self.exporter.acl;
        if acl.lock().enforcement == Enforcement::Pending {
            return Err(EAGAIN);
        }
        // A look-up can hang, and must not take all the tasks that answer the session's messages.
        if self.is_listing.xchg(true, Acquire) {
            return Err(EALREADY);
        }
        let found = match list {
            List::First => self.first_from(Some(Digest::default()), asker),
            List::After(name) => self.first_from(name.path_digest().successor(), asker),
            List::Only(name) => self.describe(name, true),
        };
        self.is_listing.store(false, Release);
        let lacks_key = *list == List::First && self.may_lack_key(&acl.lock());
        let found = found?.ok_or(if lacks_key { ENOKEY } else { ENOENT })?;
        Ok(Listed::clone(&found))
    }

    /// Goes through the names of exports and of rules, in the order of their digests.
    #[inline(never)]
    fn first_from(&self, mut from: Option<Digest>, asker: &Asker) -> Result<Option<KBox<Listed>>> {
        while let Some(digest) = from {
            let Some(name) = &self.name_from(digest) else {
                break;
            };
            if let Some(listed) = self.describe(name, false)? {
                return Ok(Some(listed));
            }
            asker.path.is_up().then_some(()).ok_or(ECONNABORTED)?;
            from = name.path_digest().successor();
        }
        Ok(None)
    }

    #[inline(never)]
    fn name_from(&self, digest: Digest) -> Option<Name> {
        let exported = self.exporter.catalog.lock().first_from(&digest);
        let ruled = self.exporter.acl.lock().rules.first_name_from(digest);
        let both = [&exported, &ruled].into_iter().flatten();
        both.min_by_key(|name| name.path_digest()).cloned()
    }

    /// The device called `name`, if it exists and the client may map it.
    ///
    /// The answer is boxed, since each frame that passed it on would keep a kilobyte for it.
    #[inline(never)]
    fn describe(&self, name: &Name, with_holder: bool) -> Result<Option<KBox<Listed>>> {
        let right = self.best_right(name);
        if right == Right::None {
            return Ok(None);
        }
        let backing = match self.exporter.find(&self.name, name, false) {
            Ok(backing) => backing,
            Err(refused) if refused.error == ENOMEM => return Err(ENOMEM),
            Err(_) => return Ok(None),
        };
        self.listed(name, &backing, right, with_holder).map(Some)
    }

    /// Its frame is large, and must not lie beneath the open of a device.
    #[inline(never)]
    fn listed(
        &self,
        name: &Name,
        backing: &BackingDevice,
        right: Right,
        with_holder: bool,
    ) -> Result<KBox<Listed>> {
        let (writers, holder) = self.exporter.claims.holders(backing, &self.name);
        let tells = with_holder && right >= Right::Write;
        let sessions = if tells {
            self.dirs.users(&backing.device)
        } else {
            0
        };
        let listed = Listed {
            name: name.clone(),
            sectors: backing.device.sectors(),
            right,
            writers: writers.try_into().unwrap_or(u16::MAX),
            holder: holder.filter(|_| tells),
            sessions: sessions.try_into().unwrap_or(u8::MAX),
            addresses: self.exporter.catalog.lock().addresses,
        };
        Ok(KBox::new(listed, GFP_KERNEL)?)
    }
}
