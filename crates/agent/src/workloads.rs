//! The cgroup that holds everything the agent starts, and its freezer.
//!
//! The agent outlasts its workloads because the OOM killer never picks init, they cannot take the
//! last process ids, and it runs at a higher priority than they do.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use crate::boot::{CGROUPS, Root};
use crate::support::Context;

const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Workloads {
    freeze: File,
    events: File,
    frozen: bool,
}

fn path(file: &str) -> String {
    format!("{CGROUPS}/workloads/{file}")
}

fn open_to_write(file: &str) -> io::Result<File> {
    File::options().write(true).open(path(file)).cannot(format_args!("open {file}"))
}

impl Workloads {
    pub fn create(root: Root) -> io::Result<Self> {
        fs::create_dir(path("")).cannot("create the workloads' cgroup")?;
        rustix::process::setpriority_process(None, -20).cannot("raise the agent's priority")?;
        // A diskless machine is the emulated host, which runs Ramet itself.
        if root == Root::Disk {
            limit_processes().cannot("limit the number of processes")?;
        }
        let events = File::open(path("cgroup.events"))?;
        Ok(Self { freeze: open_to_write("cgroup.freeze")?, events, frozen: false })
    }

    /// The file that a process writes `0` to, to become a workload.
    pub fn open_procs_file(&self) -> io::Result<File> {
        open_to_write("cgroup.procs")
    }

    pub fn freeze(&mut self) -> io::Result<()> {
        // With nothing to freeze, no clone has to thaw.
        if self.reports("populated 0")? {
            return Ok(());
        }
        self.freeze.write_at(b"1", 0).cannot("freeze workloads")?;
        self.frozen = true;
        let frozen = self.await_frozen();
        if frozen.is_err() {
            self.thaw()?;
        }
        frozen
    }

    pub fn thaw(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.frozen) {
            self.freeze.write_at(b"0", 0).cannot("thaw workloads")?;
        }
        Ok(())
    }

    fn await_frozen(&self) -> io::Result<()> {
        let deadline = Instant::now() + FREEZE_TIMEOUT;
        while !self.reports("frozen 1")? {
            if Instant::now() >= deadline {
                return Err(io::Error::other(format!(
                    "workloads did not freeze in {FREEZE_TIMEOUT:?}: look for a process stuck in the \
                     kernel (state D), and try again"
                )));
            }
            // The kernel spaces its notices 10 ms apart, which would lengthen the pause.
            let timeout = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
            retry_on_intr(|| {
                poll(&mut [PollFd::new(&self.events, PollFlags::PRI)], Some(&timeout))
            })?;
        }
        Ok(())
    }

    fn reports(&self, event: &str) -> io::Result<bool> {
        let mut text = [0; 128];
        let length = self.events.read_at(&mut text, 0).cannot("read cgroup.events")?;
        Ok(text[..length].split(|byte| *byte == b'\n').any(|line| line == event.as_bytes()))
    }
}

fn limit_processes() -> io::Result<()> {
    let limit = |name| -> io::Result<u32> {
        let text = fs::read_to_string(format!("/proc/sys/kernel/{name}"))?;
        text.trim().parse().map_err(io::Error::other)
    };
    let kernel_limit = limit("threads-max")?.min(limit("pid_max")?);
    let workload_limit = kernel_limit / 4 * 3;
    fs::write(format!("{CGROUPS}/cgroup.subtree_control"), "+pids")?;
    fs::write(path("pids.max"), workload_limit.to_string())
}
