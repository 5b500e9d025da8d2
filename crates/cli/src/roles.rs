//! What this binary does when Ramet itself starts it. None of it is for users, or in `--help`.
#![expect(unsafe_code, reason = "these roles fork, as the first thing that the process does")]

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use ramet_manager::{Config, Ramet, VmInfo, roles};

use crate::output;

/// The guests share one emulated CPU. With more at once, each would miss its time-out.
const PARALLEL_STOPS: usize = 8;
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(30);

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
        "__stop-all" => config().and_then(Ramet::open).map_err(Into::into).and_then(stop_all),
        "__emulator" => {
            return Some(Ok((roles::supervise() != std::process::ExitCode::SUCCESS).into()));
        }
        _ => return None,
    };
    Some(outcome.map(|()| 0))
}

/// Shuts down the VMs that have a process, before the emulated host ends. Hibernated ones stay so.
fn stop_all(ramet: Ramet) -> Result<()> {
    let live = Mutex::new(ramet.list()?.into_iter().filter(|vm| vm.pid.is_some()));
    let next = || live.lock().expect("no holder panics").next();
    std::thread::scope(|scope| {
        for _ in 0..PARALLEL_STOPS {
            scope.spawn(|| {
                while let Some(VmInfo { name, .. }) = next() {
                    match ramet.stop(&name, POWER_OFF_TIMEOUT) {
                        Ok(true) => {}
                        Ok(false) => output::note(format_args!("{name} had to be killed")),
                        Err(error) => output::note(error),
                    }
                }
            });
        }
    });
    Ok(())
}
