//! The rate of this machine's time-stamp counter, which QEMU passes on as it is.
//!
//! A kernel that measures it while QEMU is being preempted can be out several times over. Its
//! guests' clocks are then wrong, and their snapshots do not restore after its next boot.
#![expect(unsafe_code, reason = "reads the counter")]

use std::time::{Duration, Instant};

/// Good to some tens in a million, and KVM tolerates 250.
pub fn khz() -> u128 {
    let (started, first) = reading();
    std::thread::sleep(Duration::from_millis(50));
    let (ended, last) = reading();
    u128::from(last - first) * 1_000_000 / (ended - started).as_nanos()
}

/// The time and the counter together: of several tries, the one that was least disturbed.
fn reading() -> (Instant, u64) {
    let measure = |_| {
        let before = Instant::now();
        // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
        let count = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, count)
    };
    let (_, time, count) = (0..16).map(measure).min().expect("there are tries");
    (time, count)
}
