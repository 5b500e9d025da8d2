//! Places where tests kill or stop a command. Only a build with the `failpoints` feature has them.

use std::fmt::Display;

/// Kills this process if `RAMET_FAILPOINT` is `name`, or the number of points passed so far.
/// `RAMET_STOPPOINT` stops it there instead.
#[cfg(feature = "failpoints")]
pub fn failpoint(name: impl Display) {
    use std::sync::atomic::{AtomicU32, Ordering};

    use rustix::process::{Signal, getpid, kill_process};

    static PASSED: AtomicU32 = AtomicU32::new(0);
    let name = name.to_string();
    let number = PASSED.fetch_add(1, Ordering::Relaxed).to_string();
    for (variable, signal) in [("RAMET_FAILPOINT", Signal::KILL), ("RAMET_STOPPOINT", Signal::STOP)]
    {
        if std::env::var(variable).is_ok_and(|wanted| wanted == name || wanted == number) {
            eprintln!("failpoint {name}");
            _ = kill_process(getpid(), signal);
        }
    }
}

/// Does nothing in this build.
#[cfg(not(feature = "failpoints"))]
pub fn failpoint(_name: impl Display) {}
