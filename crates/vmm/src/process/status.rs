//! How the rest of the host knows that this VMM lives, and afterwards why it stopped.
#![expect(unsafe_code, reason = "a signal handler, and an exit that runs no destructor")]

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, OnceLock};

use ramet_protocol::wire;
use ramet_snapshot::{Layer, PAGE};
use rustix::fs::FlockOperation;

use crate::error::Error;
use crate::stop::Stop;

static STATUS: OnceLock<File> = OnceLock::new();
/// Complete before any layer is touched, so that the signal handler never finds it locked.
static LAYERS: Mutex<Vec<WatchedLayer>> = Mutex::new(Vec::new());

struct WatchedLayer {
    file: File,
    data_bytes: u64,
    stop: Stop,
    /// `stop`, encoded in advance: a signal handler cannot allocate.
    encoded: Vec<u8>,
}

impl WatchedLayer {
    fn is_cut_short(&self) -> bool {
        rustix::fs::fstat(&self.file)
            .is_ok_and(|stat| stat.st_size.cast_unsigned() < self.data_bytes)
    }
}

/// The kernel drops the lock when the process ends, and tells anyone who asks whose it is.
pub fn claim(status: File) -> std::io::Result<()> {
    rustix::fs::fcntl_lock(&status, FlockOperation::NonBlockingLockExclusive)?;
    STATUS.get_or_init(|| status);
    // SAFETY: the handler makes only calls that are safe in one.
    unsafe { libc::signal(libc::SIGBUS, on_bus_error as *const () as usize) };
    Ok(())
}

pub fn descriptor() -> RawFd {
    STATUS.get().expect("it is claimed first of all").as_raw_fd()
}

/// Remembers a layer, to be named if someone cuts it short while it is in use.
pub fn watch(layer: &Layer) -> std::io::Result<()> {
    let stop = Stop::Failed(format!("{} was cut short while the VM was using it", layer.name()));
    let mut encoded = Vec::new();
    wire::encode(&stop, &mut encoded);
    let file = layer.file().try_clone()?;
    let data_bytes = layer.slots() * PAGE;
    LAYERS.lock().expect("no holder panics").push(WatchedLayer { file, data_bytes, stop, encoded });
    Ok(())
}

/// A layer that was cut short shows as a bad address, which tells the user nothing.
pub fn explain(error: Error) -> Error {
    let layers = LAYERS.lock().expect("no holder panics");
    let cut = layers.iter().find(|layer| layer.is_cut_short());
    cut.map_or(error, |layer| Error::Stopped(layer.stop.clone()))
}

pub fn exit(why: &Error) -> ! {
    let mut encoded = Vec::new();
    match why {
        Error::Stopped(stop) => wire::encode(stop, &mut encoded),
        other => wire::encode(&Stop::Failed(other.to_string()), &mut encoded),
    }
    exit_with(&encoded)
}

fn exit_with(encoded: &[u8]) -> ! {
    if let Some(mut status) = STATUS.get() {
        _ = status.write_all(encoded);
    }
    // SAFETY: the process may be a fork, whose exit handlers and buffers are its parent's.
    unsafe { libc::_exit(0) }
}

extern "C" fn on_bus_error(_: i32) {
    let layers = LAYERS.try_lock();
    let cut = layers.iter().flat_map(|layers| layers.iter()).find(|layer| layer.is_cut_short());
    exit_with(cut.map_or(&[], |layer| &layer.encoded))
}
