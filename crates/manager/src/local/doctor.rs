//! What this host can do, and the fix for what it cannot.

use super::Local;
use super::cgroup::Parent;
use super::facts::{Facts, check_linux_guests, open_kvm};
use crate::{Check, Error, Result};

impl Local {
    pub fn doctor(&self) -> Result<Vec<Check>> {
        let paging = |facts: &Facts| {
            if facts.two_level_paging { "two-level paging" } else { "shadow paging" }
        };
        let cgroup = Parent::find(&self.config).map_err(|why| format!("VMs run uncapped: {why}"));
        let cpuset = cgroup
            .as_ref()
            .map_err(|_| Error::failed("needs a cgroup"))
            .and_then(Parent::placement);
        let folder =
            |parent: &Parent| parent.folders().next().map(|path| path.display().to_string());
        Ok(vec![
            Check::new(
                "kvm",
                open_kvm()
                    .and_then(|_| self.facts())
                    .map(|facts| format!("/dev/kvm works, with {}", paging(facts))),
            ),
            Check::new(
                "linux guests",
                check_linux_guests().map(|()| "the CPU has hardware virtualization"),
            ),
            Check::new(
                "cpu limits",
                cgroup
                    .as_ref()
                    .map(|parent| format!("under {}", folder(parent).unwrap_or_default())),
            ),
            Check::new("confinement", ramet_vmm::process::check_confinement()),
            Check::new("cpu placement", cpuset.map(|cpus| format!("on CPUs {cpus}"))),
            Check::new(
                "ondemand",
                ramet_memory::check_userfaultfd().map(|()| "userfaultfd is permitted"),
            ),
        ])
    }
}
