//! Lets QEMU go on after the real disk has been full.
//!
//! When a write to the machine's disk finds no room, QEMU stops the machine and keeps the write. It
//! tries again only when its monitor tells it to.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Tells QEMU to continue, again and again until it ends. A machine that is running ignores that.
pub fn keep_running(mut monitor: UnixStream) -> io::Result<()> {
    monitor.set_read_timeout(Some(RETRY_INTERVAL))?;
    loop {
        match monitor.read(&mut [0; 1024]) {
            Ok(0) => return Ok(()),
            // Prompts and echoes.
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => monitor.write_all(b"cont\n")?,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
