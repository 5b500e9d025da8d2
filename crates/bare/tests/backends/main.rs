//! One suite for every hypervisor back end, and what only the WHP back end does.
//!
//! On Linux, WHP is the model. On Windows it is the system's own, which under Wine is the model too.

mod conformance;
mod first_chunk;
mod guest;
mod snapshots;
mod spy;
#[cfg(target_os = "linux")]
mod whp_exits;
mod whp_failures;

use std::time::{Duration, Instant};

use ramet_hypervisor::whp::lazy::{Options, Registration};

const MIB: u64 = 1 << 20;

fn options(registration: Registration) -> Options {
    Options { registration, ..Options::default() }
}

/// The deadline only turns a hang into a failure.
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
