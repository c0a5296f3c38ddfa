// SPDX-License-Identifier: GPL-2.0

//! On the server: taking a device from its clients.

use std::{fs, os::unix::ffi::OsStrExt};

use crate::{
    causes,
    claim::Claim,
    cli,
    error::{bail, Result, Status},
    name::Name,
    output::Format,
    state::{Host, Implementation},
    steps::Steps,
    values::components,
};

pub fn close(host: &Host, device: &Name, session: Option<&Name>) -> Result {
    host.server_ctl()?;
    let sessions = host.server().into_iter().flat_map(|server| server.sessions);
    let exports: Vec<_> = sessions
        .flat_map(|session| session.exports)
        .filter(|export| session.is_none_or(|session| export.session == *session))
        .filter(|export| {
            export.backing == *device || components(&export.device) == components(device)
        })
        .collect();
    match exports.as_slice() {
        [] => bail!("no such session has {device} open; `rnbdctl list` shows what is"),
        [export] => {
            export.dir.write("force_close", "1", &[])?;
            // The C server reports success without closing, while the session opens or closes.
            if host.implementation("rnbd_server") == Implementation::C && export.dir.exists() {
                bail!("{device} is still open, since its session was busy; try again");
            }
            Ok(())
        }
        _ => {
            let all = exports
                .iter()
                .map(|e| format!("{} in session {}", e.backing, e.session));
            let all = all.collect::<Vec<_>>().join(", ");
            bail!("{device} is ambiguous: {all}; name the kernel's device and give --session")
        }
    }
}

/// The kernel's name for the device whose node, or a link to that, is `path`.
fn kernel_name(path: &Name) -> Option<Name> {
    let path = path.as_path();
    let node = fs::canonicalize(path).ok().filter(|_| path.is_absolute())?;
    Some(Name::new(
        node.strip_prefix("/dev").ok()?.as_os_str().as_bytes(),
    ))
}

/// The claims on the one device that is called `device`.
fn claims_on<'a>(claims: &'a [Claim], device: &Name) -> Result<Vec<&'a Claim>> {
    let backing = kernel_name(device).unwrap_or_else(|| device.clone());
    let named = claims.iter().filter(|claim| {
        claim.key.as_bytes() == device.as_bytes()
            || claim.backing.as_ref() == Some(&backing)
            || components(&claim.device) == components(device)
    });
    let named: Vec<_> = named.collect();
    let Some(Claim { key, .. }) = named.first() else {
        bail!("no client has a claim on {device}; `rnbdctl list` shows the claims");
    };
    if named.iter().any(|claim| claim.key != *key) {
        let all = named.iter().map(|c| format!("{} of {}", c.key, c.label()));
        let all = all.collect::<Vec<_>>().join(", ");
        bail!("{device} is ambiguous: {all}; give one of these keys");
    }
    Ok(claims.iter().filter(|claim| claim.key == *key).collect())
}

pub fn release(host: &Host, command: &cli::Release, format: Format) -> Result<Status> {
    let ctl = host.server_ctl()?;
    if !ctl.join("release").exists() {
        bail!("this server keeps no record of writers, and so has no claims");
    }
    let (action, word) = match &command.device {
        None => ("drop the damaged entries".into(), "damaged".into()),
        Some(device) => {
            let claims = Claim::read_all(&ctl)?;
            let claims = claims_on(&claims, device)?;
            let labels: Vec<_> = claims.iter().map(|claim| claim.label()).collect();
            let action = format!("release {device}, which stops {}", labels.join(" and "));
            (action, claims[0].key.clone())
        }
    };
    let mut steps = Steps::default();
    steps.run(action, || ctl.write("release", word, causes::RELEASE));
    steps.report(format)
}
