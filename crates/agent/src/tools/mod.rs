//! Programs built into the agent, so that images need not bring them. The first word names one.

mod clock;
mod copy;
mod extents;
mod files;
mod hold_kvm;
mod layer;
mod preload;

use std::io;
use std::process::ExitCode;

use crate::support::warn;

pub fn run() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    let result = match name.to_str() {
        Some("apply-layer") => layer::apply(),
        Some("pack") => copy::pack(),
        Some("unpack") => copy::unpack(),
        Some("preload") => preload::run(),
        Some("nothing") => Ok(()),
        Some("files") => files::serve(),
        Some("follow-rtc") => clock::follow_rtc(),
        Some("hold-kvm") => hold_kvm::run(),
        _ => Err(io::Error::other(format!("there is no tool {name:?}; this is a guest's init"))),
    };
    if let Err(error) = result {
        warn(error);
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
