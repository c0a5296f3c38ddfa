// SPDX-License-Identifier: GPL-2.0

//! Unloading the modules, and loading the installed ones.

use std::{collections::BTreeMap, ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use super::snapshot::Module;
use crate::{
    error::{bail, Result},
    modules::{image::Image, installed::Installed, Loaded, SERVER},
    name::{shown, Name},
    state::Host,
    steps::Steps,
    system,
};

/// The installed modules that are to take the place of the loaded ones.
pub struct Replacement(BTreeMap<String, Image>);

/// Returns false at the first that stays.
pub fn unload(loaded: &[Loaded], steps: &mut Steps) -> bool {
    loaded.iter().rev().all(|module| {
        let rmmod = || system::output("rmmod", &[module.name]).map(drop);
        steps.run(format!("unload {}", module.name), rmmod)
    })
}

fn modprobe(module: &str, parameters: &[(&String, &Name)]) -> Result {
    // These are known to be ours, and an `install` line would pass the values through a shell.
    let mut words = vec![b"--ignore-install".to_vec(), module.into()];
    for (name, value) in parameters {
        words.push([name.as_bytes(), b"=", value.as_bytes()].concat());
    }
    let words: Vec<_> = words.iter().map(|word| OsStr::from_bytes(word)).collect();
    system::output("modprobe", &words).map(drop)
}

impl Replacement {
    /// Fails unless each is there with all that it needs, from one build for this kernel.
    pub fn find(host: &Host, installed: &Installed, wanted: &[Module]) -> Result<Self> {
        let (release, mut images) = (host.release().unwrap_or_default(), BTreeMap::new());
        let mut first: Option<&PathBuf> = None;
        for Module { name, .. } in wanted {
            let Some(entry) = installed.get(name) else {
                bail!("the Rust {name} is not installed for Linux {release}; see `dkms status`");
            };
            let (path, image) = (shown(&entry.path), Image::read(&entry.path)?);
            if image.release() != Some(&release) {
                bail!("{path} was not built for Linux {release}");
            }
            if name == SERVER && !image.has_parameter("claims_file") {
                bail!("{path} is older than this rnbdctl, and would admit everybody");
            }
            if let Some(missing) = entry.needs.iter().find(|file| !file.exists()) {
                bail!(
                    "{name} needs {}, which is gone; run `depmod`",
                    shown(missing)
                );
            }
            let first = *first.get_or_insert(&entry.path);
            if first.parent() != entry.path.parent() {
                bail!(
                    "{} and {path} are of two installations; remove one",
                    shown(first)
                );
            }
            images.insert(name.clone(), image);
        }
        Ok(Self(images))
    }

    /// Whether none of `loaded` is another build.
    pub fn is_loaded(&self, loaded: &[Loaded]) -> bool {
        let is_same = |it: &Loaded| self.0.get(it.name).is_some_and(|new| it.is(&new.build_id));
        loaded.iter().all(is_same)
    }

    /// Fails if the kernel would refuse one, as for its signature.
    pub fn check(&self, host: &Host, loaded: &[Loaded]) -> Result {
        // Only root may ask, and anybody may make a dry run.
        if !system::is_this_machine(host) || !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        for (name, image) in loaded.iter().filter_map(|it| self.0.get_key_value(it.name)) {
            let refuses = format!("the kernel refuses the installed {name}");
            image.offer().map_err(|why| why.context(refuses))?;
        }
        Ok(())
    }

    /// Gives it the parameters that it had, in place of those in `modprobe.d`.
    pub fn load(&self, host: &Host, module: &Module, steps: &mut Steps) -> bool {
        let Module { name, parameters } = module;
        let is_known = |(key, _): &(&String, _)| self.0[name].has_parameter(key);
        let parameters: Vec<_> = parameters.iter().filter(is_known).collect();
        let dir = host.sysfs.join("module").join(name).join("parameters");
        steps.run(format!("load {name}"), || {
            modprobe(name, &parameters)?;
            // That does nothing if somebody else has loaded the module meanwhile.
            let mut all = parameters.iter();
            match all.find(|(key, value)| dir.name(key).as_ref() != Some(value)) {
                None => Ok(()),
                Some((key, value)) => bail!("its {key} is not {value}; add --reload"),
            }
        })
    }
}
