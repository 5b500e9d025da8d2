//! Moves the benchmark into the emulated host, with QEMU and umoci.
//!
//! All contenders then share one host, and Ramet's network is joined as on hardware, with no tunnel.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::bench::Bench;
use super::options::Options;
use crate::bench::emulated::{CACHE, files_for_images, program, xtask_inside};

const PROGRAMS: [&str; 2] = ["qemu-system-x86_64", "umoci"];
const FIRMWARE: [&str; 4] =
    ["seabios/bios-256k.bin", "qemu/kvmvapic.bin", "qemu/pvh.bin", "qemu/linuxboot_dma.bin"];

pub fn run(bench: &Bench, options: &Options) -> Result<()> {
    let mut files = files_for_images(&bench.cache())?;
    for name in PROGRAMS {
        files.push(program(name)?);
    }
    let same_place = |path: PathBuf| (path.clone(), path);
    files.extend(FIRMWARE.map(|name| same_place(Path::new("/usr/share").join(name))));

    let mut arguments =
        ["bench-linux", "--ramet=/bin/ramet", "--scratch=/store"].map(String::from).to_vec();
    arguments.extend([format!("--cache={CACHE}"), format!("--mib={}", options.mib)]);
    if options.wants("import") || options.wants("python") {
        files.push((super::files::root_tar(bench)?, "/root.tar".into()));
        arguments.push("--root=/root.tar".into());
    }
    arguments.extend(options.rounds.map(|rounds| format!("--rounds={rounds}")));
    arguments.extend(options.rows.iter().cloned());
    xtask_inside(arguments, files, bench.binary.clone(), &bench.scratch.path().join("home"))
}
