//! Waits for the kernel to bring hot-plugged memory online.

use std::fs;
use std::io;
use std::ops::Range;
use std::time::Duration;

use crate::support::{Context, wait_for};

const BLOCKS: &str = "/sys/devices/system/memory";
/// For each block.
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn await_online(range: &Range<u64>) -> io::Result<()> {
    let size = fs::read_to_string(format!("{BLOCKS}/block_size_bytes"))
        .cannot("add memory, since this kernel has no memory hot-plug")?;
    let size = u64::from_str_radix(size.trim(), 16).map_err(io::Error::other)?;
    for block in range.start / size..range.end.div_ceil(size) {
        let state = format!("{BLOCKS}/memory{block}/state");
        wait_for(TIMEOUT, || fs::read(&state).ok().filter(|state| state == b"online\n"))
            .cannot(format_args!("bring the memory at {:#x} online", block * size))?;
    }
    Ok(())
}
