//! What this binary does when Ramet itself starts it. None of it is for users, or in `--help`.
#![expect(unsafe_code, reason = "these roles fork, as the first thing that the process does")]

use std::path::Path;

use anyhow::Result;
use ramet_manager::{Config, Ramet, roles};

/// Returns nothing for an ordinary command.
pub fn play() -> Option<Result<u8>> {
    let mut arguments = std::env::args_os().skip(1);
    let (role, home) = (arguments.next()?, arguments.next().unwrap_or_default());
    let config = || Config::load_from(Path::new(&home));
    let outcome = match role.to_str()? {
        // SAFETY: no thread has been started.
        "__spawn" => unsafe { roles::spawn_main() }.map_err(Into::into),
        // SAFETY: no thread has been started.
        "__spawner" => unsafe { roles::spawner_main() }.map_err(Into::into),
        "__service" => config().map_err(Into::into).and_then(|mut config| {
            // SAFETY: the service starts a thread only once its VM runs.
            unsafe { config.allow_fork() };
            config.binary = std::env::current_exe()?;
            Ok(roles::serve(config)?)
        }),
        "__network" => roles::serve_network().map_err(Into::into),
        "__ports" => roles::serve_ports().map_err(Into::into),
        "__relay" => roles::serve_relay().map_err(Into::into),
        "__busy" => {
            let vms = config().and_then(Ramet::open).and_then(|ramet| ramet.list());
            return Some(Ok(vms.is_ok_and(|vms| vms.iter().all(|vm| vm.pid.is_none())).into()));
        }
        "__emulator" => {
            return Some(Ok((roles::supervise() != std::process::ExitCode::SUCCESS).into()));
        }
        _ => return None,
    };
    Some(outcome.map(|()| 0))
}
