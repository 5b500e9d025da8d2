//! Programs built into the agent, so that images need not bring them. The first word names one.

mod clock;
mod copy;
mod files;
mod layer;

use std::fs::File;
use std::io;
use std::process::ExitCode;

use crate::support::{Context, warn};

pub fn run() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    let result = match name.to_str() {
        Some("apply-layer") => layer::apply(),
        Some("pack") => copy::pack(),
        Some("unpack") => copy::unpack(),
        Some("nothing") => Ok(()),
        Some("files") => files::serve(),
        Some("follow-rtc") => clock::follow_rtc(),
        Some("hold-kvm") => hold_kvm(),
        _ => Err(io::Error::other(format!("there is no tool {name:?}; this is a guest's init"))),
    };
    result.map_err(warn).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Keeps one VM open, so that the kernel does not patch its code as other VMs come and go.
fn hold_kvm() -> io::Result<()> {
    let kvm = File::options().read(true).write(true).open("/dev/kvm").cannot("open /dev/kvm")?;
    crate::sys::create_idle_vm(&kvm).cannot("create a VM")?;
    File::create("/run/ramet/kvm-held")?;
    loop {
        std::thread::park();
    }
}
