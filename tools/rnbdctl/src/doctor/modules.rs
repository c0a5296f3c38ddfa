// SPDX-License-Identifier: GPL-2.0

//! The checks of the installed modules against the loaded ones.

use super::Doctor;
use crate::{
    modules::{self, image::Image, installed::Installed},
    upgrade,
};

const BUILD: &str = "do not boot it until they are: install its headers and source, and run \
    `dkms autoinstall -k RELEASE`, or `make install` for it";

impl Doctor<'_> {
    pub fn installed_modules(&mut self) {
        let loaded = modules::loaded(self.host);
        let installed = Installed::for_running_kernel(self.host);
        let mut stale = Vec::new();
        for module in &loaded {
            match installed.get(module.name).map(|it| Image::read(&it.path)) {
                Some(Ok(image)) if image.build_id != module.build_id => stale.push(module.name),
                Some(Err(error)) => self.warn("modules", error, "install the modules again"),
                _ => {}
            }
        }
        if !stale.is_empty() {
            let detail = format!(
                "other builds are installed than the loaded {}",
                stale.join(", ")
            );
            self.warn("modules", detail, "run `rnbdctl upgrade`");
        }
        if upgrade::is_unfinished(self.host) {
            self.warn(
                "modules",
                "an upgrade is unfinished",
                "run `rnbdctl upgrade` again",
            );
        }
        for (release, installed) in Installed::for_newer_kernels(self.host) {
            let names = loaded.iter().map(|module| module.name);
            let missing: Vec<_> = names.filter(|name| installed.get(name).is_none()).collect();
            if !missing.is_empty() {
                let missing = missing.join(", ");
                let detail =
                    format!("these are not built for the newer Linux {release}: {missing}");
                self.warn("kernel", detail, BUILD);
            }
        }
    }
}
