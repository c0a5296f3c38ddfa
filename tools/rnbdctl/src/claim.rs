// SPDX-License-Identifier: GPL-2.0

//! The server's record of who has each device for writing.

use serde::Serialize;

use crate::{
    error::{Error, Result},
    name::Name,
    sysfs::Dir,
};

#[derive(Serialize)]
pub struct Claim {
    /// The same for all claims on one device.
    pub key: String,
    pub state: String,
    /// The kernel's name for the device, if that is present.
    pub backing: Option<Name>,
    /// Whether the server can recognise the device after a reboot.
    pub identity: bool,
    pub mode: String,
    pub addresses: Vec<String>,
    pub session: Name,
    pub device: Name,
}

impl Claim {
    fn parse(line: &str) -> Option<Self> {
        let [key, state, backing, identity, mode, addresses, session, device, ..] =
            line.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            key: key.into(),
            state: state.into(),
            backing: (backing != "-").then(|| Name::from_kernel(backing)),
            identity: identity == "yes",
            mode: mode.into(),
            addresses: addresses.split(',').map(String::from).collect(),
            session: Name::from_kernel(session),
            device: Name::from_kernel(device),
        })
    }

    pub fn read_all(ctl: &Dir) -> Result<Vec<Self>> {
        let parse = |line: String| {
            Self::parse(&line).ok_or_else(|| Error::new(format!("cannot read the claim '{line}'")))
        };
        ctl.listing("claims")?.into_iter().map(parse).collect()
    }

    pub fn label(&self) -> String {
        format!("{}@{}", self.device, self.session)
    }

    /// Whether it stands although its session has ended.
    pub fn awaits_its_client(&self) -> bool {
        matches!(&*self.state, "away" | "unheld")
    }
}
