//! Moves the benchmark into the emulated host, with QEMU and umoci.
//!
//! All contenders then share one host, and Ramet's network is joined as on hardware, with no tunnel.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ramet_guest::KernelCache;

use super::bench::Bench;
use super::options::Options;
use crate::bench::emulated::xtask_inside;

const PROGRAMS: [&str; 3] = ["qemu-system-x86_64", "mke2fs", "umoci"];
const FIRMWARE: [&str; 4] =
    ["seabios/bios-256k.bin", "qemu/kvmvapic.bin", "qemu/pvh.bin", "qemu/linuxboot_dma.bin"];

pub fn run(bench: &Bench, options: &Options) -> Result<()> {
    let mut files = Vec::new();
    for program in PROGRAMS {
        let path = bench.shell(&format!("PATH=$PATH:/sbin command -v {program}"))?;
        files.push((path.trim().into(), Path::new("/usr/bin").join(program)));
    }
    let same_place = |path: PathBuf| (path.clone(), path);
    files.extend(FIRMWARE.map(|name| same_place(Path::new("/usr/share").join(name))));
    let cache = bench.cache();
    KernelCache::new(&cache, None, &|_| {})?.obtain()?;
    let cached = bench.shell(&format!("find '{}' -type f", cache.display()))?;
    files.extend(cached.lines().map(|path| same_place(path.into())));

    let mut arguments =
        ["bench-linux", "--ramet=/bin/ramet", "--scratch=/store"].map(String::from).to_vec();
    arguments.extend([format!("--cache={}", cache.display()), format!("--mib={}", options.mib)]);
    if options.wants("import") || options.wants("python") {
        files.push((super::files::root_tar(bench)?, "/root.tar".into()));
        arguments.push("--root=/root.tar".into());
    }
    arguments.extend(options.rounds.map(|rounds| format!("--rounds={rounds}")));
    arguments.extend(options.rows.iter().cloned());
    xtask_inside(arguments, files, bench.binary.clone(), &bench.scratch.path().join("home"))
}
