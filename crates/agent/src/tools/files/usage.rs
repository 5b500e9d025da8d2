//! Measures the guest's use of its CPUs, memory and disk.

use std::time::Duration;
use std::{fs, io};

use ramet_protocol::files::Usage;

const CPU_WINDOW: Duration = Duration::from_millis(100);

pub fn measure() -> io::Result<Usage> {
    let before = ticks()?;
    std::thread::sleep(CPU_WINDOW);
    let after = ticks()?;
    let busy = after.busy.saturating_sub(before.busy);
    let all = after.all.saturating_sub(before.all);
    let memory = fs::read_to_string("/proc/meminfo")?;
    let bytes = |name: &str| {
        let line = memory.lines().find_map(|line| line.strip_prefix(name));
        line.and_then(|line| numbers(line).next()).unwrap_or(0) << 10
    };
    let disk = rustix::fs::statvfs("/")?;
    Ok(Usage {
        cpu_percent: (busy * 100 / all.max(1)).min(100).try_into().unwrap_or(100),
        memory_total: bytes("MemTotal:"),
        memory_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cache: bytes("Cached:"),
        disk_total: disk.f_blocks * disk.f_frsize,
        disk_used: (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    })
}

struct CpuTicks {
    busy: u64,
    all: u64,
}

fn ticks() -> io::Result<CpuTicks> {
    /// The columns `idle` and `iowait`.
    const IDLE: std::ops::Range<usize> = 3..5;
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks: Vec<u64> = numbers(stat.lines().next().unwrap_or_default()).take(8).collect();
    let all = ticks.iter().sum::<u64>();
    let idle = ticks.get(IDLE).unwrap_or_default().iter().sum::<u64>();
    Ok(CpuTicks { busy: all - idle, all })
}

fn numbers(line: &str) -> impl Iterator<Item = u64> {
    line.split_whitespace().filter_map(|word| word.parse().ok())
}
