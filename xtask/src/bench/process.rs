//! Child processes: running them to the end, ending them, and weighing them.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

/// Runs a command that must succeed, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}): {errors}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// A child that is signalled and waited for when dropped.
pub struct Process {
    pub child: Child,
    end: Signal,
}

impl Process {
    pub fn spawn(command: &mut Command, end: Signal) -> Result<Self> {
        // `cargo run` sets this, and the loader would search it on the clock.
        command.env_remove("LD_LIBRARY_PATH");
        let child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self { child, end })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the child is already gone.
        let _ = kill_process(Pid::from_child(&self.child), self.end);
        let _ = self.child.wait();
    }
}

/// Hundreds of guests need more pipes than the usual soft limit allows.
pub fn raise_descriptor_limit() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?)
}

/// The KiB of anonymous memory of a VMM and its guest.
pub fn private_memory_kib(pid: u32) -> Result<f64> {
    let all = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let figure = all.lines().find_map(|line| line.strip_prefix("Anonymous:")?.strip_suffix("kB"));
    Ok(figure.context("no anonymous memory")?.trim().parse()?)
}

/// What a process has got from `read` and the like. Asynchronous I/O is not counted.
pub fn bytes_read(pid: u32) -> Result<f64> {
    let all = fs::read_to_string(format!("/proc/{pid}/io"))?;
    Ok(all.lines().find_map(|line| line.strip_prefix("rchar: ")).context("no rchar")?.parse()?)
}

/// Minor and major ones, with those that KVM takes for the guest.
pub fn page_faults(pid: u32) -> Result<f64> {
    let all = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields: Vec<_> = all.rsplit_once(") ").context("no name")?.1.split(' ').collect();
    Ok(fields[7].parse::<f64>()? + fields[9].parse::<f64>()?)
}

/// The KiB of private memory that a VMM has written, guest RAM aside.
pub fn own_memory_kib(pid: u32, scratch: &Path) -> Result<u32> {
    let smaps = fs::read_to_string(format!("/proc/{pid}/smaps"))?;
    own_memory_in(&smaps, &scratch.to_string_lossy())
}

/// Guest RAM is whatever maps a file in the scratch folder, or is too big to be anything else.
fn own_memory_in(smaps: &str, scratch: &str) -> Result<u32> {
    const GUEST_RAM_KIB: u64 = 128 << 10;
    let mut total = 0;
    let mut is_guest = false;
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Size:", kib, _] => is_guest |= kib.parse::<u64>()? >= GUEST_RAM_KIB,
            ["Private_Dirty:", kib, _] if !is_guest => total += kib.parse::<u32>()?,
            [range, ..] if !range.ends_with(':') => is_guest = line.contains(scratch),
            _ => {}
        }
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_ram_is_not_the_vmms_own_memory() {
        let smaps = "1-2 rw-p 0 0:0 0 /scratch/layer\nSize: 8 kB\nPrivate_Dirty: 4 kB\n\
                     2-3 rw-p 0 0:0 0 [heap]\nSize: 132 kB\nPrivate_Dirty: 20 kB\n\
                     3-4 rw-p 0 0:0 0\nSize: 262144 kB\nPrivate_Dirty: 400 kB\n";
        assert_eq!(own_memory_in(smaps, "/scratch").unwrap(), 20);
    }
}
