//! Places where tests kill the manager. Release builds have none.

/// Kills this process if `RAMET_FAILPOINT` is `name`, or the number of points passed so far.
#[cfg(debug_assertions)]
pub fn failpoint(name: &str) {
    use std::sync::atomic::{AtomicU32, Ordering};

    static PASSED: AtomicU32 = AtomicU32::new(0);
    let number = PASSED.fetch_add(1, Ordering::Relaxed).to_string();
    if std::env::var("RAMET_FAILPOINT").is_ok_and(|wanted| wanted == name || wanted == number) {
        eprintln!("failpoint {name}");
        _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    }
}

#[cfg(not(debug_assertions))]
pub fn failpoint(_: &str) {}
