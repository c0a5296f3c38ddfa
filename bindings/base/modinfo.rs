// SPDX-License-Identifier: GPL-2.0

//! Declaring a module.

/// The `version` of every module. It tells them from the C modules of the same names.
pub const VERSION: &str = "version=0.2.0-rust";

/// Returns `text` as a `.modinfo` entry; `N` must leave room for the NUL.
pub const fn entry<const N: usize>(text: &str) -> [u8; N] {
    let text = text.as_bytes();
    assert!(text.len() + 1 == N);
    let mut entry = [0; N];
    let mut i = 0;
    while i < text.len() {
        entry[i] = text[i];
        i += 1;
    }
    entry
}

/// Adds `key=value` to what `modinfo` prints.
#[doc(hidden)]
#[macro_export]
macro_rules! modinfo_entry {
    ($text:expr) => {
        const _: () = {
            #[link_section = ".modinfo"]
            #[used(compiler)]
            static ENTRY: [u8; $text.len() + 1] = $crate::modinfo::entry($text);
        };
    };
}

/// Declares a GPL module, like [`kernel::prelude::module!`], with a version and with parameters
/// that appear in `/sys/module`.
///
/// A parameter is a `bool`, `u16`, `u32` or [`Text`](crate::param::Text), and is read with
/// `crate::params::NAME.get()`. Its mode is `0o444` or, except for text, `0o644`. A value that
/// `check` refuses gets `EINVAL`.
///
/// ```ignore
/// base::module! {
///     type: Server,
///     name: "server",
///     description: "An example",
///     params: {
///         depth: u32 {
///             default: 512,
///             mode: 0o444,
///             description: "Requests in flight",
///             check: |depth| *depth > 0,
///         },
///     },
/// }
/// ```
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
        ::kernel::prelude::module! {
            type: $type,
            name: $name,
            description: $description,
            license: "GPL",
        }

        $(
            #[allow(non_upper_case_globals)]
            mod params {
                #[allow(unused_imports)]
                use super::*;

                $(
                    pub(crate) static $param: $crate::param::Param<$kind> =
                        $crate::param::Param::<$kind>::new($default, $mode)$(.check($check))?;
                )*
            }
        )?

        // Kbuild exports no symbol with this name in its path.
        mod __module_info {
            $crate::modinfo_entry!($crate::modinfo::VERSION);

            $($(
                $crate::modinfo_entry!(concat!("parm=", stringify!($param), ":", $help));
                $crate::modinfo_entry!(
                    concat!("parmtype=", stringify!($param), ":", stringify!($kind))
                );
                const _: () = {
                    #[link_section = "__param"]
                    #[used(compiler)]
                    static PARAM: ::kernel::module_param::KernelParam =
                        super::params::$param.describe(
                            ::kernel::c_str!(stringify!($param)),
                            $crate::this_module!(super),
                        );
                };
            )*)?
        }
    };
}
