// SPDX-License-Identifier: GPL-2.0

//! Secrets, which here are in no keyring.

use hmac::{Hmac, Mac};
use kernel::{prelude::*, sched};
use sha2::Sha256;

pub const LEN: usize = 32;

pub struct Secret(KBox<[u8; LEN]>);

impl Secret {
    pub fn new(_label: &CStr, fill: impl FnOnce(&mut [u8; LEN])) -> Result<Self> {
        sched::might_sleep();
        let mut bytes = KBox::new([0; LEN], GFP_KERNEL)?;
        fill(&mut bytes);
        Ok(Self(bytes))
    }

    pub fn sign(&self, message: &[u8]) -> Result<[u8; LEN]> {
        let hmac = Hmac::<Sha256>::new_from_slice(&*self.0).expect("any length will do");
        Ok(hmac.chain_update(message).finalize().into_bytes().into())
    }

    pub fn has_signed(&self, message: &[u8], mac: &[u8; LEN]) -> bool {
        self.sign(message) == Ok(*mac)
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        sched::might_sleep();
    }
}
