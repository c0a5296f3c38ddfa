// SPDX-License-Identifier: GPL-2.0

//! `bindings/base` for the host. What needs no more of Linux than [`sys`] has is the same file.

use kernel::prelude::*;

#[path = "../../base/cpu.rs"]
pub mod cpu;
pub mod module;
#[path = "../../base/pages.rs"]
pub mod pages;
pub mod param;
#[path = "../../base/payload.rs"]
pub mod payload;
#[path = "../../base/prelude.rs"]
pub mod prelude;
#[path = "../../base/random.rs"]
pub mod random;
#[path = "../../base/scatter.rs"]
pub mod scatter;
pub mod secret;
pub mod sync;
mod sys;
pub mod sysfs;
#[path = "../../base/text.rs"]
pub mod text;
pub mod thread;
#[path = "../../base/time.rs"]
pub mod time;
pub mod trace;
pub mod work;

// A trace is of more use with every line in it.
pub use kernel::{pr_err as err_limited, pr_info as info_limited, pr_warn as warn_limited};

/// The host is like the newest series.
mod series {
    pub(crate) mod prelude {
        pub use kernel::sync::{new_spinlock_irq, SpinLockIrq, SpinLockIrqGuard};
    }
}

/// There is one network namespace, and its interfaces have no names.
pub mod net {
    pub struct Namespace;

    impl Namespace {
        pub fn initial() -> &'static Self {
            &Self
        }

        pub fn as_raw(&self) -> *const Self {
            self
        }
    }

    pub fn interface_index(_name: &[u8]) -> Option<u32> {
        None
    }
}

pub mod pin {
    use kernel::prelude::*;

    pub struct ModulePin(&'static ThisModule);

    impl ModulePin {
        pub fn new(module: &'static ThisModule) -> Option<Self> {
            module.get().map(|()| Self(module))
        }
    }

    impl Drop for ModulePin {
        fn drop(&mut self) {
            self.0.put();
        }
    }
}

/// Nothing reclaims memory here, so there is nothing to set aside.
pub mod reserve {
    use kernel::{prelude::*, sync::Arc};

    pub struct Reserve;

    impl Reserve {
        pub fn new(_bytes: usize) -> Result<Arc<Self>> {
            Ok(Arc::new(Self, GFP_KERNEL)?)
        }

        pub fn refill(&self) -> Option<u64> {
            None
        }

        pub fn make_room(&self) {}
    }
}

pub fn errno(n: i32) -> Error {
    match n {
        1..512 => Error::from_errno(-n),
        _ => EIO,
    }
}
