// SPDX-License-Identifier: GPL-2.0

//! What another list of rules would take from the server's present clients.

use rnbd_proto::{
    access::AccessMode,
    allow::{Right, Subject},
    clients::{Client, Clients},
    name::Name,
};

use crate::{
    claim::Claim,
    error::{bail, Result},
    rules::Lookup,
    state::{Host, Server},
    values::split_session,
};

/// A live mapping, or one whose claim waits for it.
pub struct Holder {
    label: String,
    device: Name,
    addresses: Vec<Client>,
    needs: Right,
    is_live: bool,
}

/// The client of `session`, once for each of its addresses.
pub fn clients<'a>(
    session: &crate::name::Name,
    addresses: impl IntoIterator<Item = &'a String>,
) -> Vec<Client> {
    let (_, host) = split_session(session);
    let parse = |address: &String| Clients::parse(address.as_bytes());
    let addresses = addresses.into_iter().filter_map(parse);
    addresses.map(|address| Client { address, host }).collect()
}

fn needed_for(mode: &str) -> Right {
    AccessMode::parse(mode.as_bytes()).map_or(Right::Write, Right::needed_for)
}

impl Holder {
    fn live(server: &Server) -> impl Iterator<Item = Self> + '_ {
        server.sessions.iter().flat_map(|session| {
            session.exports.iter().filter_map(|export| {
                Some(Self {
                    label: format!("{}@{}", export.device, session.name),
                    device: Name::new(export.device.as_bytes())?,
                    addresses: clients(
                        &session.name,
                        session.paths.iter().map(|path| &path.source),
                    ),
                    needs: needed_for(&export.mode),
                    is_live: true,
                })
            })
        })
    }

    fn away(claim: &Claim) -> Option<Self> {
        Some(Self {
            label: claim.label(),
            device: Name::new(claim.device.as_bytes())?,
            addresses: clients(&claim.session, &claim.addresses),
            needs: needed_for(&claim.mode),
            is_live: false,
        })
    }

    pub fn all(host: &Host) -> Result<Vec<Self>> {
        let claims = Claim::read_all(&host.server_ctl()?)?;
        let Some(server) = host.server() else {
            bail!("rnbd_server has been unloaded");
        };
        Ok(Self::of(&server, &claims))
    }

    pub fn of(server: &Server, claims: &[Claim]) -> Vec<Self> {
        let away = claims.iter().filter(|claim| claim.awaits_its_client());
        let away = away.filter_map(Self::away);
        Self::live(server).chain(away).collect()
    }

    pub fn is_within(&self, subject: &Subject) -> bool {
        let mut addresses = self.addresses.iter();
        subject.covers(&self.device) && addresses.any(|own| subject.clients.includes(own))
    }

    /// What going from `old` to `new` would do to it, as an action. A list that is off is `None`.
    pub fn cut(&self, old: Option<&Lookup<'_>>, new: &Lookup<'_>) -> Option<String> {
        let label = &self.label;
        let before = |address| match old {
            None => self.needs,
            Some(old) => self.needs.min(old.right(address, &self.device)),
        };
        let after = |address| new.right(address, &self.device);
        let left = self.addresses.iter().map(after).max()?;
        if !self.is_live {
            return (left < self.needs).then(|| format!("end the claim of {label}"));
        }
        let had = self.addresses.iter().map(before).max()?;
        if left < had {
            return Some(match left {
                Right::None => format!("cut off {label}"),
                Right::Write => format!("take the right to share from {label}"),
                _ => format!("make {label} read-only"),
            });
        }
        let lost = self.addresses.iter().filter(|own| after(own) < before(own));
        let lost: Vec<_> = lost.map(|own| own.address.to_string()).collect();
        (!lost.is_empty()).then(|| format!("close the path of {label} from {}", lost.join(" and ")))
    }
}
