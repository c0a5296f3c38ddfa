// SPDX-License-Identifier: GPL-2.0

//! Loading and unloading a module.

use kernel::{prelude::*, Module};

/// A module that is loaded. Dropping it waits for its users, and unloads it.
pub struct Loaded {
    this: &'static ThisModule,
    _state: Box<dyn Send>,
}

impl Loaded {
    #[doc(hidden)]
    pub fn new<M: Module + 'static>() -> Result<Self> {
        let this = ThisModule::leaked();
        let _state = Box::new(M::init(this)?);
        Ok(Self { this, _state })
    }

    /// Whether `rmmod` would be refused now.
    pub fn is_in_use(&self) -> bool {
        self.this.is_in_use()
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.this.begin_unload();
    }
}

/// Gives the crate a function `load`, and a public module `params`.
#[macro_export]
macro_rules! module {
    (
        type: $type:ty,
        name: $name:tt,
        description: $description:tt
        $(, params: {
            $($param:ident: $kind:ty {
                default: $default:expr,
                mode: $mode:expr,
                description: $help:literal
                $(, check: $check:expr)? $(,)?
            }),* $(,)?
        })? $(,)?
    ) => {
        /// Loads the module on the present task's host.
        pub fn load() -> $crate::prelude::Result<$crate::module::Loaded> {
            $crate::module::Loaded::new::<$type>()
        }

        $(
            /// The module's parameters, which all hosts share.
            #[allow(non_upper_case_globals)]
            pub mod params {
                #[allow(unused_imports)]
                use super::*;
                $(
                    #[doc = $help]
                    pub static $param: $crate::param::Param<$kind> =
                        $crate::param::Param::<$kind>::new($default)$(.check($check))?;
                )*
            }
        )?
    };
}
