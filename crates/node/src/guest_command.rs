//! Runs one of Ramet's own commands in a Linux guest.

use std::io::{self, Write};
use std::net::Shutdown;
use std::time::Duration;

use ramet_protocol::service::{Event, Exec, Exit, Service};
use ramet_protocol::wire;
use ramet_vmm::api::Request;

use crate::vm::Vm;

/// These commands print next to nothing.
const MAX_EVENTS: usize = 64;

/// Returns whether it succeeded. `timeout` is how long the guest may be silent.
pub fn run(vm: &Vm, command: Exec, stdin: &[u8], timeout: Duration) -> io::Result<bool> {
    let mut stream = vm.vmm().dial(&Request::Agent).map_err(io::Error::other)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    wire::send(&stream, &Service::Exec(Box::new(command)))?;
    stream.write_all(stdin)?;
    stream.shutdown(Shutdown::Write)?;
    for _ in 0..MAX_EVENTS {
        if let Event::Ended(exit) = wire::receive(&stream)? {
            return Ok(exit == Exit::Code(0));
        }
    }
    Ok(false)
}
