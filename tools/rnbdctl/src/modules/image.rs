// SPDX-License-Identifier: GPL-2.0

//! The file of a kernel module.

use std::{ffi::OsStr, fs, io, path::Path};

use object::{read::elf::ElfFile64, Endianness, Object, ObjectSection};
use rustix::{io::Errno, system::init_module};

use super::{build_id, BUILD_ID_SECTION};
use crate::{
    error::{bail, Error, Result},
    name::{plain, shown},
    system,
};

pub struct Image {
    pub build_id: Option<String>,
    /// What `modinfo` shows, each as `FIELD=VALUE`.
    info: Vec<String>,
    bytes: Vec<u8>,
}

fn unpack(path: &Path) -> Result<Vec<u8>> {
    let program = match path.extension().and_then(OsStr::to_str) {
        Some("xz") => "xz",
        Some("zst") => "zstd",
        Some("gz") => "gzip",
        _ => return Ok(fs::read(path)?),
    };
    system::output(program, &["-dc".as_ref(), "--".as_ref(), path.as_os_str()])
}

impl Image {
    fn parse(bytes: Vec<u8>) -> Result<Self> {
        let elf = ElfFile64::<Endianness>::parse(&*bytes).map_err(Error::new)?;
        let section = |name| elf.section_by_name(name)?.data().ok();
        let info = section(".modinfo").unwrap_or_default();
        Ok(Self {
            build_id: section(BUILD_ID_SECTION).and_then(build_id),
            info: info.split(|&byte| byte == 0).map(plain).collect(),
            bytes,
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        (unpack(path).and_then(Self::parse)).map_err(|error| error.context(shown(path)))
    }

    fn fields<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        (self.info.iter()).filter_map(move |entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// The kernel that it was built for.
    pub fn release(&self) -> Option<&str> {
        self.fields("vermagic").next()?.split(' ').next()
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        let mut all = self.fields("parm").chain(self.fields("parmtype"));
        all.any(|entry| entry.split(':').next() == Some(name))
    }

    /// Asks the kernel whether it would take this in place of the module of its name, which must
    /// be loaded. Linux checks the signature and the version before it finds the name taken.
    pub fn offer(&self) -> Result {
        match init_module(&self.bytes, c"") {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => bail!("{}; `dmesg` may say more", io::Error::from(errno)),
        }
    }
}
