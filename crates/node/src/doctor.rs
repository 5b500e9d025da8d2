//! What this host can do, and the fix for what it cannot.

use ramet_core::{Error, Result};

use crate::info::Check;
use crate::kvm::check_linux_guests;
use crate::node::Node;
use crate::notices;

pub fn doctor(node: &Node) -> Vec<Check> {
    let cgroups = node.usable_cgroups();
    let cpu_limits = match &cgroups {
        Ok(hierarchy) => Ok(format!("under {}", hierarchy.cpu_folder().display())),
        Err(why) => Err(Error::failed(notices::uncapped(why))),
    };
    let placement = match &cgroups {
        Ok(hierarchy) => hierarchy.available_cpus().map_err(Error::failed),
        Err(_) => Err(Error::failed("needs a cgroup")),
    };
    let ending = ramet_cgroup::what_ends_vms(cgroups.as_ref().ok());
    let logout = ending.map_or(Ok("VMs keep running"), |ending| Err(Error::failed(ending)));
    let linux_guests = check_linux_guests().map(|()| "the CPU has hardware virtualization");
    let ondemand = ramet_memory::check_userfaultfd().map(|()| "userfaultfd is permitted");
    vec![
        Check::new("kvm", check_kvm(node)),
        Check::new("linux guests", linux_guests),
        Check::new("cpu limits", cpu_limits),
        Check::new("logout", logout),
        Check::new("confinement", ramet_vmm::process::check_confinement().map_err(Error::failed)),
        Check::new("cpu placement", placement.map(|cpus| format!("on CPUs {cpus}"))),
        Check::new("ondemand", ondemand.map_err(Error::failed)),
    ]
}

fn check_kvm(node: &Node) -> Result<String> {
    node.runtime.open_kvm()?;
    let paging = if node.kvm()?.two_level_paging { "two-level paging" } else { "shadow paging" };
    Ok(format!("/dev/kvm works, with {paging}"))
}
