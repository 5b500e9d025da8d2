//! Checks each thing that can stop a first run, and then makes one.

use ramet_core::{Context, Error, Result};
use ramet_node::{Check, VmInfo, has_hardware_virtualization};

use crate::config::HostKind;
use crate::environment::Environment;
use crate::stock_kernel::guest_error;

/// A first run stores a kernel, a disk and a template.
const MIN_FREE_BYTES: u64 = 512 << 20;
/// The checks without which no guest can start.
const ESSENTIAL: [&str; 5] = ["emulated host", "kvm", "linux guests", "kernel", "disks"];

/// `run_trial` runs a command in a guest.
pub fn checks(env: &Environment, run_trial: impl FnOnce() -> Result<VmInfo>) -> Vec<Check> {
    let host = env.host.doctor();
    let mut checks =
        host.unwrap_or_else(|error| vec![Check::new("emulated host", Err::<&str, _>(error))]);
    checks.push(Check::new("home", check_home(env)));
    checks.push(Check::new("kernel", check_kernel(env)));
    checks.push(check_program("disks", "mke2fs", "e2fsprogs"));
    if !has_hardware_virtualization() || env.config.host == HostKind::Emulated {
        checks.push(check_program("emulation", "qemu-system-x86_64", "qemu-system-x86"));
    }

    let obstacle =
        checks.iter().find(|check| !check.ok && ESSENTIAL.contains(&check.name.as_str()));
    let trial = match obstacle {
        Some(check) => Err(Error::failed(format_args!("not tried; see the line {:?}", check.name))),
        None => run_trial(),
    };
    // Only a real start shows whether a process can enter its cgroup.
    if let Ok(VmInfo { uncapped: Some(why), .. }) = &trial
        && let Some(limits) = checks.iter_mut().find(|check| check.name == "cpu limits" && check.ok)
    {
        limits.ok = false;
        limits.detail = format!("VMs run uncapped: {why}");
    }
    checks.push(Check::new("guest", trial.map(|_| "a Linux guest started, and ran a command")));
    checks
}

fn check_home(env: &Environment) -> Result<String> {
    let home = env.config.home.display();
    let free =
        ramet_devices::free_bytes(&env.scratch_file().cannot(format_args!("write in {home}"))?);
    if free < MIN_FREE_BYTES {
        let fix = "make room, or set RAMET_HOME to another folder";
        return Err(Error::failed(format_args!("{home} has only {} MiB free; {fix}", free >> 20)));
    }
    Ok(format!("{home}, with {} MiB free", free >> 20))
}

fn check_kernel(env: &Environment) -> Result<String> {
    Ok(format!("guests boot Linux {}", env.guest_assets()?.check().map_err(guest_error)?))
}

fn check_program(name: &str, program: &str, package: &str) -> Check {
    let path = which::which(program).or_else(|_| which::which(format!("/sbin/{program}")));
    let missing = |_| Error::failed(format_args!("{program} is missing; install {package}"));
    Check::new(name, path.map(|path| path.display().to_string()).map_err(missing))
}
