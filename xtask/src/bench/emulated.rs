//! Runs the whole benchmark inside the emulated host, for its two-level paging. Only ratios count.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use ramet_guest::KernelCache;
use ramet_manager::{Config, Event, Exec, Exit, HostKind, Ramet};

use super::jobs;
use super::options::Options;
use super::payload::{LINUX_FILES, gather_linux};
use super::process;

const XTASK: &str = "/bin/xtask";
const LINUX: &str = "/linux";
const JOBS: &str = "/jobs";
/// The kernel cache inside.
pub const CACHE: &str = "/cache";

pub fn run(options: &Options, binary: PathBuf, home: &Path) -> Result<()> {
    let mut files = Vec::new();
    let mut argv = ["bench", "--ramet=/bin/ramet", "--scratch=/store"].map(String::from).to_vec();
    for (name, peer) in
        [("firecracker", &options.firecracker), ("cloud-hypervisor", &options.cloud_hypervisor)]
    {
        if let Some(peer) = peer {
            files.push((peer.clone(), Path::new("/bin").join(name)));
            argv.push(format!("--{name}=/bin/{name}"));
        }
    }
    if options.wants_linux() {
        let ramet = Ramet::open(config(binary.clone(), home)?)?;
        let gathered = gather_linux(&ramet, home);
        ramet.stop_emulator()?;
        gathered?;
        files.extend(LINUX_FILES.map(|name| (home.join(name), Path::new(LINUX).join(name))));
        argv.push(format!("--linux={LINUX}"));
    }
    if let Some(folder) = &options.jobs {
        let cache = config(binary.clone(), home)?.cache_folder();
        jobs::gather(folder, &cache)?;
        files.extend(jobs::FILES.map(|name| (folder.join(name), Path::new(JOBS).join(name))));
        files.extend(files_for_images(&cache)?);
        argv.push(format!("--jobs={JOBS}"));
    }
    argv.extend(options.rounds.map(|rounds| format!("--rounds={rounds}")));
    argv.extend(options.rows.iter().cloned());
    xtask_inside(argv, files, binary, home)
}

/// What a Ramet inside needs to prepare an image: `mke2fs`, and the guest kernel in `cache`.
pub fn files_for_images(cache: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    KernelCache::new(cache, None, &|_| {})?.obtain()?;
    let mut find = Command::new("find");
    let cached = process::output(find.arg(cache).args(["-type", "f", "-printf", "%P\\n"]))?;
    let cached = cached.lines().map(|name| (cache.join(name), Path::new(CACHE).join(name)));
    Ok(cached.chain([program("mke2fs")?]).collect())
}

/// Where a program is on this machine, and where it goes.
pub fn program(name: &str) -> Result<(PathBuf, PathBuf)> {
    let script = format!("PATH=$PATH:/sbin command -v {name}");
    let path = process::output(Command::new("sh").args(["-c", &script]))?;
    Ok((path.trim().into(), Path::new("/usr/bin").join(name)))
}

/// Runs this program in a new emulated host, which has `files` of this machine at the paths given.
pub fn xtask_inside(
    arguments: Vec<String>,
    files: Vec<(PathBuf, PathBuf)>,
    binary: PathBuf,
    home: &Path,
) -> Result<()> {
    let mut config = config(binary, home)?;
    config.emulated_files = files;
    config.emulated_files.push((std::env::current_exe()?, XTASK.into()));
    let argv = [XTASK.into()].into_iter().chain(arguments).map(Into::into).collect();
    let ramet = Ramet::open(config)?;
    let env = vec![("RAMET_CACHE".into(), CACHE.into())];
    let outcome = relay(&ramet, Exec { argv, env, ..Default::default() });
    ramet.stop_emulator()?;
    outcome
}

fn config(binary: PathBuf, home: &Path) -> Result<Config> {
    let mut config = Config::load_from(home)?;
    config.binary = binary;
    config.host = HostKind::Emulated;
    config.emulated_memory_mib = 8192;
    Ok(config)
}

fn relay(ramet: &Ramet, command: Exec) -> Result<()> {
    let mut process = ramet.exec_in_emulator(command)?;
    loop {
        match process.next_event()? {
            Event::Started { .. } => {}
            Event::Stdout(bytes) => std::io::stdout().write_all(&bytes)?,
            Event::Stderr(bytes) => std::io::stderr().write_all(&bytes)?,
            Event::Ended(exit) => {
                ensure!(
                    exit == Exit::Code(0),
                    "the benchmark failed in the emulated host: {exit:?}"
                );
                return Ok(());
            }
        }
    }
}
