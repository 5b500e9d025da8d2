//! Checks that the SSE registers survive whatever the host does while a CPU halts or does I/O.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::shared::pattern::mix;

type Registers = [u64; 32];

static SEED: AtomicU64 = AtomicU64::new(0);
pub static CHECKS: AtomicU64 = AtomicU64::new(0);
pub static ERRORS: AtomicU64 = AtomicU64::new(0);

/// Starts the checks, or stops them if `seed` is 0.
pub fn watch(seed: u64) {
    SEED.store(seed, Relaxed);
}

/// What to hold in the registers during a call to ring 0.
pub fn expected() -> Option<Registers> {
    let seed = SEED.load(Relaxed);
    (seed != 0).then(|| chain(seed))
}

/// Judges the registers by their own first word, since the seed may have changed meanwhile.
pub fn verify(found: &Registers) {
    CHECKS.fetch_add(1, Relaxed);
    if found[0] == 0 || *found != chain(found[0]) {
        ERRORS.fetch_add(1, Relaxed);
    }
}

fn chain(mut next: u64) -> Registers {
    core::array::from_fn(|_| {
        let word = next;
        next = mix(word);
        word
    })
}
