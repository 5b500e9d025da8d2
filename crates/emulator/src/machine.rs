//! One QEMU process, with a disk and the agent's port.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use ramet_protocol::PORT_NAME;
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::{monitor, process, tsc};

/// QEMU emulates byte-wise string copies and five-level page walks slowly.
const CPU: &str = "max,-erms,-la57";
const QEMU: &str = "qemu-system-x86_64";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    /// Added to the kernel's command line.
    pub options: String,
    pub disk: PathBuf,
    /// The file that receives what the console prints.
    pub console: PathBuf,
    pub cpus: u32,
    /// In bytes.
    pub memory: u64,
}

/// QEMU is killed when this is dropped, or when the thread that started it ends.
#[derive(Debug)]
pub struct Machine {
    qemu: Child,
    pub channel: Channel,
}

impl Machine {
    pub fn start(spec: &Spec) -> io::Result<Self> {
        Self::start_with(spec, &[])
    }

    /// `extra` are more arguments for QEMU. They go first, so an accelerator among them wins.
    pub fn start_with(spec: &Spec, extra: &[&str]) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let channel = Channel::new(ours)?;
        let (monitor, their_monitor) = UnixStream::pair()?;
        std::thread::Builder::new().spawn(move || monitor::keep_running(monitor))?;
        let escaped = |path: &PathBuf| path.to_string_lossy().replace(',', ",,");
        // The timer check fails by chance when the real CPU is busy.
        let timing = format!("no_timer_check tsc_early_khz={}", tsc::khz());
        let options = format!("console=ttyS0 quiet panic=-1 {timing} {}", spec.options);
        let mut command = Command::new(QEMU);
        command
            .args(extra)
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            .args(["-M", "q35,sata=off,smbus=off", "-accel", "tcg,thread=multi", "-cpu", CPU])
            .args(["-smp", &spec.cpus.to_string(), "-m", &format!("{}M", spec.memory >> 20)])
            .args(["-rtc", "base=utc,clock=host", "-append", &options])
            .args(["-kernel".as_ref(), spec.kernel.as_os_str()])
            .args(["-initrd".as_ref(), spec.initramfs.as_os_str()])
            .args(["-chardev", &format!("file,id=console,path={}", escaped(&spec.console))])
            .args(["-serial", "chardev:console", "-drive"])
            .arg(format!("if=none,id=disk,format=raw,discard=unmap,file={}", escaped(&spec.disk)))
            .arg("-device")
            .arg("virtio-blk-pci,drive=disk,logical_block_size=4096,physical_block_size=4096")
            .args(["-chardev", "socket,id=agent,fd=0", "-device", "virtio-serial-pci,max_ports=2"])
            .args(["-device", &format!("virtserialport,chardev=agent,name={PORT_NAME}")])
            .args(["-chardev", "socket,id=monitor,fd=1", "-mon", "monitor"])
            .stdin(OwnedFd::from(theirs))
            .stdout(OwnedFd::from(their_monitor));
        process::kill_with_parent(&mut command);
        let qemu = command.spawn().map_err(|error| {
            let fix = "install QEMU (on Debian, the package qemu-system-x86)";
            io::Error::new(error.kind(), format!("cannot run {QEMU}: {error}; {fix}"))
        })?;
        Ok(Self { qemu, channel })
    }

    /// Cuts the power.
    pub fn kill(&mut self) {
        _ = self.qemu.kill();
        _ = self.qemu.wait();
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.kill();
    }
}
