// SPDX-License-Identifier: GPL-2.0

//! Secrets in the kernel's keyring, which can be used but never read.

use core::ptr::{self, NonNull};

use kernel::error::{from_err_ptr, to_result};

use crate::{prelude::*, sys};

/// The bytes in a secret, and in a signature.
pub const LEN: usize = 32;

/// The keyring, for as long as this module is loaded.
static KEYRING: Atomic<*mut sys::key> = Atomic::new(ptr::null_mut());

/// An owned reference to a key. Dropping it takes the key out of its keyring, and sleeps.
pub(crate) struct Key(NonNull<sys::key>);

// SAFETY: A key belongs to no task, and the key service does its own locking.
unsafe impl Send for Key {}
// SAFETY: As above.
unsafe impl Sync for Key {}

impl Key {
    /// # Safety
    ///
    /// `key` must be an error pointer or a reference that the caller gives away.
    unsafe fn adopt(key: *mut sys::key) -> Result<Self> {
        Ok(Self(NonNull::new(from_err_ptr(key)?).ok_or(ENOMEM)?))
    }

    /// Makes the keyring of all secrets.
    ///
    /// # Safety
    ///
    /// It must be made before any [`Secret::new`], and outlive every such call.
    pub(crate) unsafe fn keyring() -> Result<Self> {
        // SAFETY: The name is a C string, and the call returns a reference or an error.
        let this = unsafe { Self::adopt(sys::root_keyring_alloc(c".rdma_rust".as_char_ptr())) }?;
        KEYRING.store(this.0.as_ptr(), Relaxed);
        Ok(this)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { sys::key_invalidate(self.0.as_ptr()) };
        // SAFETY: As above, and this is its last use.
        unsafe { sys::key_put(self.0.as_ptr()) };
    }
}

/// A `logon` key that user space can see in `/proc/keys`, but neither read nor change.
///
/// Dropping it sleeps. Linux then clears its memory.
///
/// # Invariants
///
/// The key's payload, unless it has none, is [`LEN`] bytes long.
pub struct Secret(Key);

impl Secret {
    /// Has `fill` write a secret, of which no other copy is left. `label` is `SERVICE:NAME`. Sleeps.
    pub fn new(label: &CStr, fill: impl FnOnce(&mut [u8; LEN])) -> Result<Self> {
        // A keyring has only one key of each description.
        static COUNT: Atomic<u64> = Atomic::new(0);
        let name = CString::try_from_fmt(fmt!("{label}:{}", COUNT.fetch_add(1, Relaxed)))?;
        // SAFETY: The name is a C string, and the call returns a reference or an error.
        let key = unsafe { Key::adopt(sys::root_logon_key_alloc(name.as_char_ptr())) }?;

        let mut bytes = [0; LEN];
        fill(&mut bytes);
        let (data, keyring) = (bytes.as_mut_ptr().cast(), KEYRING.load(Relaxed));
        // SAFETY: The key is new, `data` has that length and is copied, and the keyring lives as
        // long as this module.
        let made = unsafe {
            sys::key_instantiate_and_link(key.0.as_ptr(), data, LEN, keyring, ptr::null_mut())
        };
        // SAFETY: `data` is writable for that length.
        unsafe { sys::memzero_explicit(data, LEN) };
        // INVARIANT: Nobody has the permission to update the key.
        to_result(made).map(|()| Self(key))
    }

    /// The HMAC-SHA256 of `message`. Never sleeps.
    pub fn sign(&self, message: &[u8]) -> Result<[u8; LEN]> {
        let (_guard, mut mac) = (rcu::read_lock(), [0; LEN]);
        // SAFETY: The key is a live `logon` key, and RCU is held.
        let payload = unsafe { sys::key_payload(self.0 .0.as_ptr()) };
        if payload.is_null() {
            return Err(ENOKEY);
        }
        // SAFETY: RCU keeps the payload, which by the type invariant has that length. The message
        // is readable, and `mac` has room for a digest.
        unsafe { sys::payload_hmac(payload, message.as_ptr(), message.len(), mac.as_mut_ptr()) };
        Ok(mac)
    }

    /// Whether `mac` is the signature of `message`. The time taken does not show where they differ.
    pub fn has_signed(&self, message: &[u8], mac: &[u8; LEN]) -> bool {
        self.sign(message).is_ok_and(|right| {
            // SAFETY: Both have that length.
            unsafe { sys::crypto_memneq(right.as_ptr().cast(), mac.as_ptr().cast(), LEN) == 0 }
        })
    }
}
