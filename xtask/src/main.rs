//! `cargo xtask`: benchmarks and chores for Ramet's developers.

mod bench;
#[allow(unsafe_code, reason = "maps guest memory and hands it to KVM")]
mod floor;
mod soak;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Time Ramet beside its peers, on the probe guest
    #[command(mut_arg("rows", bench::with_row_names))]
    Bench(bench::Options),
    /// Measure images, files and the network, with Linux guests
    #[command(mut_arg("rows", bench::linux::with_row_names))]
    BenchLinux(bench::linux::Options),
    /// Run many operations for a long time, and look for leaks
    Soak(soak::Options),
    /// The benchmark's floor: restore a guest with the bare ioctls
    #[command(hide = true)]
    Floor { snapshot: PathBuf },
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bench(options) => bench::run(&options),
        Task::BenchLinux(options) => bench::linux::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Floor { snapshot } => floor::restore(&snapshot),
    }
}
