//! Shuts down the VMs of a host that Ramet 0.1.0 started, since its supervisor only cuts their power.
//!
//! Every upgrade from that release with a VM running comes through here, as it asks for a
//! `ramet host stop`.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use ramet_protocol::service::Service;
use ramet_protocol::wire;

use crate::channel::command;
use crate::folder::{Folder, PLAN};
use crate::handshake::{Answer, Hello};
use crate::plan::Plan;
use crate::timeouts::POWER_OFF_TIMEOUT;
use crate::version::Version;

/// It runs that release's own `ramet`, so the columns of `ls` are fixed.
const STOP_ALL: &str = r#"export RAMET_HOME=/store
for vm in $(ramet ls | awk '$2 == "running" || $2 == "paused" { print $1 }'); do
    ramet stop "$vm"
    echo "$vm"
done"#;

/// Does nothing to a later supervisor, which turns away a caller of the first release.
pub fn stop_vms(folder: Folder, mut stream: UnixStream) -> io::Result<()> {
    let plan: Plan = wire::receive(File::open(folder.path(PLAN))?)?;
    // The script prints a line for each VM, so this is the time for one.
    stream.set_read_timeout(Some(POWER_OFF_TIMEOUT))?;
    wire::send(&stream, &Hello::Stream(plan.build, Version::FIRST))?;
    if let Answer::AdmittedByFirstRelease = wire::receive(&stream)? {
        wire::send(&stream, &Service::Exec(Box::new(command(&["sh", "-c", STOP_ALL]))))?;
        stream.shutdown(Shutdown::Write)?;
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}
