//! Checks a BusyBox, and asks it which commands it has.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::bundle::{APPLETS, BUSYBOX, Files};
use crate::error::{Error, Result};
use crate::kernel::ELF_MAGIC;
use crate::program;

/// The files that a bundle has for this BusyBox.
pub fn files(binary: Vec<u8>) -> Result<Files> {
    if is_static(&binary) != Some(true) {
        return Err(Error::NotStatic);
    }
    // From memory, since the cache may be on a file system that runs no programs.
    let mut file =
        File::from(memfd_create(BUSYBOX, MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?);
    file.write_all(&binary)?;
    let mut list = Command::new(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let applets = program::output(list.arg0(BUSYBOX).arg("--list"))?;
    Ok(Files::from([(BUSYBOX.into(), binary), (APPLETS.into(), applets.into())]))
}

/// Whether a 64-bit ELF file names no interpreter.
fn is_static(elf: &[u8]) -> Option<bool> {
    const TABLE_OFFSET: usize = 0x20;
    const TABLE_LENGTH: usize = 0x38;
    const INTERPRETER: [u8; 4] = 3_u32.to_le_bytes();
    const HEADER_SIZE: usize = 56;
    let table = usize::from_le_bytes(*elf.get(TABLE_OFFSET..)?.first_chunk()?);
    let count = u16::from_le_bytes(*elf.get(TABLE_LENGTH..)?.first_chunk()?);
    let mut headers = elf.get(table..)?.chunks(HEADER_SIZE).take(count.into());
    Some(elf.starts_with(ELF_MAGIC) && !headers.any(|header| header.starts_with(&INTERPRETER)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_is_static_and_the_hosts_shell_is_not() {
        assert_eq!(is_static(crate::agent::BINARY), Some(true));
        assert_eq!(is_static(&std::fs::read("/bin/sh").unwrap()), Some(false));
    }
}
