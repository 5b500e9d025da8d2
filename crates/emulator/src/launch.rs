//! Prepares a host's files and spawns its supervisor.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use ramet_protocol::wire;

use crate::config::Config;
use crate::error::{HostFailure, Result, cannot};
use crate::folder::{CONSOLE, DISK, Folder, INITRAMFS, PID, PLAN};
use crate::handshake::Build;
use crate::machine::Spec;
use crate::plan::Plan;
use crate::version::Version;
use crate::{process, root};

const DISK_BYTES: u64 = 64 << 30;

/// Takes the locked `log`. Returns the first connection in the new supervisor's queue.
pub fn launch(config: &Config, build: Build, log: File) -> Result<UnixStream> {
    let folder = Folder(&config.folder);
    log.set_len(0).map_err(cannot("empty the log in", folder.0))?;
    for stale in [PID, CONSOLE] {
        _ = fs::remove_file(folder.path(stale));
    }
    let write = |name, bytes: &[u8]| {
        fs::write(folder.path(name), bytes).map_err(cannot("write", &folder.path(name)))
    };
    ensure_disk(folder)?;
    write(INITRAMFS, &root::build(config)?)?;
    let spec = Spec {
        kernel: config.assets.kernel(),
        initramfs: INITRAMFS.into(),
        // The other CPUs come online once the static keys are pinned.
        // QEMU reuses what it has translated only at the same address, so `norandmaps` makes every
        // command after the first several times quicker. No hardening is lost: this is no boundary.
        options: "ramet.diskless maxcpus=1 norandmaps mitigations=off init_on_alloc=0".into(),
        disk: DISK.into(),
        console: CONSOLE.into(),
        cpus: config.cpus,
        memory: config.memory,
    };
    let mut plan = Vec::new();
    wire::encode(&Plan { spec, idle_timeout: config.idle_timeout, build }, &mut plan);
    write(PLAN, &plan)?;

    let listener = folder.listen()?;
    let first = folder.connect()?.ok_or_else(|| folder.failure(HostFailure::DidNotStart))?;
    let binary = &config.ramet_binary;
    let mut command = Command::new(std::path::absolute(binary).map_err(cannot("find", binary))?);
    command
        .arg0("ramet")
        .arg("__emulator")
        .arg(Version::CURRENT.0.to_string())
        .current_dir(folder.0);
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(log);
    process::detach(&mut command);
    let mut supervisor = command.spawn().map_err(cannot("run", binary))?;
    write(PID, supervisor.id().to_string().as_bytes())?;
    // A caller that outlives the host would otherwise keep a zombie.
    std::thread::spawn(move || supervisor.wait());
    Ok(first)
}

fn ensure_disk(folder: Folder) -> Result<()> {
    let disk = folder.path(DISK);
    if disk.exists() {
        return Ok(());
    }
    let draft = disk.with_extension("partial");
    ramet_guest::format_disk(&draft, DISK_BYTES)?;
    fs::rename(draft, &disk).map_err(cannot("create", &disk))
}
