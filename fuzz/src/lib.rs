//! Fuzz targets. Each gives bytes to code that takes them from a guest, a stored file or a client,
//! and panics if that code does, or breaks a bound.
//!
//! `findings/TARGET` holds each input that once failed, and the test here replays them.

mod board;
mod connect;
mod edit;
mod frames;
mod kernel;
mod stack;
mod stored;
mod tar;
mod virtio;

use arbitrary::{Arbitrary, Unstructured};

pub use self::board::{ioapic, state};
pub use self::connect::connect;
pub use self::frames::frames;
pub use self::kernel::kernel;
pub use self::stack::stack;
pub use self::stored::{archive, index, manifest};
pub use self::tar::tar;
pub use self::virtio::{balloon, block, console, net, rng};

/// Makes a binary of a target: a fuzzer under cargo-fuzz, and otherwise one that replays files.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$name(input));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            let mut paths = std::env::args_os().skip(1);
            paths.try_for_each(|path| std::fs::read(path).map(|input| $crate::$name(&input)))
        }
    };
}

/// Reads an input as a series of steps, up to its end.
fn steps<'a, T: Arbitrary<'a>>(input: &'a [u8]) -> impl Iterator<Item = T> {
    let mut input = Unstructured::new(input);
    std::iter::from_fn(move || (!input.is_empty()).then(|| input.arbitrary().ok())?)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    macro_rules! replay {
        ($($name:ident),*) => {$(
            #[test]
            fn $name() {
                replay(stringify!($name), super::$name);
            }
        )*};
    }

    replay!(balloon, block, console, net, rng, ioapic, stack, frames, tar);
    replay!(state, manifest, index, archive, kernel, connect);

    /// A little noise follows the findings, so that a target with none still runs.
    fn replay(name: &str, target: fn(&[u8])) {
        let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").join(name);
        for finding in findings.read_dir().into_iter().flatten() {
            target(&std::fs::read(finding.unwrap().path()).unwrap());
        }
        let mut random = fastrand::Rng::with_seed(8);
        for length in (0..200).step_by(10) {
            target(&(0..length).map(|_| random.u8(..)).collect::<Vec<_>>());
        }
    }
}
